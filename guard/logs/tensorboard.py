"""Rows from TensorBoard event files.

Scalars need a few fields of four protobuf messages, which is far less than TensorBoard or protobuf would
add to a training environment.
"""

import functools
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import google_crc32c

from fp8guard.logs.files import opened
from fp8guard.logs.names import Vocabulary
from fp8guard.logs.notes import Note
from fp8guard.logs.rows import Row, Shape

_HEADER = 12  # a record's length, and the checksum of that length
_FLOAT = struct.Struct("<f")
# TensorProto's dtypes, as struct formats. bfloat16 is the upper half of a float.
_BFLOAT16, _HALF = 14, 19
_FORMATS = {1: "<f", 2: "<d", 3: "<i", 9: "<q", _HALF: "<e", _BFLOAT16: "<f"}


def _checksum(data: bytes) -> bytes:
    """The masked CRC-32C that follows each part of a TFRecord."""
    crc: int = google_crc32c.value(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


@functools.lru_cache(maxsize=1024)
def record_length(header: bytes) -> int | None:
    """None unless `header` begins a TFRecord."""
    length = int.from_bytes(header[:8], "little")
    return length if length < 2**31 and header[8:] == _checksum(header[:8]) else None


def is_events(start: bytes) -> bool:
    return record_length(start[:_HEADER]) is not None


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise ValueError("endless varint")


def _fields(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    at = 0
    while at < len(data):
        key, at = (data[at], at + 1) if data[at] < 0x80 else _varint(data, at)
        kind = key & 7
        if kind in (0, 2):
            size, at = (data[at], at + 1) if data[at] < 0x80 else _varint(data, at)
        elif kind in (1, 5):
            size = 8 if kind == 1 else 4
        else:
            raise ValueError("unknown wire type")
        yield key >> 3, size if kind == 0 else data[at : (at := at + size)]


def _tensor(data: bytes) -> float | None:
    fields = dict(_fields(data))
    dtype = fields.get(1)
    if not isinstance(dtype, int) or dtype not in _FORMATS:
        return None
    content = fields.get(4) or fields.get(5) or fields.get(6)  # tensor_content, float_val, double_val
    if not isinstance(content, bytes):
        packed = fields.get(7) or fields.get(10) or fields.get(13) or 0  # int_val, int64_val, half_val
        number = packed if isinstance(packed, int) else _varint(packed, 0)[0]
        if dtype not in (_HALF, _BFLOAT16):
            return float(number - (number >> 63 << 64))
        content = (number & 0xFFFF).to_bytes(2, "little")
    content = bytes(2) + content if dtype == _BFLOAT16 else content
    if len(content) != struct.calcsize(_FORMATS[dtype]):  # not a scalar
        return None
    return float(struct.unpack(_FORMATS[dtype], content)[0])


def _scalars(summary: bytes, vocabulary: Vocabulary) -> Iterator[tuple[str, float]]:
    for _, entry in _fields(summary):
        fields = dict(_fields(entry)) if isinstance(entry, bytes) else {}
        tag, simple, tensor = fields.get(1), fields.get(2), fields.get(8)
        name = tag.decode(errors="replace") if isinstance(tag, bytes) else ""
        if vocabulary.signal(name) in (None, "counter", "epoch", "rank"):  # the event has its own step
            continue
        if isinstance(simple, bytes):
            yield name, _FLOAT.unpack(simple)[0]
        elif isinstance(tensor, bytes) and (value := _tensor(tensor)) is not None:
            yield name, value


def _records(path: Path, note: Note) -> Iterator[bytes]:
    """The sound records. After damage, the next one is found by the checksum of its header."""
    damaged = False
    with opened(path) as file:
        while header := file.read(_HEADER):
            while (length := record_length(header)) is None and (byte := file.read(1)):
                header, damaged = header[1:] + byte, True
            if length is not None and _checksum(data := file.read(length)) == file.read(4):
                yield data
            else:
                damaged = True
    if damaged:
        note(f"{path.name} is cut short or damaged. The events that fail their checksum were left out.")


def _event(record: bytes, vocabulary: Vocabulary) -> tuple[int, list[tuple[str, float]]]:
    """An event's step and scalars."""
    event = dict(_fields(record))
    step, summary = event.get(2, 0), event.get(5)
    if not isinstance(step, int) or not isinstance(summary, bytes):
        return 0, []
    return step - (step >> 63 << 64), list(_scalars(summary, vocabulary))


def read_events(paths: Iterable[Path], vocabulary: Vocabulary, note: Note) -> Iterator[Row]:
    """Scalars that follow one another at the same step make one row."""
    row: dict[str, float] = {}
    damaged = 0
    for record in (record for path in paths for record in _records(path, note)):
        try:
            step, scalars = _event(record, vocabulary)
        except (IndexError, ValueError, struct.error):
            damaged += 1
            continue
        for name, value in scalars:
            if row and (row["step"] != step or name in row):
                yield Shape(tuple(row)), list(row.values())
                row = {}
            row["step"] = step
            row[name] = value
    if row:
        yield Shape(tuple(row)), list(row.values())
    if damaged:
        note(f"{damaged} damaged events were left out.")
