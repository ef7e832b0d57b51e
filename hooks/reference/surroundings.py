"""The small kernels around the linear layers: rotary embeddings, dropout and padding for experts."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8guard.hooks.reference.activations import gradient
from fp8guard.hooks.reference.casts import load


def _rotate(x: Tensor, angles: Tensor, layout: Any, interleaved: bool) -> Tensor:
    batch_first = layout == sys.modules["transformer_engine_torch"].NVTE_QKV_Format.NVTE_BSHD
    angles = angles[: x.shape[1]].transpose(0, 1) if batch_first else angles[: x.shape[0]]
    x, rest = x[..., : angles.shape[-1]], x[..., angles.shape[-1] :]
    if interleaved:
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)
    else:
        first, second = x.chunk(2, -1)
        turned = torch.cat([-second, first], dim=-1)
    return torch.cat([x * angles.cos() + turned * angles.sin(), rest], dim=-1)


def fused_rope_forward(
    x: Tensor, angles: Tensor, starts: Any, layout: Any, interleaved: bool, packed: Any, ranks: int, rank: int
) -> Tensor:
    if starts is not None or packed is not None or ranks > 1:
        raise NotImplementedError("the reference kernels rotate only whole, unpacked sequences")
    return _rotate(load(x), angles, layout, interleaved).to(x.dtype)


def fused_rope_backward(grad: Tensor, angles: Tensor, *options: Any) -> Tensor:
    layout, interleaved = options[-5:-3]  # older releases pass no start positions before them
    return gradient(lambda x: _rotate(x, angles, layout, interleaved), grad, grad).to(grad.dtype)


def dropout_fwd(x: Any, probability: float) -> tuple[Tensor, Tensor]:
    values = load(x)
    kept = torch.rand_like(values) >= probability
    return (values * kept / (1 - probability)).to(getattr(x, "dtype", None) or x._dtype), kept


def dropout_bwd(grad: Tensor, kept: Tensor, probability: float) -> Tensor:
    return (load(grad) * kept / (1 - probability)).to(grad.dtype)


def fused_multi_row_padding(x: Tensor, out: Tensor, sizes: Sequence[int], new_sizes: Sequence[int]) -> None:
    out.zero_()
    for old, new in zip(x.split(list(sizes)), out.split(list(new_sizes)), strict=True):
        new[: len(old)] = old[: len(new)]


def fused_multi_row_unpadding(x: Tensor, out: Tensor, sizes: Sequence[int], new_sizes: Sequence[int]) -> None:
    fused_multi_row_padding(x, out, sizes, new_sizes)
