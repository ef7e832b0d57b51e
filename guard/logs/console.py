"""Rows from console output and from JSON Lines, which may be mixed."""

import functools
import itertools
import json
import operator
import re
from collections.abc import Iterator, Sequence

from fp8guard.logs import json_values
from fp8guard.logs.names import Vocabulary
from fp8guard.logs.notes import FaultNotes, Note
from fp8guard.logs.numbers import decimal_mark, parse_number
from fp8guard.logs.rows import Records, Row, Shape
from fp8guard.logs.templates import NUMBER, ParsedLine, study

_HEAD_LINES = 2000
_BLOCK_LINES = 500
_LONGEST_LINE = 20_000
_LOSS = re.compile(r"loss\W{1,8}(\d+[.,]\d+)", re.IGNORECASE)
_RANK = re.compile(r"^\s*(\d+): |(?:\brank|\[default)[ _:=]{0,2}(\d+)", re.IGNORECASE)
_BAR = re.compile(r"\| *[\d.]+[kM]?/[\d.]+[kM]? \[[\d:]+<[^\]]*\]")
_RECORD = re.compile(r'\s*\{ ?"')
_WORD = re.compile(r"[A-Za-z]")


class _Block:
    """A step's heading and the metrics on the lines below it."""

    def __init__(self) -> None:
        self.fields: dict[str, float] = {}
        self.last_line = 0

    def take(self) -> Iterator[Row]:
        if self.fields:
            yield Shape(tuple(self.fields), "block"), list(self.fields.values())
            self.fields = {}


def _drawings(line: str) -> list[str]:
    """Bars run together if carriage returns were lost. A print after a bar has nothing to do with it."""
    ends = [bar.end() for bar in _BAR.finditer(line)]
    if ends and _WORD.search(line, ends[-1]):
        return [line[ends[-1] :]]
    return [line[start:end] for start, end in itertools.pairwise([0, *ends[:-1], len(line)])]


def _json_rows(line: str, records: Records) -> tuple[list[Row], bool]:
    """The records on a line, which two writers may share, and whether none was damaged."""
    rows = []
    try:
        for value in json_values.values(line.replace(",}", "}")):
            rows += [records.row(value)] if isinstance(value, dict) else []
    except json.JSONDecodeError as error:  # plain text may follow a record
        return rows, bool(rows) and not re.search(r'[{}"]', error.doc[error.pos :])
    except (ValueError, RecursionError):
        return rows, False
    return rows, True


def _numbers(parts: list[str], positions: Sequence[int], decimal: str) -> list[float] | None:
    try:
        return [float(parts[2 * position + 1]) for position in positions]
    except ValueError:
        parsed = [parse_number(parts[2 * position + 1], decimal) for position in positions]
    values = [value for value in parsed if value is not None]
    return values if len(values) == len(parsed) else None


class _Reader:
    def __init__(self, vocabulary: Vocabulary, decimal: str) -> None:
        self._vocabulary, self._decimal = vocabulary, decimal
        self._records, self._is_json_lines = Records(vocabulary), False
        self._studied = functools.lru_cache(maxsize=1 << 13)(self._study)
        self._malformed = FaultNotes()
        self.block, self.tally = _Block(), FaultNotes()

    def _study(self, texts: tuple[str, ...]) -> tuple[ParsedLine | None, bool]:
        return study(texts, self._vocabulary), _RANK.search("0".join(texts)) is not None

    def notes(self) -> Iterator[str]:
        yield from self.tally.notes()
        if self._is_json_lines:  # otherwise the lines only look like JSON, and were read as text
            yield from self._malformed.notes()

    def rows(self, number: int, line: str) -> Iterator[Row]:
        if _RECORD.match(line):
            rows, sound = _json_rows(line, self._records)
            self._is_json_lines = self._is_json_lines or bool(rows)
            yield from rows
            if not sound:
                self._malformed.add(
                    "A line is not valid JSON, and may have lost a point", f"at line {number}"
                )
            if rows or (self._is_json_lines and "}" not in line):  # half written
                return
        for text in _drawings(line) if "<" in line else [line]:
            yield from self._printed(number, text)

    def _printed(self, number: int, line: str) -> Iterator[Row]:
        if len(line) > _LONGEST_LINE and _LOSS.search(line, _LONGEST_LINE):
            self.tally.add("The end of a very long line was left out", f"at line {number}")
        parts, block = NUMBER.split(line[:_LONGEST_LINE].rstrip()), self.block
        if len(parts) == 1:
            return
        reading, ranked = self._studied(tuple(parts[::2]))
        if reading is None:
            return
        for shape, positions, scales, has_loss, has_counter in reading.templates:
            if (values := _numbers(parts, positions, self._decimal)) is None:
                if has_loss:
                    self.tally.add("A line with a malformed number was left out", f"at line {number}")
                continue
            if shape.rounded:
                values = list(map(operator.mul, values, scales))
            if ranked and (has_loss or has_counter) and (rank := _RANK.search(line)):
                values.append(float(rank[1] or rank[2]))
                shape = shape._replace(names=(*shape.names, "rank"))
            if block.fields:
                near = number - block.last_line < _BLOCK_LINES
                fresh = shape.names[0] not in block.fields
                if reading.continues and near and fresh and (reading.indented or not has_counter):
                    block.fields.update(zip(shape.names, values, strict=True))
                    block.last_line = number
                    continue
                yield from block.take()
            if has_counter and not has_loss:
                block.fields, block.last_line = dict(zip(shape.names, values, strict=True)), number
            else:
                yield shape, values


def read_console(lines: Iterator[str], vocabulary: Vocabulary, note: Note) -> Iterator[Row]:
    head = list(itertools.islice(lines, _HEAD_LINES))
    reader = _Reader(vocabulary, decimal_mark([text for line in head for text in _LOSS.findall(line)]))
    for number, line in enumerate(itertools.chain(head, lines), 1):
        yield from reader.rows(number, line)
    yield from reader.block.take()
    for text in reader.notes():
        note(text)
