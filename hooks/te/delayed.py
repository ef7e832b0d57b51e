"""The every-step signals of delayed scaling, for all layers at once."""

import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from fp8guard.hooks.protocol import Array, Numerics, ScaleGroup
from fp8guard.hooks.te import private
from fp8guard.hooks.te.layers import GRAD_OUTPUT, INPUT, Layer
from fp8guard.hooks.te.tap import HIGHEST, LAST, LOWEST, PEAK, ROWS, TAP, Listener, Updates
from fp8guard.hooks.transfer import Transfer, upload

_DETACHED = "detached"


@dataclass
class _Group:
    """Our tensors within one of TE's buffers, which may hold other models' too."""

    buffer: private.Buffer
    tensors: list[int] = field(default_factory=list)
    columns: list[int] = field(default_factory=list)
    # By module: its first column, the newest finished row of its history, and its tensors.
    newest: list[tuple[int, torch.Tensor, list[int]]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.starts = [0, *itertools.accumulate(len(scale) for scale in self.buffer.scales)]


class _Sent(NamedTuple):
    """The shape of one buffer's part in a step's copy."""

    key: str
    rows: int
    width: int
    updated: bool


def _formulas(xp: Any, table: Any, largest: Any, smallest: Any) -> dict[str, Callable[[], Any]]:
    """The signals, in numpy or torch. `table` has the rows that `DelayedScaling._index` lists."""
    rows, next_scale, reduced = len(table) // 2 - 1, table[-2], table[-1]
    cast = xp.where(table[0] == 0, math.nan, table[:-2])
    amax, scale = cast[:rows], cast[rows:]
    peak, highest, lowest, last = (row % rows for row in (PEAK, HIGHEST, LOWEST, LAST))
    return {
        "amax": lambda: amax[peak],
        "scale": lambda: scale[highest],
        "overflow_ratio": lambda: amax[highest] * scale[highest] / largest,
        "range_bits": lambda: xp.log2(amax[lowest] * scale[lowest] / smallest),
        "next_overflow_ratio": lambda: amax[last] * next_scale / largest,
        # A shared scale has to fit the greatest amax of any rank, and no rescale would change that.
        "next_range_bits": lambda: xp.log2(xp.maximum(amax[last], reduced) * next_scale / smallest),
    }


def _gathered(layer: Layer) -> list[int]:
    """What sequence parallelism casts on one rank and, without sending the scale, decodes on another."""
    ways = {"column": [layer.index(0, INPUT)], "row": [layer.index(len(layer.parts) - 1, GRAD_OUTPUT)]}
    if layer.parts == ("fc1", "fc2"):
        return ways["column"] + ways["row"]
    return ways.get(getattr(layer.module, "parallel_mode", ""), [])


class DelayedScaling:
    def __init__(self, layers: list[Layer], tensors: int, warn: Callable[[str], None]) -> None:
        self._layers, self._size = layers, tensors
        self._firsts = np.array([layer.first for layer in layers], np.intp)
        self._numbers = {layer.name: number for number, layer in enumerate(layers)}
        self._linear = np.array([not layer.is_attention for layer in layers])
        self.listener = Listener(warn)
        self.used: dict[str, Updates] = {}  # the updates of the step last collected
        self._shape: Any = None
        self._buffers: dict[str, private.Buffer] = {}
        self._places: dict[str, tuple[npt.NDArray[np.intp], npt.NDArray[np.intp]]] = {}
        self._sharing: dict[ScaleGroup, npt.NDArray[np.intp]] = {}
        self._reduced: list[torch.Tensor] = []  # the newest amax over all ranks, where they reduce it
        self._reduced_places = np.zeros((2, 0), np.intp)
        self._mapped: dict[str, torch.Tensor | None] = {}
        self._largest: Array = np.ones(tensors, np.float32)
        self._smallest: Array = np.ones(tensors, np.float32)
        self._widths: dict[str, int] = {}
        self._zero = self._packed = torch.zeros(1)
        self._sent: tuple[_Sent, ...] = ()
        self._ticket, self._at = 0, np.zeros((0, 0), np.intp)
        self._uploaded: list[torch.Tensor] = []
        self._garbled = False
        TAP.listen(self.listener)

    def verify(self, layer: Layer) -> None:
        """Notice state that TE rebuilt without touching its buffers, as after a change of recipe."""
        state = private.delayed(layer.module, private.FORWARD)
        if (state and state.scale) is not self._mapped.get(layer.name):
            self._shape = None

    def _map(self, buffers: dict[str, private.Buffer]) -> None:
        groups: dict[str, _Group] = {}
        for layer in self._layers:
            forward = private.delayed(layer.module, private.FORWARD)
            self._mapped[layer.name] = forward.scale if forward else None
            for direction in (private.FORWARD, private.BACKWARD):
                if state := private.delayed(layer.module, direction):
                    self._place(layer, direction, state, buffers, groups)
        self._buffers = {key: group.buffer for key, group in groups.items()}
        self._places = {
            key: (np.array(group.tensors, np.intp), np.array(group.columns, np.intp))
            for key, group in groups.items()
        }
        self._widths, self._sent = {key: group.starts[-1] for key, group in groups.items()}, ()
        for group in groups.values():
            self._zero = group.buffer.scales[0].new_zeros(1)
        self._sharing = self._find_sharing(groups)
        self._find_reduced(groups)

    def _find_reduced(self, groups: dict[str, _Group]) -> None:
        self._reduced, places, start = [], [], 0
        for key, group in groups.items():
            if private.reducing_ranks(key):
                columns = dict(zip(group.tensors, group.columns, strict=True))
                for first, newest, tensors in group.newest:
                    self._reduced.append(newest)
                    places += [(tensor, start + columns[tensor] - first) for tensor in tensors]
                    start += len(newest)
        self._reduced_places = np.array(places, np.intp).reshape(-1, 2).T

    def _find_sharing(self, groups: dict[str, _Group]) -> dict[ScaleGroup, npt.NDArray[np.intp]]:
        by_ranks: dict[tuple[int, ...], list[int]] = {}
        reduced_over: dict[int, tuple[int, ...]] = {}
        for key, group in groups.items():
            ranks = private.reducing_ranks(key)
            by_ranks.setdefault(ranks, []).extend(group.tensors)
            reduced_over |= dict.fromkeys(group.tensors, ranks)
        for layer in self._layers:
            ranks = private.gathering_ranks(layer.module)
            for tensor in _gathered(layer) if ranks else ():
                if tensor in reduced_over and not set(ranks) <= set(reduced_over[tensor]):
                    by_ranks.setdefault(ranks, []).append(tensor)
        names = {layer.first + at: name for layer in self._layers for at, name in enumerate(layer.tensors)}
        return {
            ScaleGroup(ranks, tuple(names[tensor] for tensor in tensors)): np.array(tensors, np.intp)
            for ranks, tensors in by_ranks.items()
            if ranks
        }

    def _place(
        self,
        layer: Layer,
        direction: str,
        state: private.Delayed,
        buffers: dict[str, private.Buffer],
        groups: dict[str, _Group],
    ) -> None:
        key, at = private.position(layer.module, direction) or (_DETACHED, 0)
        if key in buffers and at < len(buffers[key].scales) and buffers[key].scales[at] is state.scale:
            group = groups.get(key) or groups.setdefault(key, _Group(buffers[key]))
            start = group.starts[at]
        else:  # TE will never update this state: a deep copy of a used module, say
            group = groups.get(_DETACHED) or groups.setdefault(_DETACHED, _Group(private.Buffer([], [])))
            start = group.starts[-1]
            group.buffer.amaxes.append(state.history[0])
            group.buffer.scales.append(state.scale)
            group.starts.append(start + len(state.scale))
        format = private.cast_format(layer.module, direction)
        group.newest.append((start, state.history[-1], []))
        for index in range(layer.first, layer.first + 3 * len(layer.parts)):
            its_direction, slot = layer.slot(index)
            if its_direction == direction:
                group.tensors.append(index)
                group.newest[-1][2].append(index)
                group.columns.append(start + slot)
                self._largest[index], self._smallest[index] = format.largest, format.smallest

    def collect(self, transfer: Transfer, *, trained: bool) -> None:
        TAP.release()
        buffers = private.buffers()
        shape = [(key, id(buffer.scales), len(buffer.scales)) for key, buffer in buffers.items()]
        if shape != self._shape:
            self._shape = shape
            self._map(buffers)
        self.used, self._garbled = self.listener.take(), False
        sent, parts = [], [self._zero]
        for key, buffer in self._buffers.items():
            updates = self.used.get(key)
            if updates is None:
                if not trained or (TAP.evaluated and not key.startswith("backward")):
                    continue
                updates = Updates()  # TE skipped its update, so the amaxes still lie in row 0
                updates.add(buffer)
            if updates.garbled:
                self._garbled = True
                continue
            amax, scale = updates.amaxes[-1], updates.scales[-1]
            rows, width = 1, amax.numel()
            if len(updates.amaxes) > 1:
                rows, (amax, scale) = ROWS, (each.view(-1) for each in updates.extremes())
            sent.append(_Sent(key, rows, width, key in self.used))
            parts += [amax, scale, *buffer.scales]
        reduced = self._reduced if self._buffers.keys() <= self.used.keys() else []
        if (shapes := tuple(sent)) != self._sent:
            self._sent, self._uploaded = shapes, []
            self._at = self._index(reduced=bool(reduced))
        if sent:
            self._packed = torch.cat([*parts, *reduced])
            self._ticket = transfer.add(self._packed)

    def _index(self, *, reduced: bool) -> npt.NDArray[np.intp]:
        """Where each tensor's values lie in what `collect` sends, which begins with a zero for missing ones.

        The rows are the amaxes, as many scales, the next scale, and the newest amax over all ranks.
        """
        rows = max((sent.rows for sent in self._sent), default=1)
        at, start = np.zeros((2 * rows + 2, self._size), np.intp), 1
        for sent in self._sent:
            tensors, columns = self._places[sent.key]
            known = columns < sent.width  # a module may have registered after the update
            for first in (0, rows):
                offsets = start + np.arange(rows)[:, None] % sent.rows * sent.width
                at[first : first + rows, tensors[known]] = offsets + columns[known]
                start += sent.rows * sent.width
            at[-2, tensors] = start + columns
            start += self._widths[sent.key]
        if reduced:
            at[-1, self._reduced_places[0]] = start + self._reduced_places[1]
        return at

    def signals_on_device(self, names: Collection[str]) -> dict[str, torch.Tensor]:
        if not (self._sent and names):
            return {}
        if not self._uploaded:
            constants = self._at, self._largest, self._smallest
            self._uploaded = [upload(each, self._packed.device) for each in constants]
        at, *limits = self._uploaded
        formulas = _formulas(torch, self._packed.take(at), *limits)
        return {name: formula() for name, formula in formulas.items() if name in names}

    def decode(self, transfer: Transfer, into: Numerics, switched: Collection[str]) -> None:
        into.scales_frozen |= self._garbled
        if not self._sent:
            return
        table = transfer[self._ticket].take(self._at)
        used, next_scale = table[0] != 0, table[-2]
        into.scales_frozen |= any(not s.updated and used[self._places[s.key][0]].any() for s in self._sent)
        cast = np.logical_or.reduceat(used, self._firsts)
        # An optimizer that casts the weights itself leaves an amax for a layer outside FP8 too.
        for name in switched:
            cast[self._numbers[name]] = False
        into.fp8_layers = int(np.count_nonzero(cast & self._linear))
        with np.errstate(all="ignore"):
            formulas = _formulas(np, table, self._largest, self._smallest)
            into.signals.update({name: formula() for name, formula in formulas.items()})
        if len(self._sent) == len(self._buffers):
            into.shared_scales = {group: next_scale[tensors] for group, tensors in self._sharing.items()}
        if np.count_nonzero(finite := np.isfinite(next_scale)) < len(finite):
            into.signals["nonfinite_scale"] = (~finite).astype(np.float32)

    def close(self) -> None:
        TAP.leave(self.listener)
