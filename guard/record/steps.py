"""Walk through a run one step at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fp8guard.record.shard import Part, View
from fp8guard.record.table import Array, Schema, TensorName, present


class StepRecord(NamedTuple):
    step: int
    run: dict[str, float]
    """The run signals that were given at this step, and `step`."""
    tensors: dict[str, Array]
    """Arrays over `RunReader.tensors()`, NaN where missing. Empty if this step has been merged."""


def _exact_rows(parts: Sequence[Part]) -> Iterator[tuple[int, Schema, Array]]:
    for part in parts:
        exact = part.where(part.heads["count"] == 1)
        values = part.segment.read().values
        for step, row in zip(exact.heads["first"].tolist(), exact.rows.tolist(), strict=True):
            yield step, part.segment.schema, values[row]


def walk(run: View, shards: Sequence[View], tensors: Sequence[TensorName]) -> Iterator[StepRecord]:
    position = {name: index for index, name in enumerate(tensors)}
    columns: dict[int, Array] = {}  # by id: hashing a schema walks all its members
    streams = [_exact_rows(view.detail + view.recent) for view in shards]
    waiting = [next(stream, None) for stream in streams]
    for step, names, row in _exact_rows(run.recent):
        given = zip(names.members, row[0].tolist(), present(row[0]).tolist(), strict=True)
        signals = {"step": float(step)} | {name: value for name, value, there in given if there}
        planes: dict[str, Array] = {}
        for index, stream in enumerate(streams):
            while (found := waiting[index]) and found[0] < step:
                waiting[index] = next(stream, None)
            if not found or found[0] != step:
                continue
            _, schema, values = found
            if id(schema) not in columns:
                columns[id(schema)] = np.array([position[name] for name in schema.members], np.intp)
            for signal, plane in zip(schema.signals, values, strict=True):
                if not np.isnan(plane).all():
                    if signal not in planes:
                        planes[signal] = np.full(len(tensors), np.nan, np.float32)
                    planes[signal][columns[id(schema)]] = plane
        yield StepRecord(step, signals, planes)
