"""Rows that the step path has packed and the writer has not stored yet."""

import struct
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fp8guard.record.store import Limits, Store
from fp8guard.record.table import (
    ABSENT,
    PACK_HEAD,
    RUN_TYPE,
    TENSOR_TYPE,
    VALUE,
    Array,
    Schema,
    Table,
    TensorName,
    worst,
)

MAX_RUN_SIGNALS = 128


class Backlog:
    """A bounded queue in front of one `Store`. The step path adds to it and the writer drains it."""

    def __init__(self, folder: Path, limits: Limits, schema: Schema) -> None:
        self.folder, self._limits, self._schema = folder, limits, schema
        self.size = 0
        self._mutex = threading.RLock()
        self._batches: list[tuple[Schema, bytearray]] = []
        self._numbered: list[Table] = []  # taken by the writer; a failed write is tried again
        self._store: Store | None = None
        self._sequence = -1

    @property
    def pressing(self) -> bool:
        """Whether the writer should not wait for its next round."""
        return self.size > self._limits.backlog_bytes // 8

    def _push(self, row: bytes) -> bool:
        with self._mutex:
            same = bool(self._batches) and self._batches[-1][0] is self._schema
            if same and self.size + len(row) > max(self._limits.backlog_bytes, 4 * len(row)):
                return False
            if not same:
                self._batches.append((self._schema, bytearray()))
            self._batches[-1][1].extend(row)
            self.size += len(row)
            return True

    def reopen(self) -> None:
        """Make the next `drain` look at the folder afresh."""
        self._store = None

    def drain(self, *, mark: bool = False) -> None:
        """Store what is waiting. `mark` keeps full detail around the last row."""
        store, self._store = self._store or Store(self.folder, self._limits), None
        self._store_numbered(store)
        with self._mutex:
            batches, self._batches = self._batches, []
        self._sequence = max(self._sequence, store.sequence)
        for schema, data in batches:
            table = Table.from_bytes(schema, data)
            table.heads["sequence"] = self._sequence + 1 + np.arange(len(table))
            self._sequence += len(table)
            self._numbered.append(table)
        self._store_numbered(store)
        if mark:
            store.mark_last()
        self._store = store

    def _store_numbered(self, store: Store) -> None:
        while self._numbered:
            store.append(table := self._numbered[0])
            del self._numbered[0]
            with self._mutex:
                self.size -= len(table) * table.schema.row.itemsize


class RunBacklog(Backlog):
    def __init__(self, folder: Path, limits: Limits) -> None:
        super().__init__(folder, limits, Schema(RUN_TYPE, VALUE, ()))
        self.dropped = 0
        self._pack = struct.Struct("").pack

    def add(self, step: int, time: float, run: Mapping[str, float]) -> bool:
        """Queue one step. Return False if it had more names than can be kept."""
        names = self._schema.members
        fits = run.keys() <= self._schema.position.keys()
        if not fits and len(names) < MAX_RUN_SIGNALS:
            names = tuple(dict.fromkeys((*names, *run)))
            fits, names = len(names) <= MAX_RUN_SIGNALS, names[:MAX_RUN_SIGNALS]
            self._schema = Schema(RUN_TYPE, VALUE, names)
            self._pack = struct.Struct(f"<{len(names)}d").pack
        values = self._pack(*[run.get(name, ABSENT) for name in names])
        if not self._push(PACK_HEAD(0, step, step, time, 1, 0) + values):
            self.dropped += 1
        return fits


class TensorBacklog(Backlog):
    def __init__(self, folder: Path, limits: Limits, tensors: Sequence[TensorName]) -> None:
        super().__init__(folder, limits, Schema(TENSOR_TYPE, (), tuple(tensors)))
        self._missing = np.full(len(tensors), np.nan, TENSOR_TYPE)

    def add(self, step: int, time: float, signals: Mapping[str, Array], marked: bool) -> None:
        schema = self._schema
        if new := tuple(name for name in signals if name not in schema.signals):
            schema = self._schema = Schema(TENSOR_TYPE, schema.signals + new, schema.members)
        if not schema.signals or not schema.members:
            return
        planes = [
            np.ascontiguousarray(signals.get(name, self._missing), TENSOR_TYPE) for name in schema.signals
        ]
        row = b"".join([PACK_HEAD(0, step, step, time, 1, marked), *(plane.data for plane in planes)])
        if len(row) != schema.row.itemsize:
            raise ValueError(f"tensor signals must have {len(schema.members)} values each")
        with self._mutex:
            if not self._push(row):
                self._merge_into_last(step, time, planes, marked)

    def _merge_into_last(self, step: int, time: float, planes: list[Array], marked: bool) -> None:
        """The disk is not keeping up: give up resolution, not peaks."""
        last = Table.from_bytes(*self._batches[-1])[-1:]
        _, first, final, _, count, was_marked = last.heads[0].tolist()
        last.heads[0] = (0, min(first, step), max(final, step), time, count + 1, was_marked or marked)
        for signal, kept, plane in zip(self._schema.signals, last.values[0], planes, strict=True):
            worst(signal)(kept, plane, out=kept)
