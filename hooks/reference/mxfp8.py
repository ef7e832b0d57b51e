"""MXFP8: a power-of-two (E8M0) scale for each 32 values of a row, or of a column. Nothing is transposed."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fp8guard.hooks.reference import buffers, formats

BLOCK = 32
_TILE = {False: (1, BLOCK), True: (BLOCK, 1)}  # by `columnwise`
_PADDING = {False: (128, 4), True: (4, 128)}


def empty(quantizer: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    matrix = (math.prod(shape[:-1]), shape[-1])
    if matrix[0] % BLOCK or matrix[1] % BLOCK:
        raise RuntimeError(f"MXFP8 needs dimensions that are divisible by {BLOCK}, not {tuple(shape)}")
    parts = {"fp8_dtype": quantizer.dtype}
    for columnwise in (False, True):
        side = buffers.side(columnwise)
        wanted = getattr(quantizer, f"{side}_usage")
        axes = zip(matrix, _TILE[columnwise], _PADDING[columnwise], strict=True)
        scale_shape = [buffers.round_up(size // tile, multiple) for size, tile, multiple in axes]
        parts[f"{side}_data"] = buffers.zeros(wanted, shape, torch.uint8, device)
        parts[f"{side}_scale_inv"] = buffers.zeros(wanted, scale_shape, torch.uint8, device)
    return buffers.construct(quantizer, "MXFP8Tensor", shape, dtype, device, **parts)


def write(values: torch.Tensor, quantizer: Any, out: Any) -> None:
    matrix = formats.rows(values)
    magnitudes = formats.magnitudes(matrix)
    if getattr(quantizer, "with_2d_quantization", False):
        magnitudes = buffers.spread(buffers.tile_max(magnitudes, (BLOCK, BLOCK)), (BLOCK, BLOCK), matrix)
    for columnwise, tile in _TILE.items():
        if not getattr(quantizer, f"{buffers.side(columnwise)}_usage"):
            buffers.store_side(out, columnwise, None, None)
            continue
        exponents = _exponents(buffers.tile_max(magnitudes, tile) * (1 / formats.largest(quantizer.dtype)))
        data = formats.encode(
            matrix * buffers.spread(_powers(254 - exponents), tile, matrix), quantizer.dtype
        )
        scales = buffers.padded(exponents.to(torch.uint8), _PADDING[columnwise])
        buffers.store_side(out, columnwise, data.reshape(values.shape), scales)
    out._fp8_dtype = quantizer.dtype


def read(tensor: Any, columnwise: bool | None) -> torch.Tensor:
    columnwise, data, exponents = buffers.read_side(tensor, columnwise)
    values = formats.decode(data, tensor._fp8_dtype)
    matrix = formats.rows(values)
    matrix *= buffers.spread(_powers(exponents.int()), _TILE[columnwise], matrix)
    return values


def _exponents(ratios: torch.Tensor) -> torch.Tensor:
    """Biased exponents, rounded up so that no value saturates."""
    bits = ratios.view(torch.int32)
    return torch.where(bits <= 0x400000, 0, (bits + 0x7FFFFF) >> 23).clamp(max=254)


def _powers(exponents: torch.Tensor) -> torch.Tensor:
    return torch.where(exponents == 0, 0x400000, exponents << 23).view(torch.float32)
