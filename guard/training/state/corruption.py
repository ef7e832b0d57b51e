"""Whether weights and optimizer state hold values that training could have produced.

FP8 casts saturate, so a corrupt weight can hide behind a healthy loss.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from fp8guard.hooks.storage import flat
from fp8guard.hooks.transfer import Transfer
from fp8guard.training.state.training_state import MODEL, OPTIMIZER

_ABSURD = 1e30
# A weight is corrupt if it is both large and far beyond where it last was.
_LARGE, _GROWTH = 1e4, 100.0
_SQUARES = ("exp_avg_sq", "square_avg")


class Bounds:
    """The least and greatest value of each tensor, computed on its device and on their way to the host."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        trained = flat({n: t for n, t in tensors.items() if n.startswith(OPTIMIZER) or t.requires_grad})
        parts = flat({name: t for name, t in tensors.items() if name.startswith((MODEL, OPTIMIZER))})
        by_kind: dict[tuple[torch.device, torch.dtype], dict[str, tuple[torch.Tensor, torch.Tensor]]] = {}
        for name, part in parts.items():
            if part.is_floating_point() and part.element_size() > 1 and part.numel():
                by_kind.setdefault((part.device, part.dtype), {})[name] = torch.aminmax(part)
        self.names = [name for group in by_kind.values() for name in group]
        self.trained = set(trained)
        stacks = (torch.stack([end for ends in group.values() for end in ends]) for group in by_kind.values())
        self._transfer = Transfer()
        self._tickets = [self._transfer.add(stack) for stack in stacks]
        self._transfer.start()

    def read(self) -> dict[str, tuple[float, float]]:
        self._transfer.run()
        ends = [end for ticket in self._tickets for end in self._transfer[ticket].tolist()]
        return dict(zip(self.names, zip(ends[::2], ends[1::2], strict=True), strict=True))


@dataclass(frozen=True)
class Corruption:
    tensor: str  # as the training state names it
    what: str

    @property
    def layer(self) -> str | None:
        return self.tensor.split("/")[1].rpartition(".")[0] or None

    @property
    def text(self) -> str:
        return f"{self.tensor} {self.what}"


class CorruptionCheck:
    def __init__(self) -> None:
        self._peaks: dict[str, float] = {}

    def judge(self, bounds: Bounds) -> Corruption | None:
        """Name the first impossible value. A sane state becomes the reference for the next."""
        peaks = {}
        for name, (low, high) in bounds.read().items():
            peak = peaks[name] = max(abs(low), abs(high))
            before = self._peaks.get(name)
            if name not in bounds.trained and (before is None or not before < _ABSURD):
                continue  # a frozen parameter may be a mask that holds Inf
            if math.isnan(low + high) or peak > _ABSURD:
                return Corruption(name, f"holds {low + high if math.isnan(low + high) else peak:.3g}")
            if low < 0 and name.endswith(_SQUARES):
                return Corruption(name, f"is a mean of squares, yet holds {low:.3g}")
            if name.startswith(MODEL) and before is not None and peak > max(_LARGE, _GROWTH * before):
                return Corruption(name, f"grew from {before:.3g} to {peak:.3g}")
        self._peaks = peaks
        return None

    def check(self, tensors: Mapping[str, torch.Tensor]) -> Corruption | None:
        """The same at once, which waits for the device."""
        return self.judge(Bounds(tensors))
