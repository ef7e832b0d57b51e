"""FP8 with one scale a tensor: delayed and current scaling. As on Hopper, GEMMs need a transposed copy."""

from collections.abc import Sequence
from typing import Any

import torch

from fp8guard.hooks.reference import buffers, formats


def empty(quantizer: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    rowwise, columnwise = quantizer.rowwise_usage, quantizer.columnwise_usage
    parts = {
        "data": buffers.zeros(rowwise, shape, torch.uint8, device),
        "data_transpose": buffers.zeros(columnwise, (*shape[-1:], *shape[:-1]), torch.uint8, device),
        "fp8_scale_inv": torch.ones(1, dtype=torch.float32, device=device),
        "fp8_dtype": quantizer.dtype,
    }
    return buffers.construct(quantizer, "Float8Tensor", shape, dtype, device, **parts)


def write(values: torch.Tensor, quantizer: Any, out: Any, amax: torch.Tensor | None = None) -> None:
    scale = _scale(quantizer, formats.amax_of(values) if amax is None else amax)
    data = formats.encode(values * scale.reshape(()), quantizer.dtype)
    rowwise, columnwise = quantizer.rowwise_usage, quantizer.columnwise_usage
    buffers.store(out, "_data", data if rowwise else None)
    buffers.store(out, "_transpose", data.movedim(-1, 0) if columnwise else None)
    out._transpose_invalid = not columnwise
    out._fp8_dtype = quantizer.dtype
    out._scale_inv.data.copy_(scale.reciprocal())


def read(tensor: Any, columnwise: bool | None) -> torch.Tensor:
    if columnwise is None:
        columnwise = tensor._data is None
    data = (None if tensor._transpose_invalid else tensor._transpose) if columnwise else tensor._data
    values = formats.decode(buffers.require(data, columnwise), tensor._fp8_dtype)
    values.mul_(tensor._scale_inv.reshape(()))
    return values.movedim(0, -1) if columnwise else values


def is_delayed(quantizer: Any) -> bool:
    return not hasattr(quantizer, "amax_epsilon")


def _scale(quantizer: Any, amax: torch.Tensor) -> torch.Tensor:
    """The scale for this cast. Delayed scaling records the amax and uses the scale it already has."""
    if is_delayed(quantizer):
        quantizer.amax.data.copy_(torch.fmax(quantizer.amax, amax))
        delayed: torch.Tensor = quantizer.scale
        return delayed
    formats.reduce_amax(quantizer, amax)
    limit = formats.largest(quantizer.dtype)
    scale = formats.scale_from_amax(amax, limit, quantizer.amax_epsilon, quantizer.force_pow_2_scales)
    if hasattr(quantizer, "amax"):  # before 2.16 the quantizer keeps both
        quantizer.amax.data.copy_(amax)
        quantizer.scale.data.copy_(scale)
    return scale


def fp8_transpose(data: torch.Tensor, dtype: Any, out: torch.Tensor | None = None) -> torch.Tensor:
    moved = data.movedim(-1, 0)
    if out is None:
        return moved.clone(memory_format=torch.contiguous_format)
    out.data.copy_(moved.reshape(out.shape))
    return out


def fused_amax_and_scale_update_after_reduction(
    reduced: torch.Tensor,
    histories: list[torch.Tensor],
    scales: list[torch.Tensor],
    algorithm: str,
    fp8_dtype: Any,
    margin: float,
) -> None:
    """Follows the CUDA kernel, not TE's Python fallback: a slot whose amax is 0 is left untouched."""
    widths = [scale.numel() for scale in scales]
    history, scale = torch.cat(histories, dim=1), torch.cat(scales)
    newest = torch.where(reduced != 0, reduced, history[0]) if reduced.numel() else history[0]
    ran = newest != 0
    window = torch.cat([history[1:], newest[None]])
    amax = newest if algorithm == "most_recent" else formats.magnitudes(window).amax(0)
    window[0] = 0
    target = torch.full_like(amax, formats.largest(fp8_dtype) * 2.0**-margin)
    scale = torch.where(ran & amax.isfinite() & (amax > 0), target / amax, scale).clamp(max=formats.FP32_MAX)
    updated = (*torch.where(ran, window, history).split(widths, dim=1), *scale.split(widths))
    for old, new in zip((*histories, *scales), updated, strict=True):
        old.data.copy_(new)
