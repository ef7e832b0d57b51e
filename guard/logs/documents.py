"""Rows from a JSON document: lists of records and series of numbers, at any depth."""

import heapq
import itertools
import math
import operator
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fp8guard.logs import files, json_values
from fp8guard.logs.names import TRAINING, VALIDATION, Vocabulary, words
from fp8guard.logs.notes import FaultNotes, Note
from fp8guard.logs.rows import Records, Row, as_number

_DEPTH = 16
_START = re.compile(r'\s*(\{\s*"|\[\s*(\{\s*"|\[|-?\d[\d.eE+-]*\s*,))')
_REMARK = re.compile(r"^ *(//|#|```).*", re.MULTILINE)  # a comment, or the fence of a pasted block
_CONTAINERS = ("values", "data", "y")  # keys that say nothing about what they hold


def is_document(start: str) -> bool:
    return _START.match(_REMARK.sub("", start)) is not None


@dataclass
class _Series:
    path: tuple[str, ...]
    steps: "array[float]" = field(default_factory=lambda: array("d"))  # empty if the document gives none
    values: "array[float]" = field(default_factory=lambda: array("d"))
    nulls: set[int] = field(default_factory=set)
    padding: set[int] = field(default_factory=set)
    spelt_nan: set[int] = field(default_factory=set)
    keyed: bool = False  # by step, in an object, whose keys may come in any order

    def add(self, item: Any, step: float | None = None) -> None:
        value = as_number(item, counts=True)
        if value is None or item == "nan":
            (self.nulls if value is None else self.spelt_nan).add(len(self.values))
        self.values.append(math.nan if value is None else value)
        if step is not None:
            self.steps.append(step)


class _Document:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._series: dict[tuple[str, ...], _Series] = {}
        self._settings: dict[tuple[str, ...], dict[str, Any]] = {}
        self._headings: list[str] = []
        self._records = Records(vocabulary)
        self.tally = FaultNotes()

    def _at(self, path: tuple[str, ...]) -> _Series:
        return self._series.get(path) or self._series.setdefault(path, _Series(path))

    def _record_reader(self, path: tuple[str, ...]) -> Callable[[dict[str, Any]], Row]:
        """The key that records are listed under may name their metric, or their split."""
        key, row = path[-1] if path else "", self._records.row
        if self._vocabulary.role(key):
            return lambda record: row({"name": key, **record})
        if VALIDATION.intersection(words(key)) and TRAINING.isdisjoint(words(key)):
            return lambda record: row({**record, "": "val"})
        return row

    def walk(self, value: Any, path: tuple[str, ...] = ()) -> Iterator[Row]:
        if len(path) <= _DEPTH and isinstance(value, dict | list):
            yield from self._object(value, path) if isinstance(value, dict) else self._array(value, path)

    def _object(self, members: dict[str, Any], path: tuple[str, ...]) -> Iterator[Row]:
        read = self._record_reader(path)
        scalars: dict[str, Any] = {}
        self._settings[path] = scalars
        for key, item in members.items():
            if key.isdecimal() and isinstance(item, dict):  # keyed by step
                yield read({"step": key, **item})
            elif key.isdecimal() and not isinstance(item, list):
                self._at(path).add(item, float(key))
                self._at(path).keyed = True
            elif key == "columns":
                self._headings = [str(name) for name in item] if isinstance(item, list) else []
            elif isinstance(item, dict | list):
                yield from self.walk(item, (*path, key))
            else:
                scalars[key] = item
        if not path and any(map(self._vocabulary.is_loss, scalars)):  # one of many indented records
            yield read(scalars)

    def _array(self, items: list[Any], path: tuple[str, ...]) -> Iterator[Row]:
        read, series = self._record_reader(path), self._at(path)
        of_runs = self._is_run(next((item for item in items if isinstance(item, dict)), {}))
        for item in items:
            if isinstance(item, dict) and of_runs:
                run = _Document(self._vocabulary)
                yield from itertools.chain(run.walk(item), run.series_rows())
            elif isinstance(item, dict):
                yield read(item)
            elif not isinstance(item, list):
                if not series.steps:
                    series.add(item)
            elif self._headings:
                yield read(dict(zip(self._headings, item, strict=False)))
            elif len(item) in (2, 3) and (step := as_number(item[-2], counts=True)) is not None:
                series.add(item[-1], step)  # [step, value], or [time, step, value]
            elif item and series.steps:
                self.tally.add("A malformed row was left out", f"at {str(item)[:60]!r}")

    def _is_run(self, item: dict[str, Any]) -> bool:
        """Whether an element holds a whole curve, not one step."""
        if any(self._vocabulary.signal(key) == "counter" and not isinstance(item[key], list) for key in item):
            return False
        lists = {key: value for key, value in item.items() if isinstance(value, list) and len(value) > 1}
        return any(
            self._vocabulary.is_loss(key) or isinstance(value[0], dict) for key, value in lists.items()
        )

    def _name(self, series: _Series) -> str:
        path = [key for key in series.path if key not in _CONTAINERS]
        whole = "/".join(path) or "value"
        return whole if self._vocabulary.role(whole) or not path else path[-1]

    def _steps(self, series: _Series, counters: list[_Series]) -> "array[float] | None":
        settings = self._settings.get(series.path[:-1], {})
        if interval := as_number(settings.get("step_interval")):
            # A sampled series, as in Megatron's golden values, spells a step that was not logged "nan".
            series.padding = series.spelt_nan
            if series.padding and self._vocabulary.is_loss(self._name(series)):
                what = 'A loss spelt "nan" was taken for a step that was not logged'
                self.tally.add(what, f"in {self._name(series)!r}", len(series.padding))
            start = as_number(settings.get("start_step")) or 0.0
            return series.steps or array("d", (start + interval * i for i in range(len(series.values))))
        for other in counters:
            if len(other.values) == len(series.values) and other.steps == series.steps:
                return other.values
        return series.steps if len(series.steps) == len(series.values) else None

    def _is_counter(self, series: _Series) -> bool:
        name = " ".join(word for key in series.path[-1:] for word in words(key) if word not in VALIDATION)
        return name == "x" or self._vocabulary.signal(name) == "counter"

    def series_rows(self) -> Iterator[Row]:
        """The series side by side: by step, or by position where they have no steps."""
        useful = [
            s
            for s in self._series.values()
            if s.values and self._vocabulary.role(self._name(s)) and not self._is_counter(s)
        ]
        counters: dict[tuple[str, ...], list[_Series]] = defaultdict(list)
        for series in filter(self._is_counter, self._series.values()):
            counters[series.path[:-1]].append(series)
        steps = [self._steps(series, counters[series.path[:-1]]) for series in useful]
        longest = max((len(series.values) for series in useful), default=0)
        stepped = any(steps)
        streams = []
        for series, own in zip(useful, steps, strict=True):
            if own or (not stepped and len(series.values) == longest):
                streams.append(_cells(self._name(series), series, own))
            elif self._vocabulary.signal(self._name(series)) == "loss" and len(series.nulls) < len(
                series.values
            ):
                what = "A series of losses was left out, as its length fits no steps"
                self.tally.add(what, f"in {self._name(series)!r}")
        merged = heapq.merge(*streams, key=operator.itemgetter(0))
        for (_, step), cells in itertools.groupby(merged, operator.itemgetter(0)):
            record: dict[str, float | None] = {"step": step} if stepped else {}
            for _, name, value in cells:
                if name in record:
                    yield self._records.row(record)
                    record = {"step": step}
                record[name] = value
            yield self._records.row(record)


def _cells(
    name: str, series: _Series, steps: "array[float] | None"
) -> Iterator[tuple[tuple[int, float], str, float | None]]:
    restarts, previous = 0, -math.inf
    for index in np.argsort(series.steps, kind="stable") if series.keyed else range(len(series.values)):
        step = steps[index] if steps else index
        restarts, previous = restarts + (step < previous), step
        if index not in series.padding:
            yield (restarts, step), name, None if index in series.nulls else series.values[index]


class NotJson(Exception):
    """The file began like a JSON document, but goes on as something else. The message says where."""


def read_document(path: Path, vocabulary: Vocabulary, note: Note) -> Iterator[Row]:
    document = _Document(vocabulary)
    try:
        try:
            for value in json_values.values(_REMARK.sub("", files.text(path))):
                yield from document.walk(value)
        except json_values.CutShort as cut:
            yield from document.walk(cut.whole_part())
            note("The JSON breaks off before its end. It was read as far as it goes.")
    except (RecursionError, ValueError) as error:
        raise NotJson(str(error)) from error
    yield from document.series_rows()
    for text in document.tally.notes():
        note(text)
