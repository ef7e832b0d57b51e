"""FP8 with an FP32 scale for each 1x128 or 128x128 block. The column-wise copy is stored transposed."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from fp8guard.hooks.reference import buffers, formats

BLOCK = 128


def empty(quantizer: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    parts: dict[str, Any] = {
        "fp8_dtype": quantizer.dtype,
        "is_2D_scaled": quantizer.block_scaling_dim == 2,
        "data_format": sys.modules["transformer_engine_torch"].Float8BlockScaleTensorFormat.GEMM_READY,
    }
    for columnwise in (False, True):
        side = buffers.side(columnwise)
        wanted = getattr(quantizer, f"{side}_usage")
        data_shape = (*shape[-1:], *shape[:-1]) if columnwise else shape
        scale_shape = quantizer.get_scale_shape(shape, columnwise)
        parts[f"{side}_data"] = buffers.zeros(wanted, data_shape, torch.uint8, device)
        parts[f"{side}_scale_inv"] = buffers.zeros(wanted, scale_shape, torch.float32, device)
    return buffers.construct(quantizer, "Float8BlockwiseQTensor", shape, dtype, device, **parts)


def write(values: torch.Tensor, quantizer: Any, out: Any) -> None:
    square = quantizer.block_scaling_dim == 2
    tile = (BLOCK if square else 1, BLOCK)
    for columnwise in (False, True):
        if not getattr(quantizer, f"{buffers.side(columnwise)}_usage"):
            buffers.store_side(out, columnwise, None, None)
            continue
        matrix = formats.rows(values).T if columnwise else formats.rows(values)
        amax = buffers.tile_max(formats.magnitudes(matrix), tile)
        limit = formats.largest(quantizer.dtype)
        scale = formats.scale_from_amax(amax, limit, quantizer.amax_epsilon, quantizer.force_pow_2_scales)
        data = formats.encode(matrix * buffers.spread(scale, tile, matrix), quantizer.dtype)
        shape = (*values.shape[-1:], *values.shape[:-1]) if columnwise else values.shape
        inverse = scale.reciprocal() if square else scale.reciprocal().T
        buffers.store_side(out, columnwise, data.reshape(shape), buffers.padded(inverse, (1, 4)))
    out._fp8_dtype = quantizer.dtype


def read(tensor: Any, columnwise: bool | None) -> torch.Tensor:
    columnwise, data, inverse = buffers.read_side(tensor, columnwise)
    values = formats.decode(data, tensor._fp8_dtype)
    matrix = values.flatten(1) if columnwise and values.dim() > 1 else formats.rows(values)
    square = tensor._is_2D_scaled
    matrix *= buffers.spread(inverse if square else inverse.T, (BLOCK if square else 1, BLOCK), matrix)
    return values.movedim(0, -1) if columnwise else values
