"""LayerNorm and RMSNorm, with the cast that TE fuses into them."""

from typing import Any

import torch
from torch import Tensor

from fp8guard.hooks.reference.casts import emit, emit_norm, is_fused, load
from fp8guard.hooks.reference.formats import rows, torch_dtype

_TILE = 128


def layernorm_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    out: Any,
    quantizer: Any,
    otype: Any,
    sm_margin: int,
    zero_centered: bool,
) -> tuple[Any, Tensor, Tensor]:
    values = load(x)
    mean = values.mean(-1, keepdim=True)
    y, rstd = _normalize(values - mean, weight, eps, zero_centered)
    y = y if bias is None else y + bias
    return emit_norm(y, quantizer, torch_dtype(otype), out), mean.flatten(), rstd


def rmsnorm_fwd(
    x: Tensor,
    weight: Tensor,
    eps: float,
    out: Any,
    quantizer: Any,
    otype: Any,
    sm_margin: int,
    zero_centered: bool,
) -> tuple[Any, None, Tensor]:
    y, rstd = _normalize(load(x), weight, eps, zero_centered)
    # Only this norm has a kernel that casts to MXFP8, and only for whole tiles.
    fused = is_fused(quantizer) and not any(size % _TILE for size in rows(y).shape)
    return (emit if fused else emit_norm)(y, quantizer, torch_dtype(otype), out), None, rstd


def layernorm_bwd(
    dy: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor, sm_margin: int, zero_centered: bool
) -> tuple[Tensor, Tensor, Tensor]:
    grad = rows(load(dy))
    dx, dweight = _gradients(grad, rows(load(x)) - mean.reshape(-1, 1), rstd, weight, zero_centered)
    dx -= dx.mean(-1, keepdim=True)
    return dx.reshape(x.shape).to(x.dtype), dweight, grad.sum(0).to(weight.dtype)


def rmsnorm_bwd(
    dy: Tensor, x: Tensor, rstd: Tensor, weight: Tensor, sm_margin: int, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    dx, dweight = _gradients(rows(load(dy)), rows(load(x)), rstd, weight, zero_centered)
    return dx.reshape(x.shape).to(x.dtype), dweight


def rmsnorm_bwd_add(
    dy: Tensor, x: Tensor, add: Tensor, rstd: Tensor, weight: Tensor, sm_margin: int, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    dx, dweight = rmsnorm_bwd(dy, x, rstd, weight, sm_margin, zero_centered)
    return dx + add.reshape(dx.shape), dweight


def _normalize(values: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> tuple[Tensor, Tensor]:
    rstd = torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)
    return values * rstd * (weight.float() + zero_centered), rstd.flatten()


def _gradients(
    grad: Tensor, values: Tensor, rstd: Tensor, weight: Tensor, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    rstd = rstd.reshape(-1, 1)
    normed, scaled = values * rstd, grad * (weight.float() + zero_centered)
    dx = rstd * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
    return dx, (grad * normed).sum(0).to(weight.dtype)
