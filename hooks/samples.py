"""Pick a few elements of a tensor on its device, and carry them to the host."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import _disable_current_modes

from fp8guard.hooks.formats import Format
from fp8guard.hooks.protocol import Array, Numerics
from fp8guard.hooks.scaling import TENSOR, Scaling, fitted, tile_peaks, tiles_of
from fp8guard.hooks.signals import dynamic_statistics, statistics
from fp8guard.hooks.stopwatch import SAMPLING
from fp8guard.hooks.tolerance import Tolerating
from fp8guard.hooks.transfer import Transfer, upload

ELEMENTS = 4096
# An audit samples every layer of a model at once, and must not fill the device.
MOST_PENDING = 4096
_MOST_UNMERGED = 16  # micro-batches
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


def channel_gains(weight: torch.Tensor) -> torch.Tensor:
    """The norm of the weights that each channel of the input meets. A shard of the rows will do."""
    norms: torch.Tensor = torch.linalg.vector_norm(weight.flatten(0, -2), dim=0, dtype=torch.float32)
    return norms


def pick_gains(tensor: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor | None:
    """The gain of each element that `pick` gives."""
    if weight is None or weight.shape[-1] != tensor.shape[-1]:
        return None
    return torch.take(channel_gains(weight), _elements(tensor) % tensor.shape[-1])


def modeless() -> contextlib.AbstractContextManager[Any]:
    """Leave the dispatch modes.

    Selective checkpointing replays saved results by their order, so an operation of ours in the first pass
    alone would hand the recompute a wrong tensor.
    """
    # Leaving the modes costs as much as a sample, even when there are none.
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()


class unnoticed(Tolerating):
    """Take samples out of the sight of autograd and of dispatch modes, and without ever raising.

    A turn enters it some fifteen times, and a generator around `torch.no_grad` would cost twice as much.
    """

    def __init__(self, layer: torch.nn.Module, warn: Callable[[str], None]) -> None:
        super().__init__(f"sample {type(layer).__name__} layers", warn)

    def __enter__(self) -> None:
        SAMPLING.__enter__()
        self._modes, self._grad = modeless(), torch.is_grad_enabled()
        self._modes.__enter__()
        torch._C._set_grad_enabled(False)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        torch._C._set_grad_enabled(self._grad)
        self._modes.__exit__(None, None, None)
        SAMPLING.__exit__()
        return super().__exit__(kind, error, trace)


def table(rows: Sequence[torch.Tensor], padding: float = math.nan) -> torch.Tensor:
    """Stack rows that may differ in length. The statistics pass over a NaN."""
    if len({len(row) for row in rows}) == 1:  # padding takes a kernel for each row
        return torch.stack(list(rows))
    return pad_sequence(list(rows), batch_first=True, padding_value=padding)


def _sizes(values: torch.Tensor) -> torch.Tensor:
    """Magnitudes to compare. A NaN reads as missing, so it comes last."""
    return values.abs().nan_to_num_(-1, math.inf)


def _row(rows: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
    return rows.index_select(0, at)[0]  # indexing by a single number would wait for the device


def _row_if_any(rows: Sequence[torch.Tensor | None], at: torch.Tensor) -> torch.Tensor | None:
    given = [row for row in rows if row is not None]
    return _row(table(given), at) if len(given) == len(rows) else None


def _send_if_any(tensor: torch.Tensor | None, transfer: Transfer) -> Callable[[], Array | None]:
    ticket = None if tensor is None else transfer.add(tensor)
    return lambda: None if ticket is None else transfer[ticket]


@dataclass(frozen=True)
class Sample:
    """Elements of one tensor before its cast with a stored scale."""

    tensor: int
    values: torch.Tensor
    scale: torch.Tensor
    format: Format
    gains: torch.Tensor | None = None

    @property
    def key(self) -> Hashable:
        return self.tensor, self.format, self.values.dtype

    @staticmethod
    def worst(samples: Sequence["Sample"]) -> "Sample":
        """The one that its scale makes greatest."""
        values, scales = table([s.values for s in samples]), torch.stack([s.scale for s in samples])
        at = (_sizes(values).amax(1) * scales).argmax(0, keepdim=True)
        gains = _row_if_any([s.gains for s in samples], at)
        return replace(samples[0], values=_row(values, at), scale=_row(scales, at), gains=gains)

    def send(self, transfer: Transfer) -> _Reader:
        values, scale = transfer.add(self.values), transfer.add(self.scale)
        format, gains = self.format, _send_if_any(self.gains, transfer)
        return lambda: {
            **statistics(transfer[values], transfer[scale], format, gains()),
            "block_size": math.inf,
        }


@dataclass(frozen=True)
class DynamicSample:
    """Elements of one tensor before a cast that derives its scales from the tensor."""

    tensor: int
    values: torch.Tensor
    peaks: torch.Tensor | None  # of each value's block; None if the tensor has one scale
    ends: torch.Tensor  # the least and greatest of all blocks' peaks, or else of all values
    scaling: Scaling
    block_size: float
    gains: torch.Tensor | None
    is_gradient: bool

    @classmethod
    def of(
        cls,
        tensor: int,
        whole: torch.Tensor,
        scaling: Scaling,
        weight: torch.Tensor | None,
        *,
        is_gradient: bool,
    ) -> "DynamicSample":
        """For an input, the `weight` that it meets gives the gains."""
        values, gains = pick(whole), pick_gains(whole, weight)
        if scaling.tile == TENSOR:
            return cls(
                tensor, values, None, torch.stack(torch.aminmax(whole)), scaling, math.inf, gains, is_gradient
            )
        tile = fitted(scaling.tile, whole.shape)
        peaks = tile_peaks(whole, tile)
        own = torch.take(peaks, tiles_of(_elements(whole), whole.shape[-1], tile))
        ends = torch.stack(torch.aminmax(peaks))
        return cls(tensor, values, own, ends, scaling, math.prod(tile), gains, is_gradient)

    @property
    def key(self) -> Hashable:
        return self.tensor, self.scaling, self.values.dtype

    @staticmethod
    def worst(samples: Sequence["DynamicSample"]) -> "DynamicSample":
        """The one with the greatest amax."""
        ends = torch.stack([s.ends for s in samples])
        at = _sizes(ends).amax(1).argmax(0, keepdim=True)
        return replace(
            samples[0],
            values=_row(table([s.values for s in samples]), at),
            peaks=_row_if_any([s.peaks for s in samples], at),
            gains=_row_if_any([s.gains for s in samples], at),
            ends=_row(ends, at),
            block_size=max(s.block_size for s in samples),
        )

    def send(self, transfer: Transfer) -> _Reader:
        values, ends, scaling = transfer.add(self.values), transfer.add(self.ends), self.scaling
        peaks, gains = _send_if_any(self.peaks, transfer), _send_if_any(self.gains, transfer)
        size, is_gradient = self.block_size, self.is_gradient
        return lambda: dynamic_statistics(
            transfer[values], peaks(), transfer[ends], scaling, size, gains(), is_gradient
        )


@dataclass(frozen=True)
class _Peak:
    tensor: int
    signal: str
    values: torch.Tensor

    @property
    def key(self) -> Hashable:
        return self.tensor, self.signal

    @staticmethod
    def worst(samples: Sequence["_Peak"]) -> "_Peak":
        values = torch.cat([s.values.reshape(-1) for s in samples])
        return replace(samples[0], values=_row(values, _sizes(values).argmax(0, keepdim=True)))

    def send(self, transfer: Transfer) -> _Reader:
        signal, ticket = self.signal, transfer.add(self.values)
        return lambda: {signal: float(np.abs(transfer[ticket]).max())}


class SampleQueue:
    """The samples of one step, on their way from the hooks to the signals.

    The host gets one for each tensor, however many micro-batches there are: the device picks the worst.
    """

    def __init__(self, tensors: int) -> None:
        self._tensors = tensors
        self.seen: set[int] = set()
        self._pending: dict[Hashable, list[Any]] = {}
        self._sent: list[tuple[int, _Reader]] = []
        self._ends: list[tuple[int, torch.Tensor]] = []  # of the tensors whose amax was sent
        self._worst: dict[str, dict[int, float]] = {}

    def add(self, sample: Sample | DynamicSample | _Peak) -> None:
        if len(self._pending) == MOST_PENDING:  # an extra copy is better than dropping the later layers
            transfer = Transfer()
            self.collect(transfer)
            transfer.run()
            self._read()
        self.seen.add(sample.tensor)
        alike = self._pending.setdefault(sample.key, [])
        alike.append(sample)
        if len(alike) == _MOST_UNMERGED:
            alike[:] = [sample.worst(alike)]

    def add_value(self, signal: str, tensor: int, value: torch.Tensor) -> None:
        """Queue a magnitude that was reduced on the device."""
        self.add(_Peak(tensor, signal, value))

    def add_amax(self, tensor: int, values: torch.Tensor, *, idle: bool = False) -> None:
        """Queue the amax of a tensor that is not cast: it is stored in FP8, or `idle` outside it."""
        self.add(_Peak(tensor, _IDLE if idle else "amax", torch.stack(torch.aminmax(values))))

    def collect(self, transfer: Transfer) -> None:
        pending, self._pending = self._pending.values(), {}
        with SAMPLING:
            samples = [alike[0].worst(alike) if len(alike) > 1 else alike[0] for alike in pending]
            self._sent = [(sample.tensor, sample.send(transfer)) for sample in samples]
        self._ends = [(each.tensor, each.ends) for each in samples if isinstance(each, DynamicSample)]
        self._ends += [(s.tensor, s.values) for s in samples if isinstance(s, _Peak) and s.signal == "amax"]

    def on_device(self, names: Collection[str], into: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Add the amaxes that `collect` has sent to these signals, as `decode` does on the host."""
        if not self._ends or "amax" not in names:
            return into
        with SAMPLING:
            tensors, ends = zip(*self._ends, strict=True)
            peaks = table([each.reshape(-1) for each in ends], 0).abs().amax(1).float()
            amax = into["amax"] if "amax" in into else peaks.new_full((self._tensors,), math.nan)
            at = upload(np.array(tensors), peaks.device)
            return {**into, "amax": amax.scatter_reduce(0, at, peaks, "amax", include_self=False)}

    def keep(self, tensor: int, signals: dict[str, float]) -> None:
        """Count signals that are on the host already."""
        for name, value in signals.items():
            worst = self._worst.setdefault(name, {})
            before = worst.get(tensor, math.nan)
            if value > before or math.isnan(before):
                worst[tensor] = value

    def _read(self) -> None:
        sent, self._sent = self._sent, []
        if sent:
            # An Inf element makes some signals NaN, which reads as missing.
            with SAMPLING, np.errstate(all="ignore"):
                for tensor, read in sent:
                    self.keep(tensor, read())

    def numerics(self, layers: int, recipe: str, *, called: bool, compiled: bool) -> Numerics:
        """All of a step's findings, for `layers` in FP8 that store no scales and so have only samples."""
        ran = called or compiled  # a graph gives no sign that it has run
        count = layers if ran else 0
        found = Numerics(fp8_layers=count, hooks_fired=ran, recipe=recipe if count else "")
        found.only_in_graphs = compiled and not called
        self.decode(found)
        return found

    def decode(self, into: Numerics) -> None:
        """Once the transfer has run."""
        self._read()
        into.idle_amax.update(self._worst.pop(_IDLE, {}))
        for name, worst in self._worst.items():
            if name not in into.signals:
                into.signals[name] = np.full(self._tensors, np.nan, np.float32)
            for tensor, value in worst.items():
                into.signals[name][tensor] = value
        self._worst = {}
