"""Rows that the step path has packed and the writer has not stored yet."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fp8guard.record.store import Limits, Store
from fp8guard.record.table import (
    ABSENT,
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
_CHUNK_BYTES = 2**20
_SPARE_CHUNKS = 8


class _Chunk:
    """Room for some rows. Its memory is used again, so that a step allocates nothing large."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self.used = schema, 0
        self.table = Table.from_rows(
            schema, np.empty(max(1, _CHUNK_BYTES // schema.row.itemsize), schema.row)
        )
        self.heads, self.values = self.table.heads, self.table.values.reshape(len(self.table), -1)


class Backlog:
    """A bounded queue in front of one `Store`. The step path adds to it and the writer drains it."""

    def __init__(self, folder: Path, limits: Limits, schema: Schema) -> None:
        self.folder, self._limits, self._schema = folder, limits, schema
        self.size = 0
        self._mutex = threading.RLock()
        self._chunks: list[_Chunk] = []
        self._spare: list[_Chunk] = []
        self._numbered: list[_Chunk] = []  # taken by the writer; a failed write is tried again
        self._store: Store | None = None
        self._sequence = -1

    @property
    def pressing(self) -> bool:
        """Whether the writer should not wait for its next round."""
        return self.size > self._limits.backlog_bytes // 8

    def _room(self) -> _Chunk | None:
        """The chunk whose row `used` is free, or None if the backlog is full. Hold the mutex."""
        size = self._schema.row.itemsize
        if self._chunks and (last := self._chunks[-1]).schema is self._schema:
            if last.used and self.size + size > max(self._limits.backlog_bytes, 4 * size):
                return None
            if last.used < len(last.heads):
                return last
        spare = self._spare.pop() if self._spare else None
        self._chunks.append(spare if spare and spare.schema is self._schema else _Chunk(self._schema))
        return self._chunks[-1]

    def _commit(self, chunk: _Chunk, step: int, time: float, marked: bool) -> None:
        chunk.heads[chunk.used] = (0, step, step, time, 1, marked)
        chunk.used += 1
        self.size += chunk.schema.row.itemsize

    def reopen(self) -> None:
        """Make the next `drain` look at the folder afresh."""
        self._store = None

    def drain(self, *, mark: bool = False) -> None:
        """Store what is waiting. `mark` keeps full detail around the last row."""
        store, self._store = self._store or Store(self.folder, self._limits), None
        self._store_numbered(store)
        with self._mutex:
            chunks, self._chunks = self._chunks, []
        self._sequence = max(self._sequence, store.sequence)
        for chunk in chunks:
            chunk.heads["sequence"][: chunk.used] = self._sequence + 1 + np.arange(chunk.used)
            self._sequence += chunk.used
        self._numbered = chunks
        self._store_numbered(store)
        if mark:
            store.mark_last()
        self._store = store

    def _store_numbered(self, store: Store) -> None:
        while self._numbered:
            chunk = self._numbered[0]
            store.append(chunk.table[: chunk.used])
            del self._numbered[0]
            with self._mutex:
                self.size -= chunk.used * chunk.schema.row.itemsize
                chunk.used = 0
                self._spare = [*self._spare[1 - _SPARE_CHUNKS :], chunk]


class RunBacklog(Backlog):
    def __init__(self, folder: Path, limits: Limits) -> None:
        super().__init__(folder, limits, Schema(RUN_TYPE, VALUE, ()))
        self.dropped = 0

    def add(self, step: int, time: float, run: Mapping[str, float]) -> bool:
        """Queue one step. Return False if it had more names than can be kept."""
        names = self._schema.members
        fits = run.keys() <= self._schema.position.keys()
        if not fits and len(names) < MAX_RUN_SIGNALS:
            names = tuple(dict.fromkeys((*names, *run)))
            fits, names = len(names) <= MAX_RUN_SIGNALS, names[:MAX_RUN_SIGNALS]
            self._schema = Schema(RUN_TYPE, VALUE, names)
        with self._mutex:
            if chunk := self._room():
                chunk.values[chunk.used] = [run.get(name, ABSENT) for name in names]
                self._commit(chunk, step, time, marked=False)
            else:
                self.dropped += 1
        return fits


class TensorBacklog(Backlog):
    def __init__(self, folder: Path, limits: Limits, tensors: Sequence[TensorName]) -> None:
        super().__init__(folder, limits, Schema(TENSOR_TYPE, (), tuple(tensors)))
        self._missing = np.full(len(tensors), np.nan, TENSOR_TYPE)

    def add(self, step: int, time: float, signals: Mapping[str, Array], marked: bool) -> None:
        schema = self._schema
        if new := signals.keys() - schema.signals:
            ordered = tuple(name for name in signals if name in new)
            schema = self._schema = Schema(TENSOR_TYPE, schema.signals + ordered, schema.members)
        if not schema.signals or not schema.members:
            return
        planes = [signals.get(name, self._missing) for name in schema.signals]
        with self._mutex:
            if chunk := self._room():
                np.concatenate(planes, out=chunk.values[chunk.used])
                self._commit(chunk, step, time, marked)
            else:
                _merge_into_last(self._chunks[-1], step, time, planes, marked)


def _merge_into_last(chunk: _Chunk, step: int, time: float, planes: list[Array], marked: bool) -> None:
    """The disk is not keeping up: give up resolution, not peaks."""
    row = chunk.used - 1
    _, first, last, _, count, was_marked = chunk.heads[row].tolist()
    chunk.heads[row] = (0, min(first, step), max(last, step), time, count + 1, was_marked or marked)
    for signal, kept, plane in zip(chunk.schema.signals, chunk.table.values[row], planes, strict=True):
        worst(signal)(kept, plane, out=kept)
