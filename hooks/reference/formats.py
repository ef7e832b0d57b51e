"""Transformer Engine's number formats, and rounding to them."""

import enum
import functools
import importlib.metadata
from typing import Any

import torch

TE_VERSION = tuple(int(part) for part in importlib.metadata.version("transformer_engine").split(".")[:2])
FP32_MAX = torch.finfo(torch.float32).max

_CODES = {
    "kByte": 0,
    "kInt32": 2,
    "kFloat32": 4,
    "kFloat16": 5,
    "kBFloat16": 6,
    "kFloat8E4M3": 7,
    "kFloat8E5M2": 8,
    "kFloat4E2M1": 10,
    # TE checks at import that both sides list the same members.
    **({"kFloat8E8M0": 9, "kFloat8UE5M3": 11} if TE_VERSION >= (2, 21) else {}),
}
DType: Any = enum.IntEnum("DType", _CODES, module="transformer_engine_torch")  # type: ignore[misc]

_TORCH = {
    0: torch.uint8,
    2: torch.int32,
    4: torch.float32,
    5: torch.float16,
    6: torch.bfloat16,
    7: torch.float8_e4m3fn,
    8: torch.float8_e5m2,
}


def torch_dtype(code: Any) -> torch.dtype:
    return _TORCH[int(code)]


def largest(code: Any) -> float:
    return float(torch.finfo(torch_dtype(code)).max)


def encode(scaled: torch.Tensor, code: Any) -> torch.Tensor:
    """Round to FP8 bytes. CUDA saturates, where a bare torch cast need not."""
    limit = largest(code)
    return scaled.clamp(-limit, limit).to(torch_dtype(code)).view(torch.uint8)


def decode(data: torch.Tensor, code: Any) -> torch.Tensor:
    """FP32 values of FP8 bytes. On a CPU a table is several times quicker than torch's cast."""
    return _table(int(code), data.device).index_select(0, data.flatten().int()).view(data.shape)


@functools.cache
def _table(code: int, device: torch.device) -> torch.Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(_TORCH[code]).float().to(device)


def magnitudes(values: torch.Tensor) -> torch.Tensor:
    """Absolute values for an amax, which like CUDA's fmaxf ignores NaN."""
    return values.abs().nan_to_num_(0.0, float("inf"))


def amax_of(values: torch.Tensor) -> torch.Tensor:
    return magnitudes(values).max() if values.numel() else values.new_zeros(())


def scale_from_amax(amax: torch.Tensor, limit: float, epsilon: float, power_of_two: bool) -> torch.Tensor:
    """The scale that maps `amax` to `limit`; 1 where amax is zero or infinite."""
    amax = amax.clamp(min=epsilon)
    scale = (torch.full_like(amax, limit) / amax).clamp(max=FP32_MAX)
    if power_of_two:
        scale = (scale.view(torch.int32) & 0x7F800000).view(torch.float32)
    return torch.where((amax == 0) | amax.isinf(), 1.0, scale)


def rows(values: torch.Tensor) -> torch.Tensor:
    """The matrix that kernels see: every dimension but the last, flattened."""
    return values.flatten(0, -2) if values.dim() > 1 else values.reshape(1, -1)


def reduce_amax(quantizer: Any, amax: torch.Tensor) -> None:
    if quantizer.with_amax_reduction:
        group = quantizer._canonicalized_amax_reduction_group()
        torch.distributed.all_reduce(amax, torch.distributed.ReduceOp.MAX, group)
