"""Rows from a JSON document: lists of records and series of numbers, at any depth."""

import heapq
import itertools
import json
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

from fp8guard.logs import files, json_scanner
from fp8guard.logs.json_scanner import DAMAGED, REMARK, Scanner
from fp8guard.logs.names import TRAINING, VALIDATION, Vocabulary, words
from fp8guard.logs.notes import FaultNotes, Note
from fp8guard.logs.rows import Records, Row, as_number

_DEPTH = 16
_START = re.compile(r'\s*(\{\s*"|\[\s*(\{\s*"|\[|-?\d[\d.eE+-]*\s*,))')
_CONTAINERS = ("values", "data", "y")  # keys that say nothing about what they hold


def is_document(start: str) -> bool:
    return _START.match(REMARK.sub("", start, count=1)) is not None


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
    def __init__(self, chunks: Iterator[str], vocabulary: Vocabulary) -> None:
        self.scanner, self._vocabulary = Scanner(chunks), vocabulary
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

    def walk(self, path: tuple[str, ...] = ()) -> Iterator[Row]:
        opening = self.scanner.peek()
        if len(path) > _DEPTH or opening not in ("{", "["):
            self.scanner.value()
        else:
            yield from self._object(path) if opening == "{" else self._array(path)

    def _object(self, path: tuple[str, ...]) -> Iterator[Row]:
        scanner, read = self.scanner, self._record_reader(path)
        scalars: dict[str, Any] = {}
        self._settings[path] = scalars
        for _ in scanner.members("}"):
            key = str(scanner.value())
            opening = scanner.peek()
            if key.isdecimal() and opening != "[":  # keyed by step
                if isinstance(item := scanner.element(), dict):
                    yield read({"step": key, **item})
                elif item is not DAMAGED:
                    self._at(path).add(item, float(key))
                    self._at(path).keyed = True
            elif key == "columns":
                self._headings = (
                    [str(name) for name in item] if isinstance(item := scanner.value(), list) else []
                )
            elif opening in ("{", "["):
                yield from self.walk((*path, key))
            else:
                scalars[key] = scanner.value()
        if not path and any(map(self._vocabulary.is_loss, scalars)):  # one of many indented records
            yield read(scalars)

    def _array(self, path: tuple[str, ...]) -> Iterator[Row]:
        read = self._record_reader(path)
        of_runs = None
        for _ in self.scanner.members("]"):
            nested = self.scanner.peek() in "[{"
            item = self.scanner.element()
            if isinstance(item, dict):
                of_runs = self._is_run(item) if of_runs is None else of_runs
                if of_runs:
                    run = _Document(iter([json.dumps(item)]), self._vocabulary)
                    yield from itertools.chain(run.walk(), run.series_rows())
                else:
                    yield read(item)
            elif not isinstance(item, list):
                if not (nested or self._at(path).steps):  # a damaged number keeps its place in the series
                    self._at(path).add(item)
            elif self._headings:
                yield read(dict(zip(self._headings, item, strict=False)))
            else:
                self._pair(self._at(path), item)

    def _pair(self, series: _Series, item: list[Any]) -> None:
        """[step, value], or [time, step, value]."""
        inner = [pair for pair in item if isinstance(pair, list)] if series.steps else []
        if len(item) in (2, 3) and len(inner) < 2 and (step := as_number(item[-2], counts=True)) is not None:
            series.add(item[-1], step)
        elif item and series.steps:
            self.tally.add("A malformed row was left out", f"at {str(item)[:60]!r}")
            for pair in inner:  # a pair that was never closed holds those after it
                self._pair(series, pair)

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
            if self._vocabulary.role(self._name(s)) and not self._is_counter(s)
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
    """The file began like a JSON document, but goes on as something else."""


def read_document(path: Path, vocabulary: Vocabulary, note: Note) -> Iterator[Row]:
    document = _Document(files.chunks(path, json_scanner.CHUNK), vocabulary)
    while opening := document.scanner.peek():
        if opening not in "{[":
            raise NotJson
        try:
            yield from document.walk()
        except json.JSONDecodeError as error:
            if len(error.doc) - error.pos > 1024 or error.doc[error.pos :].strip().count("\n") > 1:
                raise NotJson from error
            note("The JSON breaks off before its end. It was read as far as it goes.")
            break
        except (RecursionError, ValueError) as error:
            raise NotJson from error
    yield from document.series_rows()
    for start in document.scanner.damaged:
        document.tally.add("A malformed row was left out", f"at {start!r}")
    for text in document.tally.notes():
        note(text)
