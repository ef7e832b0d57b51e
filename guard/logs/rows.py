"""Rows of named numbers: what every format is reduced to, and where they wait for the second pass."""

import functools
import itertools
import math
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from fp8guard.logs.names import VALIDATION, VALUE_KEYS, Vocabulary
from fp8guard.logs.numbers import parse_count, parse_number

# A record comes from a data file. The others are console output: one line, a step with its metrics on the
# lines below, a progress bar, and a sentence such as "saved at step 5".
Form = Literal["record", "line", "block", "bar", "prose"]

_CHUNK = 1 << 16
_SAMPLES = 64
_DEPTH = 4
_NUMBERS = frozenset({int, float})


class Shape(NamedTuple):
    names: tuple[str, ...]
    form: Form = "record"
    nulls: tuple[str, ...] = ()  # losses that a JSON record names, but gives no number for
    rounded: bool = False  # the counter is written like 1.2k


Row = tuple[Shape, Sequence[float]]


def as_number(value: Any, counts: bool = False) -> float | None:
    if isinstance(value, str):
        return parse_count(value) if counts else parse_number(value)
    if isinstance(value, list):  # such as one learning rate for each parameter group
        return as_number(value[0]) if value and not isinstance(value[0], list) else None
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    try:
        return float(value)
    except OverflowError:
        return math.inf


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
        vocabulary, fields, nulls, held_out = self._vocabulary, {}, [], False
        for name, value in self._flatten(record, "", _DEPTH):
            if vocabulary.role(name) is None:
                held_out = held_out or (isinstance(value, str) and value.lower() in VALIDATION)
            elif (
                number := value if type(value) is float else as_number(value, vocabulary.counts(name))
            ) is not None:
                fields[name] = number
            elif vocabulary.signal(name) == "loss":
                nulls.append(name)
        if held_out:
            return Shape(tuple(map(vocabulary.held_out, fields))), list(fields.values())
        return Shape(tuple(fields), nulls=tuple(nulls)), list(fields.values())

    def _flatten(self, record: Mapping[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
        for key, value in record.items():
            if key.lower() in VALUE_KEYS:
                texts = ((name, text) for name, text in record.items() if isinstance(text, str))
                key = self._vocabulary.named_metric(texts) or key
            if not isinstance(value, dict):
                yield prefix + key, value
            elif depth:
                yield from self._flatten(value, f"{prefix}{key}/", depth - 1)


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
        rows = (row for row in rows if row[1] or row[0].nulls)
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

    def select(self, rows: Iterable[int]) -> Iterator[tuple[int, Sequence[float]]]:
        """The rows with these numbers, in the order given."""
        sizes = [8 * len(shape.names) for shape in self.shapes]
        ends = np.cumsum(np.array(sizes)[np.asarray(self.order)])
        for row in rows:
            index = self.order[row]
            self._file.seek(ends[row] - sizes[index])
            yield index, array("d", self._file.read(sizes[index]))

    def close(self) -> None:
        self._file.close()
