"""Signals over steps, at full or at bounded resolution."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fp8guard.record.shard import Part, View
from fp8guard.record.table import (
    HEAD,
    RUN_TYPE,
    SUMMARY,
    VALUE,
    Array,
    Schema,
    Table,
    TensorName,
    changes,
    joined,
    reduce_rows,
    worst,
)


@dataclass(frozen=True)
class RunSeries:
    """One run signal. Point i covers `steps[i]` to `last_steps[i]`, which are equal where it is exact.

    Steps at which the signal was not given have no point.
    """

    name: str
    steps: Array
    last_steps: Array
    times: Array
    """Seconds since the epoch, at the point's last step."""
    values: Array
    """The reading itself, NaN and Inf included; for several steps, the mean of the finite ones."""
    low: Array
    high: Array
    """The extremes of the steps covered. Draw these, or a one-step spike will not show."""
    nonfinite: Array
    """Whether any step covered was NaN or Inf."""

    def __len__(self) -> int:
        return len(self.steps)


@dataclass(frozen=True)
class TensorSeries:
    """One tensor signal. `values[i, j]` is the worst of `tensors[j]` from `steps[i]` to `last_steps[i]`.

    The worst is the highest, but the lowest for `scale`, `range_bits` and `next_range_bits`. NaN is missing.
    """

    signal: str
    tensors: tuple[TensorName, ...]
    steps: Array
    last_steps: Array
    values: Array

    def by_layer(self, kinds: Sequence[str] = ()) -> tuple[list[str], Array]:
        """The layers, and the worst over each one's tensors (of these `kinds`, if given): bins x layers."""
        position = {layer: i for i, layer in enumerate(dict.fromkeys(name[0] for name in self.tensors))}
        values = np.full((len(position), len(self.steps)), np.nan, np.float32)
        pick = worst(self.signal)
        for (layer, kind, _), row in zip(self.tensors, np.ascontiguousarray(self.values.T), strict=True):
            if not kinds or kind in kinds:
                pick(values[position[layer]], row, out=values[position[layer]])
        return list(position), values.T


class RunColumns:
    """Builds `RunSeries`, and remembers the columns it has read, since rows never change."""

    def __init__(self) -> None:
        self._columns: dict[str, dict[bytes, Array]] = {}

    def series(self, view: View, name: str, points: int | None) -> RunSeries:
        parts = [part for part in view.merged + view.recent if name in part.segment.schema.position]
        known, kept = self._columns.get(name, {}), {}
        tables = [
            Table(Schema(RUN_TYPE, SUMMARY, (name,)), np.empty(0, HEAD), np.empty((0, len(SUMMARY), 1)))
        ]
        first = min((int(part.heads["first"].min()) for part in parts), default=0)
        span = max((int(part.heads["last"].max()) for part in parts), default=0) + 1 - first
        width = -(-span // points) if points and sum(len(part.rows) for part in parts) > points else 0

        def thinned(table: Table) -> Table:
            return table.merged(changes((table.heads["first"] - first) // width)) if width else table

        for part in parts:
            segment = part.segment
            column = known.get(segment.identity, np.empty((0, len(segment.schema.signals), 1)))
            if len(column) < segment.rows:
                index = segment.schema.position[name]
                column = np.concatenate([column, segment.read(len(column)).values[:, :, index : index + 1]])
            kept[segment.identity] = column
            signals = VALUE if segment.schema.signals == VALUE else SUMMARY
            table = Table(Schema(RUN_TYPE, signals, (name,)), part.heads, column[part.rows]).summarized()
            given = table.values[:, 3, 0] + table.values[:, 4, 0] > 0
            tables.append(thinned(table if given.all() else table[given]))
        self._columns[name] = kept
        table = thinned(joined(tables))
        low, high, total, finite, nonfinite = table.values[:, :, 0].T
        values = np.where(finite > 0, total / np.maximum(finite, 1), high)
        heads = table.heads
        return RunSeries(name, heads["first"], heads["last"], heads["time"], values, low, high, nonfinite > 0)


class Heatmap:
    """Builds a `TensorSeries` from one shard after another."""

    def __init__(self, signal: str, tensors: Sequence[TensorName], start: int, stop: int, bins: int) -> None:
        self._signal, self._tensors = signal, tuple(tensors)
        self._position = {name: index for index, name in enumerate(tensors)}
        self._start, self._width = start, max(1, -(-(stop - start) // bins))
        self._steps = np.arange(start, stop, self._width)
        self._last_steps = np.minimum(self._steps + self._width, stop) - 1
        self._values = np.full((len(self._steps), len(tensors)), np.nan, np.float32)

    def add(self, view: View) -> None:
        if not len(self._steps):
            return
        view = view.between(self._start, int(self._last_steps[-1]) + 1)
        exact_steps = np.zeros(len(self._steps), np.int64)
        for part in view.detail + view.recent:
            exact_steps += np.bincount(self._bin(part.heads["first"]), minlength=len(self._steps))
            self._paint(part, np.ones(len(self._steps), bool))
        # A merged row says only that its peak fell somewhere in its steps, so exact rows overrule it.
        for part in view.merged:
            self._paint(part, exact_steps <= self._last_steps - self._steps)

    def result(self) -> TensorSeries:
        return TensorSeries(self._signal, self._tensors, self._steps, self._last_steps, self._values)

    def _bin(self, steps: Array) -> Array:
        bins: Array = np.clip((steps - self._start) // self._width, 0, len(self._steps) - 1)
        return bins

    def _paint(self, part: Part, allowed: Array) -> None:
        schema, pick = part.segment.schema, worst(self._signal)
        if self._signal not in schema.signals:
            return
        plane = part.segment.plane(self._signal, part.rows)
        columns: slice | Array = slice(None)
        if schema.members != self._tensors:
            columns = np.array([self._position.get(name, -1) for name in schema.members])
            plane, columns = plane[:, columns >= 0], columns[columns >= 0]
        first, last = self._bin(part.heads["first"]), self._bin(part.heads["last"])
        starts = changes(first * len(self._steps) + last)
        for row, low, high in zip(reduce_rows(pick, plane, starts), first[starts], last[starts], strict=True):
            block = self._values[low : high + 1]
            block[:, columns] = np.where(
                allowed[low : high + 1, None], pick(block[:, columns], row), block[:, columns]
            )
