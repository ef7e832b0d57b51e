"""Rows from TensorBoard event files.

Scalars need a few fields of four protobuf messages, which is far less than TensorBoard or protobuf would
add to a training environment.
"""

import functools
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from fp8guard.logs.files import open_bytes
from fp8guard.logs.names import Vocabulary
from fp8guard.logs.rows import Row, Shape

_HEADER = 12  # a record's length, and the checksum of that length
_KNOWN_TAGS = 100_000
_FLOAT = struct.Struct("<f")
# TensorProto's dtypes, as struct formats. bfloat16 is the upper half of a float.
_BFLOAT16, _HALF = 14, 19
_FORMATS = {1: "<f", 2: "<d", 3: "<i", 9: "<q", _HALF: "<e", _BFLOAT16: "<f"}


@functools.lru_cache(maxsize=1024)
def record_length(header: bytes) -> int | None:
    """None unless `header` begins a TFRecord, which its masked CRC-32C proves."""
    if len(header) != _HEADER:
        return None
    crc = 0xFFFFFFFF
    for byte in header[:8]:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    length, expected = struct.unpack("<QI", header)
    return (
        length if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF == expected and length < 2**31 else None
    )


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


def _records(path: Path, note: Callable[[str], None]) -> Iterator[bytes]:
    with open_bytes(path) as file:
        while header := file.read(_HEADER):
            length = record_length(header)
            if length is None or len(data := file.read(length + 4)) < length + 4:
                note(f"{path.name} is cut short or damaged. It was read as far as it is sound.")
                return
            yield data[:length]


class _Events:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tags: dict[bytes, list[str]] = {}  # by the bytes between an event's step and its one float

    def scalars(self, record: bytes) -> tuple[int, list[tuple[str, float]]]:
        # Nearly every event is a time, a step and one float, and is known by its middle without parsing.
        middle = None
        if record[0] == 0x09 and record[9:10] == b"\x10" and record[-5] == 0x15:
            step, at = _varint(record, 10)
            middle = record[at:-4]
            if (tags := self._tags.get(middle)) is not None:
                return step, [(tag, _FLOAT.unpack(record[-4:])[0]) for tag in tags]
        event = dict(_fields(record))
        stated, summary = event.get(2, 0), event.get(5)
        if not isinstance(stated, int) or not isinstance(summary, bytes):
            return 0, []
        found = list(_scalars(summary, self._vocabulary))
        if middle is not None and len(self._tags) < _KNOWN_TAGS and _is_one_float(summary, record):
            self._tags[middle] = [tag for tag, _ in found]
        return stated, found


def _is_one_float(summary: bytes, record: bytes) -> bool:
    (_, entry), *others = _fields(summary)
    alone = not others and isinstance(entry, bytes) and [number for number, _ in _fields(entry)] == [1, 2]
    return alone and record.endswith(summary)


def read_events(paths: Iterable[Path], vocabulary: Vocabulary, note: Callable[[str], None]) -> Iterator[Row]:
    """Scalars that follow one another at the same step make one row."""
    row: dict[str, float] = {}
    events, damaged = _Events(vocabulary), 0
    for record in (record for path in paths for record in _records(path, note)):
        try:
            step, scalars = events.scalars(record)
        except (IndexError, ValueError, struct.error):
            damaged += 1
            continue
        step -= step >> 63 << 64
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
