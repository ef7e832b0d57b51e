"""One file of rows: a prefix, its schema as JSON, then rows of one size.

Rows are only ever appended, so a reader needs no lock, and a kill leaves at worst part of a last row,
which readers ignore and the next writer overwrites. All is little-endian, and nothing is pickled.

- The prefix has 32 bytes: `fp8grows`, 8 random bytes, the most rows that a merged row spans (u64), and the
  schema's length and CRC-32 (u32 each).
- The schema gives the values' `type` (`<f4` or `<f8`), `signals` and `members`.
- A row has its sequence number, first and last step (i64 each), time (f64), steps merged and incident mark
  (u32 each), and then signals x members values.

For tensor signals the members are `[layer, tensor, part]`, and NaN is missing. For run signals they are the
names, and the signals are `value`, or in merged rows `low`, `high`, `sum`, `finite` and `nonfinite`. A NaN
loss is a reading there, so a missing run signal is the NaN with the bits 0x7FF8000000000F08.
"""

import json
import os
import struct
import zlib
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from pathlib import Path

import numpy as np

from fp8guard.record.jsonfiles import publish
from fp8guard.record.table import HEAD, RUN_TYPE, TENSOR_TYPE, Array, Schema, Table

_MAGIC = b"fp8grows"
_PREFIX = struct.Struct("<8s8sQII")  # magic, identity, width, length and CRC-32 of the schema
_WIDE_ROW = 16384  # above this, a read per row beats reading whole rows


class DamagedSegment(Exception):
    """The file is not a segment."""


@lru_cache(maxsize=8)
def _encode_schema(schema: Schema) -> bytes:
    return json.dumps({"type": schema.type, "signals": schema.signals, "members": schema.members}).encode()


@lru_cache(maxsize=256)
def _decode_schema(text: bytes) -> Schema:
    fields = json.loads(text)
    if fields["type"] not in (RUN_TYPE, TENSOR_TYPE):
        raise ValueError(fields["type"])
    members = tuple(name if isinstance(name, str) else tuple(name) for name in fields["members"])
    return Schema(fields["type"], tuple(fields["signals"]), members)


class Segment:
    """An open segment. It stays readable if the writer deletes or replaces its file meanwhile."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb", buffering=0)
        try:
            magic, identity, width, length, checksum = _PREFIX.unpack(self._read(0, _PREFIX.size))
            self._start: int = _PREFIX.size + length
            size = os.fstat(self._file.fileno()).st_size
            text = self._read(_PREFIX.size, min(length, size))
            if magic != _MAGIC or zlib.crc32(text) != checksum:
                raise ValueError("bad prefix")
            self.schema = _decode_schema(text)
        except (struct.error, ValueError, KeyError, TypeError) as error:
            self.close()
            raise DamagedSegment(path) from error
        except OSError:
            self.close()
            raise
        self.identity: bytes = identity
        self.width: int = max(1, width)  # how many sequence numbers a merged row may span
        self.rows: int = (size - self._start) // self.schema.row.itemsize

    @staticmethod
    def create(path: Path, schema: Schema, rows: Iterable[memoryview], *, width: int = 1) -> None:
        text = _encode_schema(schema)
        prefix = _PREFIX.pack(_MAGIC, os.urandom(8), width, len(text), zlib.crc32(text))
        # A merged file replaces the only copy of old data.
        publish(path, chain([memoryview(prefix + text)], rows), durable=width > 1)

    def __enter__(self) -> "Segment":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    @property
    def size(self) -> int:
        return self._offset(self.rows)

    def write(self, row: int, data: bytes | memoryview, skip: int = 0) -> None:
        """Write from `skip` bytes into row number `row`."""
        with self.path.open("r+b") as file:
            file.seek(self._offset(row) + skip)
            file.write(data)
        self.rows = max(self.rows, row + len(data) // self.schema.row.itemsize)

    def read(self, start: int = 0, stop: int | None = None) -> Table:
        stop = self.rows if stop is None else min(stop, self.rows)
        size = max(0, stop - start) * self.schema.row.itemsize
        data = self._read(self._offset(start), size)
        return Table.from_rows(
            self.schema, np.frombuffer(data, self.schema.row, len(data) // self.schema.row.itemsize)
        )

    def heads(self, start: int = 0) -> Array:
        if self.schema.row.itemsize < _WIDE_ROW:
            return self.read(start).heads.copy()
        data = b"".join(self._read(self._offset(row), HEAD.itemsize) for row in range(start, self.rows))
        return np.frombuffer(data, HEAD)

    def plane(self, signal: str, rows: Array) -> Array:
        """One signal at the given ascending row numbers: rows x members."""
        index = self.schema.signals.index(signal)
        if self.schema.row.itemsize < _WIDE_ROW:
            plane: Array = self.read(int(rows[0]), int(rows[-1]) + 1).values[rows - rows[0], index]
            return plane
        size = len(self.schema.members) * np.dtype(self.schema.type).itemsize
        skip = HEAD.itemsize + index * size
        data = b"".join(self._read(self._offset(row) + skip, size) for row in rows.tolist())
        return np.frombuffer(data, self.schema.type).reshape(len(rows), -1)

    def _offset(self, row: int) -> int:
        return self._start + row * self.schema.row.itemsize

    def _read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)


def sound(heads: Array) -> Array:
    """Which rows are real. A power cut can leave zeros where rows were about to go."""
    mask: Array = (heads["count"] > 0) & (heads["first"] >= 0) & (heads["first"] <= heads["last"])
    return mask & (heads["last"] < 2**48) & (heads["time"] >= 0) & (heads["time"] < 2**36)
