"""Rows of named numbers: what every format is reduced to, and where they wait for the second pass."""

import functools
import itertools
import math
import operator
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from fp8guard.logs.names import VALIDATION, Vocabulary
from fp8guard.logs.numbers import parse_number

# A record comes from a data file. The others are console output: one line, a step with its metrics on the
# lines below, a progress bar, and a sentence such as "saved at step 5".
Form = Literal["record", "line", "block", "bar", "prose"]

METRIC_KEYS = frozenset({"tag", "metric", "metric_name", "name", "key", "variable"})
_CHUNK = 1 << 16
_SAMPLES = 64
_DEPTH = 4
_NUMBERS = frozenset({int, float})


class Shape(NamedTuple):
    names: tuple[str, ...]
    form: Form = "record"


Row = tuple[Shape, Sequence[float]]


def as_number(value: Any) -> float | None:
    if isinstance(value, str):
        return parse_number(value)
    if isinstance(value, list):  # such as one learning rate for each parameter group
        return as_number(value[0]) if value and not isinstance(value[0], list) else None
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    try:
        return float(value)
    except OverflowError:
        return math.inf


def _flatten(record: Mapping[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if not isinstance(value, dict):
            yield prefix + key, value
        elif depth:
            yield from _flatten(value, f"{prefix}{key}/", depth - 1)


class Records:
    """Turns JSON objects into rows. An object may be nested, or name one metric and give its value."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._shape = functools.lru_cache(maxsize=1024)(self._useful)

    def _useful(self, keys: tuple[str, ...]) -> Shape:
        return Shape(tuple(key for key in keys if self._vocabulary.role(key)))

    def row(self, record: Mapping[str, Any]) -> Row:
        if _NUMBERS.issuperset(map(type, record.values())):  # the usual case, in a third of the time
            shape = self._shape(tuple(record))
            try:
                return shape, [float(record[name]) for name in shape.names]
            except OverflowError:
                pass
        if "value" in record:
            key = next((key for key in record if key in METRIC_KEYS and isinstance(record[key], str)), None)
            if key is not None:
                record = {record[key] if name == "value" else name: item for name, item in record.items()}
        fields, held_out = {}, False
        for name, value in _flatten(record, "", _DEPTH):
            if self._vocabulary.role(name) is None:
                held_out = held_out or (isinstance(value, str) and value.lower() in VALIDATION)
            elif (number := value if type(value) is float else as_number(value)) is not None:
                fields[name] = number
        names = map(self._vocabulary.held_out, fields) if held_out else fields
        return Shape(tuple(names)), list(fields.values())


class Spool:
    """Rows in a temporary file. Which series is the training loss is known only once all have been seen."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._chunks: list[int] = []
        self.order = array("I")  # each row's index in `shapes`
        self.shapes: list[Shape] = []
        self.samples: list[list[Sequence[float]]] = []  # of each shape, the first rows and the last
        try:
            self._fill(rows)
        except BaseException:
            self.close()
            raise
        self.counts = Counter(self.order)

    def _fill(self, rows: Iterable[Row]) -> None:
        known: dict[Shape, int] = {}
        rows = filter(operator.itemgetter(1), rows)
        while True:
            chunk, before = array("d"), len(self.order)
            for shape, values in itertools.islice(rows, _CHUNK):
                index = known.get(shape)
                if index is None:
                    index = known[shape] = len(self.shapes)
                    self.shapes.append(shape)
                    self.samples.append([])
                self.samples[index][_SAMPLES:] = (values,)
                self.order.append(index)
                chunk.extend(values)
            if len(self.order) == before:
                return
            self._chunks.append(self._file.write(chunk.tobytes()))

    def __iter__(self) -> Iterator[tuple[int, Sequence[float]]]:
        widths, offset = [len(shape.names) for shape in self.shapes], 0
        for number, size in enumerate(self._chunks):
            self._file.seek(offset)
            values, start = array("d", self._file.read(size)), 0
            offset += size
            for index in self.order[number * _CHUNK : (number + 1) * _CHUNK]:
                yield index, values[start : (start := start + widths[index])]

    def close(self) -> None:
        self._file.close()
