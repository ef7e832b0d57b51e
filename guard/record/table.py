"""Rows of signals, and how several rows merge into one that keeps their peaks.

A row is a head and a (signals x members) block of values. For tensor signals the members are tensors.
For run signals the members are their names and the one signal is "value", until `summarized`.
"""

import struct
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp8guard.rules.catalog import SIGNALS

Array = NDArray[Any]
TensorName = tuple[str, str, str]

# `sequence` numbers a store's rows and never goes back, as steps can. A merged row has the last one's.
HEAD = np.dtype(
    [
        ("sequence", "<i8"),
        ("first", "<i8"),
        ("last", "<i8"),
        ("time", "<f8"),
        ("count", "<u4"),
        ("marked", "<u4"),
    ]
)
RUN_TYPE, TENSOR_TYPE = "<f8", "<f4"

# A NaN loss is a reading, so a run signal that was not given is a NaN of its own bit pattern.
_ABSENT_BITS = 0x7FF8_0000_0000_0F08
ABSENT: float = struct.unpack("<d", struct.pack("<Q", _ABSENT_BITS))[0]

VALUE = ("value",)
SUMMARY = ("low", "high", "sum", "finite", "nonfinite")
_SUMMED = frozenset(SUMMARY[2:])
LOW_IS_WORST = frozenset({"low", *(name for name, signal in SIGNALS.items() if signal.worst == "low")})


def present(values: Array) -> Array:
    """Which exact run values were given at all."""
    mask: Array = values.view("<u8") != _ABSENT_BITS
    return mask


def worst(signal: str) -> np.ufunc:
    """The function that picks the worse of two readings, and ignores a missing one."""
    return np.fmin if signal in LOW_IS_WORST else np.fmax


@dataclass(frozen=True)
class Schema:
    type: str
    signals: tuple[str, ...]
    members: tuple[Any, ...]

    @cached_property
    def row(self) -> np.dtype[Any]:
        return np.dtype([("head", HEAD), ("values", self.type, (len(self.signals), len(self.members)))])

    @cached_property
    def position(self) -> dict[Hashable, int]:
        return {member: index for index, member in enumerate(self.members)}

    def union(self, other: "Schema") -> "Schema":
        """The schema that holds both. It is `self` if that already does."""
        if other == self:
            return self
        signals = tuple(dict.fromkeys(self.signals + other.signals))
        members = tuple(dict.fromkeys(self.members + other.members))
        same = (signals, members) == (self.signals, self.members)
        return self if same else Schema(self.type, signals, members)


@dataclass(frozen=True)
class Table:
    schema: Schema
    heads: Array
    values: Array  # rows x signals x members
    packed: Array | None = None  # the rows as a file holds them, if `heads` and `values` are views of that

    @classmethod
    def from_rows(cls, schema: Schema, rows: Array) -> "Table":
        return cls(schema, rows["head"], rows["values"], rows)

    def data(self) -> memoryview:
        rows = self.packed
        if rows is None:
            rows = np.empty(len(self), self.schema.row)
            rows["head"], rows["values"] = self.heads, self.values
        return np.ascontiguousarray(rows).view(np.uint8).data

    def __len__(self) -> int:
        return len(self.heads)

    def __getitem__(self, rows: slice | Array) -> "Table":
        if self.packed is not None:
            return Table.from_rows(self.schema, self.packed[rows])
        return Table(self.schema, self.heads[rows], self.values[rows])

    def conformed(self, schema: Schema) -> "Table":
        """The same rows in a schema that holds this one, with the rest missing."""
        if schema == self.schema:
            return self
        values = np.full((len(self), *schema.row["values"].shape), ABSENT, schema.type)
        columns = np.array([schema.position[member] for member in self.schema.members], np.intp)
        for index, signal in enumerate(self.schema.signals):
            values[:, schema.signals.index(signal), columns] = self.values[:, index]
        return Table(schema, self.heads, values)

    def summarized(self) -> "Table":
        """Rows that can be merged: exact run values become SUMMARY, and all others already are."""
        if (self.schema.type, self.schema.signals) != (RUN_TYPE, VALUE):
            return self
        value = self.values[:, 0]
        finite = np.isfinite(value)
        planes = [value, value, np.where(finite, value, 0), finite, present(value) & ~finite]
        return Table(Schema(RUN_TYPE, SUMMARY, self.schema.members), self.heads, np.stack(planes, axis=1))

    def merged(self, starts: Array) -> "Table":
        """One row for each stretch of rows that begins at an index in `starts`."""
        if len(starts) == len(self):
            return self
        heads = np.empty(len(starts), HEAD)
        for field in ("sequence", "last", "time", "marked"):
            heads[field] = np.maximum.reduceat(self.heads[field], starts)
        heads["first"] = np.minimum.reduceat(self.heads["first"], starts)
        heads["count"] = np.add.reduceat(self.heads["count"], starts)
        values = np.empty((len(starts), *self.values.shape[1:]), self.values.dtype)
        for index, signal in enumerate(self.schema.signals):
            plane = self.values[:, index]
            if signal in _SUMMED:
                with np.errstate(over="ignore", invalid="ignore"):
                    values[:, index] = np.add.reduceat(np.nan_to_num(plane), starts)
            else:
                values[:, index] = reduce_rows(worst(signal), plane, starts)
        return Table(self.schema, heads, values)


def reduce_rows(function: np.ufunc, plane: Array, starts: Array) -> Array:
    if plane.shape[1] < 256:
        return function.reduceat(plane, starts)
    # reduceat walks down one column at a time, which is many times slower on wide rows.
    return np.stack([function.reduce(stretch) for stretch in np.split(plane, starts[1:])])


def joined(tables: Sequence[Table]) -> Table:
    """Tables of one schema, end to end."""
    heads = np.concatenate([table.heads for table in tables])
    return Table(tables[0].schema, heads, np.concatenate([table.values for table in tables]))


def changes(keys: Array) -> Array:
    """The index at which each stretch of equal keys begins."""
    return np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]])[: len(keys)])
