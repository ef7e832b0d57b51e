"""Samples taken inside a compiled graph, where no Python runs and nothing may change from step to step.

Every layer writes its own fixed tensors on every pass. The guard reads those of the sampled layers.
"""

import math
from typing import Any

import numpy as np
import torch
import torch._dynamo

from fp8guard.hooks.protocol import Array
from fp8guard.hooks.samples import ELEMENTS
from fp8guard.hooks.scaling import COLUMN, ROW, TENSOR, Scaling, fitted, tile_peaks
from fp8guard.hooks.signals import dynamic_statistics
from fp8guard.hooks.torchao import private

# A slot holds these numbers, then the values, then for row or block scales the peak that goes with each.
_PASSED, _WRITTEN, _LEAST, _AMAX, _BLOCK_SIZE, _HEAD = range(6)
_PRIME = 65537  # steps through the columns in an order that visits each alike


def empty(scaling: Scaling | None, device: torch.device) -> torch.Tensor:
    size = 0 if scaling is None else ELEMENTS * (1 if scaling.tile == TENSOR else 2)
    with torch.inference_mode(False):
        slot = torch.zeros(_HEAD + size, dtype=torch.float32, device=device)
    torch._dynamo.mark_static_address(slot, guard=False)  # CUDA graphs may write only to such inputs
    return slot


def mark(slot: torch.Tensor) -> torch.Tensor:
    """As much of it as `passed` reads."""
    return slot[: _PASSED + 1]


def passed(slot: Array) -> bool:
    """Whether the layer ran, even if it had nothing to sample."""
    return bool(slot[_PASSED])


def signals(slot: Array, scaling: Scaling, by_channel: Array | None = None) -> dict[str, float]:
    """`by_channel` are the gains of an input's channels."""
    if not slot[_WRITTEN]:
        return {}
    gains = None if by_channel is None else by_channel[np.arange(ELEMENTS) * _PRIME % len(by_channel)]
    values, ends = slot[_HEAD : _HEAD + ELEMENTS], slot[_LEAST : _AMAX + 1]
    if scaling.tile == TENSOR:
        return dynamic_statistics(values, None, ends, scaling, math.inf, gains)
    return dynamic_statistics(
        values, slot[_HEAD + ELEMENTS :], ends, scaling, float(slot[_BLOCK_SIZE]), gains
    )


def write(
    slot: torch.Tensor, operand: torch.Tensor, scaling: Scaling | None, ends: torch.Tensor | None = None
) -> None:
    """Of several micro-batches the one with the greatest amax stays, so a recompute changes nothing."""
    tensor = None if scaling is None else private.before_cast(operand, ends)
    if scaling is None or tensor is None or tensor.device != slot.device:
        slot[_PASSED].fill_(1)
        return
    matrix, turn = tensor.reshape(-1, tensor.shape[-1]), torch.arange(ELEMENTS, device=slot.device)
    rows, columns = turn * matrix.shape[0] // ELEMENTS, turn * _PRIME % matrix.shape[1]
    # The first two are torchao's own reductions, so the compiler can share them with the cast.
    if scaling.tile == TENSOR:
        least = amax = torch.max(torch.abs(tensor))
        size, parts = 0, [matrix[rows, columns]]
    elif scaling.tile in (ROW, COLUMN):
        axis = 1 if scaling.tile == ROW else 0
        peaks = torch.amax(torch.abs(matrix), dim=axis, keepdim=True).reshape(-1)
        least, amax = peaks.min(), peaks.max()
        size, parts = matrix.shape[axis], [matrix[rows, columns], peaks[rows if axis else columns]]
    else:
        height, width = fitted(scaling.tile, matrix.shape)
        peaks = tile_peaks(matrix, (height, width))
        least, amax = peaks.min(), peaks.max()
        size, parts = height * width, [matrix[rows, columns], peaks[rows // height, columns // width]]
    one = slot.new_ones(())
    head = torch.stack([one, one, least.float(), amax.float(), one * size])
    new = torch.cat([head, *(part.float() for part in parts)])
    slot.copy_(torch.where((new[_AMAX] < slot[_AMAX]) | slot[_AMAX].isnan(), slot, new))


class _OnGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, output: torch.Tensor, slot: torch.Tensor, scaling: Scaling, ends: torch.Tensor | None
    ) -> torch.Tensor:
        ctx.slot, ctx.scaling, ctx.ends = slot, scaling, ends
        return output.clone()  # a view could not be changed in place; the compiler drops the copy

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        write(ctx.slot, grad, ctx.scaling, ctx.ends)
        return grad, None, None, None


def write_gradient(
    slot: torch.Tensor, output: torch.Tensor, scaling: Scaling | None, ends: torch.Tensor | None
) -> torch.Tensor:
    if scaling is None or not output.requires_grad:
        return output
    watched: torch.Tensor = _OnGradient.apply(output, slot, scaling, ends)  # type: ignore[no-untyped-call]
    return watched
