"""Rows from console output and from JSON Lines, which may be mixed."""

import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence

from fp8guard.logs.names import Vocabulary
from fp8guard.logs.numbers import decimal_mark, parse_number
from fp8guard.logs.rows import Records, Row, Shape
from fp8guard.logs.templates import NUMBER, Reading, study

_HEAD_LINES = 2000
_BLOCK_LINES = 500
_LONGEST_LINE = 20_000
_LOSS = re.compile(r"loss\W{1,8}(\d+[.,]\d+)", re.IGNORECASE)
_RANK = re.compile(r"^\s*(\d+): |(?:\brank|\[default)[ _:=]{0,2}(\d+)", re.IGNORECASE)
_BAR = re.compile(r"\| *\d+/\d+ \[[\d:]+<[^\]]*\]")
_decode = json.JSONDecoder().raw_decode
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


def _without_stale_bar(line: str) -> str:
    """A print that begins where a bar ended has nothing to do with the bar."""
    bars = list(_BAR.finditer(line))
    return line[bars[-1].end() :] if bars and _WORD.search(line, bars[-1].end()) else line


def _json_row(line: str, records: Records) -> Row | None:
    try:
        record, _ = _decode(line.replace(",}", "}").lstrip())
    except (ValueError, RecursionError):
        return None
    return records.row(record)


def _numbers(parts: list[str], positions: Sequence[int], decimal: str) -> list[float] | None:
    try:
        return [float(parts[2 * position + 1]) for position in positions]
    except ValueError:
        parsed = [parse_number(parts[2 * position + 1], decimal) for position in positions]
    values = [value for value in parsed if value is not None]
    return values if len(values) == len(parsed) else None


def read_console(lines: Iterator[str], vocabulary: Vocabulary) -> Iterator[Row]:
    head = list(itertools.islice(lines, _HEAD_LINES))
    decimal = decimal_mark([text for line in head for text in _LOSS.findall(line)])

    @functools.lru_cache(maxsize=1 << 13)
    def studied(texts: tuple[str, ...]) -> tuple[Reading | None, bool]:
        return study(texts, vocabulary), _RANK.search("0".join(texts)) is not None

    block, records, is_json_lines = _Block(), Records(vocabulary), False
    for number, line in enumerate(itertools.chain(head, lines)):
        if line.lstrip().startswith(('{"', '{ "')):
            row = _json_row(line, records)
            is_json_lines = is_json_lines or row is not None
            if row:
                yield row
            if row or (is_json_lines and "}" not in line):  # half written
                continue
        if "<" in line:
            line = _without_stale_bar(line)
        parts = NUMBER.split(line[:_LONGEST_LINE].rstrip())
        if len(parts) == 1:
            continue
        reading, ranked = studied(tuple(parts[::2]))
        if reading is None:
            continue
        for shape, positions, has_loss, has_counter in reading.templates:
            if (values := _numbers(parts, positions, decimal)) is None:
                continue
            if ranked and (has_loss or has_counter) and (rank := _RANK.search(line)):
                values.append(float(rank[1] or rank[2]))
                shape = Shape((*shape.names, "rank"), shape.form)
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
    yield from block.take()
