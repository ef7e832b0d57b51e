"""Pick a few elements of a tensor on its device, and carry them to the host."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from fp8guard.hooks.formats import Format
from fp8guard.hooks.protocol import Numerics
from fp8guard.hooks.scaling import TENSOR, Scaling, fitted, tile_peaks, tiles_of
from fp8guard.hooks.signals import dynamic_statistics, statistics
from fp8guard.hooks.transfer import Transfer

ELEMENTS = 4096
# A sweep of a deep model, or a loop that never reaches `guard.step`, must not fill the device.
MOST_PENDING = 4096
_IDLE = "idle"
_Reader = Callable[[], dict[str, float]]


@functools.lru_cache(maxsize=256)
def spread(size: int, width: int, most: int, device: torch.device) -> torch.Tensor:
    """Up to `most` indices into `size` elements, covering every position modulo `width` alike."""
    if size <= most:
        return torch.arange(size, device=device)
    stride = -(-size // most)
    while math.gcd(stride, width) > 1:  # a stride that divides the width would see a few channels only
        stride += 1
    return torch.arange(0, size, stride, device=device)


def _elements(tensor: torch.Tensor) -> torch.Tensor:
    return spread(tensor.numel(), tensor.shape[-1], ELEMENTS, tensor.device)


def pick(tensor: torch.Tensor) -> torch.Tensor:
    return torch.take(tensor, _elements(tensor))


@contextlib.contextmanager
def unnoticed(layer: torch.nn.Module, warn: Callable[[str], None]) -> Iterator[None]:
    """Take samples out of the sight of autograd, and without ever raising.

    Dispatch modes are left too: selective checkpointing replays saved results by their order, so an
    operation of ours in the first pass alone would hand the recompute a wrong tensor.
    """
    # Leaving the modes costs as much as a sample, even when there are none.
    modeless = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()
    try:
        with torch.no_grad(), modeless:
            yield
    except Exception as error:  # a sample is never worth the run
        warn(f"cannot sample {type(layer).__name__} layers ({type(error).__name__}: {error})")


@dataclass(frozen=True)
class Sample:
    """Elements of one tensor before its cast with a stored scale."""

    tensor: int
    values: torch.Tensor
    scale: torch.Tensor
    format: Format

    def send(self, transfer: Transfer) -> _Reader:
        values, scale = transfer.add(self.values), transfer.add(self.scale)
        return lambda: {**statistics(transfer[values], transfer[scale], self.format), "block_size": math.inf}


@dataclass(frozen=True)
class DynamicSample:
    """Elements of one tensor before a cast that derives its scales from the tensor."""

    tensor: int
    values: torch.Tensor
    peaks: torch.Tensor | None  # of each value's block; None if the tensor has one scale
    ends: torch.Tensor  # the least and greatest of all blocks' peaks, or else of all values
    scaling: Scaling
    block_size: float = math.inf

    @classmethod
    def of(cls, tensor: int, whole: torch.Tensor, scaling: Scaling) -> "DynamicSample":
        if scaling.tile == TENSOR:
            return cls(tensor, pick(whole), None, torch.stack(torch.aminmax(whole)), scaling)
        tile = fitted(scaling.tile, whole.shape)
        peaks = tile_peaks(whole, tile)
        own = torch.take(peaks, tiles_of(_elements(whole), whole.shape[-1], tile))
        return cls(tensor, pick(whole), own, torch.stack(torch.aminmax(peaks)), scaling, math.prod(tile))

    def send(self, transfer: Transfer) -> _Reader:
        values, ends, scaling = transfer.add(self.values), transfer.add(self.ends), self.scaling
        blocks, size = None if self.peaks is None else transfer.add(self.peaks), self.block_size
        return lambda: dynamic_statistics(
            transfer[values], None if blocks is None else transfer[blocks], transfer[ends], scaling, size
        )


@dataclass(frozen=True)
class _Peak:
    tensor: int
    signal: str
    values: torch.Tensor

    def send(self, transfer: Transfer) -> _Reader:
        signal, ticket = self.signal, transfer.add(self.values)
        return lambda: {signal: float(np.abs(transfer[ticket]).max())}


class SampleQueue:
    """The samples of one step, on their way from the hooks to the signals."""

    def __init__(self, tensors: int) -> None:
        self._tensors = tensors
        self.seen: set[int] = set()
        self._pending: list[Sample | DynamicSample | _Peak] = []
        self._sent: list[tuple[int, _Reader]] = []
        self._worst: dict[str, dict[int, float]] = {}

    def add(self, sample: Sample | DynamicSample | _Peak) -> None:
        if len(self._pending) == MOST_PENDING:  # an extra copy is better than dropping the later layers
            transfer = Transfer()
            self.collect(transfer)
            transfer.run()
            self._read()
        self.seen.add(sample.tensor)
        self._pending.append(sample)

    def add_value(self, signal: str, tensor: int, value: torch.Tensor) -> None:
        """Queue a magnitude that was reduced on the device."""
        self.add(_Peak(tensor, signal, value))

    def add_amax(self, tensor: int, values: torch.Tensor, *, idle: bool = False) -> None:
        """Queue the amax of a tensor that is not cast: it is stored in FP8, or `idle` outside it."""
        self.add(_Peak(tensor, _IDLE if idle else "amax", torch.stack(torch.aminmax(values))))

    def collect(self, transfer: Transfer) -> None:
        self._sent = [(sample.tensor, sample.send(transfer)) for sample in self._pending]
        self._pending = []

    def keep(self, tensor: int, signals: dict[str, float]) -> None:
        """Count signals that are on the host already."""
        for name, value in signals.items():
            worst = self._worst.setdefault(name, {})
            before = worst.get(tensor, math.nan)
            if value > before or math.isnan(before):
                worst[tensor] = value

    def _read(self) -> None:
        with np.errstate(all="ignore"):  # an Inf element makes some signals NaN, which reads as missing
            for tensor, read in self._sent:
                self.keep(tensor, read())
        self._sent = []

    def decode(self, into: Numerics) -> None:
        """Once the transfer has run."""
        self._read()
        into.idle_amax.update(self._worst.pop(_IDLE, {}))
        for name, worst in self._worst.items():
            if name not in into.signals:
                into.signals[name] = np.full(self._tensors, np.nan, np.float32)
            into.signals[name][list(worst)] = list(worst.values())
        self._worst = {}
