"""Rows from CSV and other tables."""

import contextlib
import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from fp8guard.logs.names import VALIDATION, VALUE_KEYS, Vocabulary
from fp8guard.logs.notes import FaultNotes, Note
from fp8guard.logs.numbers import decimal_mark, is_blank, parse_count, parse_number
from fp8guard.logs.rows import Row, Shape

_DELIMITERS = (",", ";", "\t", "|", "  ", " ")
_SINGLE = "\x1f"  # a delimiter that no file has, for a table of one column
_LOOKAHEAD = 200
_LABELLED_NUMBER = re.compile(r"[{}]|[:=]\s*[-+]?\d|^\S+\s+[-+]?\d[\d.,/]*$")


def _cells(line: str, delimiter: str) -> list[str]:
    """Of one line. If it leaves a quote open, the last cell ends in the line break."""
    if delimiter.startswith(" "):
        return re.split(r"\s{2,}|\t" if delimiter == "  " else r"\s+", line.strip())
    if '"' in line:
        with contextlib.suppress(csv.Error):  # an enormous cell
            return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return line.rstrip("\n").split(delimiter)


def _spanning(lines: Sequence[str], delimiter: str, width: int) -> tuple[list[str], int]:
    """The row whose first line leaves a quote open, and how many lines it takes.

    A quote that is never closed, or only by another stray one, must not swallow the rows below it. Two
    quotes are stray if each is on a line that is a whole row without it.
    """
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    with contextlib.suppress(csv.Error):
        cells = next(reader)
        ends = (_cells(lines[at].replace('"', ""), delimiter) for at in (0, reader.line_num - 1))
        stray = all(len(row) == width and any(parse_number(c) is not None for c in row) for row in ends)
        if len(cells) == width and not stray:
            return cells, reader.line_num
    cells = _cells(lines[0], delimiter)
    return cells if len(cells) >= width else cells[:-1] + _cells(cells[-1].replace('"', ""), delimiter), 1


def _split(lines: Iterable[str], delimiter: str, width: int) -> Iterator[list[str]]:
    lines, ahead = iter(lines), deque[str]()
    while (line := ahead.popleft() if ahead else next(lines, None)) is not None:
        cells = _cells(line, delimiter)
        if cells[-1].endswith("\n"):
            ahead.extend(itertools.islice(lines, _LOOKAHEAD - len(ahead)))
            cells, taken = _spanning([line, *ahead], delimiter, width)
            for _ in range(taken - 1):
                ahead.popleft()
        yield cells


@dataclass
class TextTable:
    header: list[str]
    delimiter: str
    header_line: int  # counted from 1
    body: Iterator[str]
    decimal: str


def _header(line: str, delimiter: str) -> list[str]:
    return [" ".join(cell.strip("#'\" \t\n").split()) for cell in _cells(line.lstrip("#"), delimiter)]


def _losses(header: list[str], rows: Iterator[list[str]], vocabulary: Vocabulary) -> list[str]:
    """The loss cells below a header, if it is one."""
    if any(parse_number(cell) is not None or _LABELLED_NUMBER.search(cell) for cell in header):
        return []
    columns = [column for column, name in enumerate(header) if vocabulary.is_loss(name)]
    filled = (row for row in rows if any(cell.strip() for cell in row))
    first = list(itertools.islice(filled, 4))
    if not any(
        len(row) >= len(header) - 1 and parse_number(cell) is not None for row in first for cell in row
    ):
        return []
    fitting = [row for row in (*first, *filled) if len(header) > 1 or len(row) == 1]
    cells = [row[column] for row in fitting for column in columns if column < len(row)]
    numbers = [cell for cell in cells if parse_number(cell) is not None]
    unfit = len(cells) - len(numbers) - sum(map(is_blank, cells))
    begins_well = len(numbers) >= 3 and numbers[:3] == cells[:3]  # it may diverge into error cells
    return numbers or ["0"] if cells and (begins_well or unfit <= len(numbers)) else []


def find_table(lines: Iterator[str], vocabulary: Vocabulary, within: int | None) -> TextTable | None:
    """The first header that names a loss and has numbers below it, in the first `within` lines."""
    ahead = deque(itertools.islice(lines, _LOOKAHEAD))
    for number in itertools.count(1) if within is None else range(1, within + 1):
        if not ahead:
            break
        line = ahead.popleft()
        ahead.extend(itertools.islice(lines, 1))
        headers = {delimiter: _header(line, delimiter) for delimiter in _DELIMITERS if delimiter in line}
        if not (headers.keys() - {" "}):
            headers[_SINGLE] = _header(line, _SINGLE)
        headers = {mark: cells for mark, cells in headers.items() if any(map(vocabulary.is_loss, cells))}
        for delimiter in sorted(
            headers, key=lambda mark: 0 if mark.isspace() and mark != "\t" else -len(headers[mark])
        ):
            rows = _split(ahead, delimiter, len(headers[delimiter]))
            if losses := _losses(headers[delimiter], rows, vocabulary):
                body = itertools.chain(ahead, lines)
                return TextTable(headers[delimiter], delimiter, number, body, decimal_mark(losses))
    return None


class _Columns:
    def __init__(self, header: list[str], vocabulary: Vocabulary) -> None:
        self.header, self._vocabulary = header, vocabulary
        # Two columns of one name stay apart, so that the user is asked.
        uses = Counter(header)
        names = [
            f"column {column + 1} - {name}" if uses[name] > 1 and vocabulary.is_loss(name) else name
            for column, name in enumerate(header)
        ]
        self._numeric = [
            (column, name, parse_count if vocabulary.counts(name) else parse_number)
            for column, name in enumerate(names)
            if vocabulary.role(name)
        ]
        self._others = [column for column, name in enumerate(names) if not vocabulary.role(name)]
        self._headed = len(header) - (header[-1] == "")  # a Markdown row ends in its delimiter
        self._values = {name for name in header if name.lower() in VALUE_KEYS}

    def row(self, cells: list[str], decimal: str) -> Row | None:
        """Raises ValueError with the cell that makes the row unfit."""
        vocabulary, fields = self._vocabulary, {}
        if len(cells) != len(self.header):
            if len(cells) > len(self.header) and "".join(cells[self._headed :]).strip():
                raise ValueError(f"{len(cells)} cells under {len(self.header)} headings")
            cells += [""] * (len(self.header) - len(cells))
        for column, name, parse in self._numeric:
            if not (cell := cells[column]):
                continue
            if name in self._values:
                texts = ((self.header[other], cells[other].strip()) for other in self._others)
                name = name if (named := vocabulary.named_metric(texts)) is None else named
                if not vocabulary.role(name):
                    continue
            if (value := parse(cell, decimal)) is not None:
                fields[name] = value
            elif not is_blank(cell) and vocabulary.signal(name) in ("loss", "counter"):
                raise ValueError(f"{cell[:40]!r} under {name!r}")
        if not fields:
            return None
        held_out = any(cells[column].strip().lower() in VALIDATION for column in self._others)
        return Shape(tuple(map(vocabulary.held_out, fields) if held_out else fields)), list(fields.values())


def read_table(table: TextTable, vocabulary: Vocabulary, note: Note) -> Iterator[Row]:
    columns, tally, width = _Columns(table.header, vocabulary), FaultNotes(), 0
    rows = _split(table.body, table.delimiter, len(table.header))
    for number, cells in enumerate(rows, table.header_line + 1):
        short = 0 < len(cells) < min(width, len(columns.header)) and not table.delimiter.startswith(" ")
        if (
            short
            and any(map(str.isdigit, cells[-1]))
            and (vocabulary.is_loss(name := columns.header[len(cells) - 1]) or vocabulary.counts(name))
        ):
            tally.add("A row stops short, so its last number may be cut off", f"in row {number}")
        width = len(cells)
        try:
            if row := columns.row(cells, table.decimal):
                yield row
        except ValueError as error:
            names = [cell.strip() for cell in cells]
            if len(set(filter(None, names)) & set(table.header)) >= min(2, len(table.header)):
                columns = _Columns(names, vocabulary)  # a second file was appended
            elif re.search(r"\w", "".join(cells)):  # not a ruled line
                tally.add("A row does not fit the table and was left out", f"in row {number}, with {error}")
    for text in tally.notes():
        note(text)
