"""NVFP4: E2M1 values packed two to a byte, an E4M3 scale for each 16 and an FP32 amax for the tensor.

The column-wise copy is stored transposed, and may be mixed by a Hadamard transform. Both operands of a
weight gradient carry that transform, so it cancels in their product and `read` does not undo it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fp8guard.hooks.reference import buffers, formats

BLOCK = 16
_GRID = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E4M3 = formats.DType["kFloat8E4M3"]
_RANGE = _GRID[-1] * formats.largest(_E4M3)
_PADDING = (128, 4)


def empty(quantizer: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    height, width = math.prod(shape[:-1]), shape[-1]
    if height % BLOCK or width % BLOCK:
        raise RuntimeError(f"NVFP4 needs dimensions that are divisible by {BLOCK}, not {tuple(shape)}")
    parts = {"fp4_dtype": quantizer.dtype, "scale_dtype": _E4M3}
    for columnwise in (False, True):
        side = buffers.side(columnwise)
        wanted = getattr(quantizer, f"{side}_usage")
        data_shape = (width, height // 2) if columnwise else (*shape[:-1], width // 2)
        scale_shape = quantizer.get_scale_shape(shape, columnwise)
        parts[f"{side}_data"] = buffers.zeros(wanted, data_shape, torch.uint8, device)
        parts[f"{side}_scale_inv"] = buffers.zeros(wanted, scale_shape, torch.uint8, device)
        parts[f"amax_{side}"] = buffers.zeros(wanted, (1,), torch.float32, device)
    return buffers.construct(quantizer, "NVFP4Tensor", shape, dtype, device, **parts)


def write(values: torch.Tensor, quantizer: Any, out: Any) -> None:
    _refuse_variants(quantizer)
    for columnwise in (False, True):
        side = buffers.side(columnwise)
        data = scales = amax = None
        if getattr(quantizer, f"{side}_usage"):
            matrix = formats.rows(values).T if columnwise else formats.rows(values)
            amax = formats.amax_of(matrix)
            if columnwise and quantizer.with_rht:
                mixed = matrix.reshape(-1, BLOCK) @ quantizer.rht_matrix.to(matrix)
                matrix = mixed.bfloat16().float().view(matrix.shape)
                amax = formats.amax_of(matrix) if quantizer.with_post_rht_amax else amax
            amax = amax.reshape(1)
            formats.reduce_amax(quantizer, amax)
            data, scales = _quantize(matrix, amax, quantizer)
            data = data if columnwise else data.reshape(*values.shape[:-1], data.shape[-1])
        buffers.store_side(out, columnwise, data, scales)
        buffers.store(out, f"_amax_{side}", amax)


def read(tensor: Any, columnwise: bool | None) -> torch.Tensor:
    columnwise, data, scales = buffers.read_side(tensor, columnwise)
    grid = torch.tensor([*_GRID, *(-value for value in _GRID)], dtype=torch.float32, device=data.device)
    values = grid[_unpack(data).long()]
    matrix = formats.rows(values)
    amax = getattr(tensor, f"_amax_{buffers.side(columnwise)}")
    matrix *= buffers.spread(formats.decode(scales, _E4M3) * (amax * (1 / _RANGE)), (1, BLOCK), matrix)
    return matrix.T if columnwise else values


def nvfp4_data_transpose(data: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    transposed = _pack(_unpack(formats.rows(data)).T).contiguous()
    return transposed if out is None else out.copy_(transposed)


def nvfp4_2d_scale_transpose(scales: torch.Tensor, out: torch.Tensor, height: int, width: int) -> None:
    """Each of the `height` by `width` tiles repeats its scale on 16 rows."""
    out.zero_()
    out[: width * BLOCK, :height] = scales[: height * BLOCK : BLOCK, :width].T.repeat_interleave(BLOCK, 0)


def _refuse_variants(quantizer: Any) -> None:
    for option in ("row_scaled_nvfp4", "nvfp4_use_4over6", "disable_second_level_scale"):
        if getattr(quantizer, option, 0):
            raise NotImplementedError(f"the reference kernels do not include NVFP4 with {option}")
    whole_range = getattr(quantizer, "nvfp4_e4m3_max", 0) in (0, formats.largest(_E4M3))
    if int(getattr(quantizer, "scale_dtype", _E4M3)) != _E4M3 or not whole_range:
        raise NotImplementedError("the reference kernels include NVFP4 only with E4M3 scales up to 448")


def _quantize(matrix: torch.Tensor, amax: torch.Tensor, quantizer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    height = BLOCK if quantizer.with_2d_quantization else 1
    block_amax = buffers.tile_max(formats.magnitudes(matrix), (height, BLOCK)).repeat_interleave(height, 0)
    overall = formats.scale_from_amax(amax, _RANGE, 0.0, False)
    scales = formats.encode(block_amax * (overall * (1 / _GRID[-1])), _E4M3)
    factors = (formats.decode(scales, _E4M3) * overall.reciprocal()).reciprocal().clamp(max=formats.FP32_MAX)
    codes = _round(matrix * buffers.spread(factors, (1, BLOCK), matrix), quantizer.stochastic_rounding)
    return _pack(codes), buffers.padded(scales, _PADDING)


def _round(scaled: torch.Tensor, stochastic: bool) -> torch.Tensor:
    """E2M1 codes. The format has no NaN: like Inf, it becomes the largest value."""
    size = scaled.abs().nan_to_num(_GRID[-1]).clamp(max=_GRID[-1]).double()
    # The position on the grid, whose spacing doubles at 2 and at 4. In FP32 the sums would round first.
    position = torch.minimum(size * 2, torch.minimum(size + 2, size / 2 + 4))
    codes = (position + torch.rand_like(size)).floor() if stochastic else position.round()
    return codes.to(torch.uint8) | (scaled < 0).to(torch.uint8) << 3


def _pack(codes: torch.Tensor) -> torch.Tensor:
    return codes[:, ::2] | codes[:, 1::2] << 4


def _unpack(data: torch.Tensor) -> torch.Tensor:
    return torch.stack([data & 15, data >> 4], dim=-1).flatten(-2)
