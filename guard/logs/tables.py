"""Rows from CSV and other tables."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from fp8guard.logs.names import VALIDATION, Vocabulary
from fp8guard.logs.numbers import decimal_mark, is_blank, parse_number
from fp8guard.logs.rows import METRIC_KEYS, Row, Shape

_DELIMITERS = (",", ";", "\t", "|", "  ", " ")
_SINGLE = "\x1f"  # a delimiter that no file has, for a table of one column
_LOOKAHEAD = 200
_SHARE = re.compile(r"\s*(\d+) ?/ ?\d+\s*")
_LABELLED_NUMBER = re.compile(r"[{}]|[:=]\s*[-+]?\d|^\S+\s+[-+]?\d[\d.,/]*$")


def _split(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter.startswith(" "):
        gap = re.compile(r"\s{2,}|\t" if delimiter == "  " else r"\s+")
        yield from (gap.split(line.strip()) for line in lines)
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    while True:
        try:
            yield from reader
            return
        except csv.Error:  # an enormous cell; the reader goes on with the next line
            yield ["", ""]


@dataclass
class Table:
    header: list[str]
    delimiter: str
    header_line: int  # counted from 1
    body: Iterator[str]
    decimal: str


def _header(line: str, delimiter: str) -> list[str]:
    return [
        " ".join(cell.strip("#'\" \t\n").split()) for cell in next(_split([line.lstrip("#")], delimiter), [])
    ]


def _losses(header: list[str], rows: list[list[str]], vocabulary: Vocabulary) -> list[str]:
    """The loss cells below a header, if it is one."""
    if any(parse_number(cell) is not None or _LABELLED_NUMBER.search(cell) for cell in header):
        return []
    columns = [column for column, name in enumerate(header) if vocabulary.is_loss(name)]
    filled = [row for row in rows if any(cell.strip() for cell in row)]
    if not any(
        len(row) >= len(header) - 1 and parse_number(cell) is not None for row in filled[:4] for cell in row
    ):
        return []
    fitting = [row for row in filled if len(header) > 1 or len(row) == 1]
    cells = [row[column] for row in fitting for column in columns if column < len(row)]
    numbers = [cell for cell in cells if parse_number(cell) is not None]
    unfit = len(cells) - len(numbers) - sum(map(is_blank, cells))
    return numbers or ["0"] if cells and unfit <= len(numbers) else []


def find_table(lines: Iterator[str], vocabulary: Vocabulary, within: int | None) -> Table | None:
    """The first header that names a loss and has numbers below it, in the first `within` lines."""
    for number in itertools.count(1) if within is None else range(1, within + 1):
        if (line := next(lines, None)) is None:
            break
        headers = {delimiter: _header(line, delimiter) for delimiter in _DELIMITERS if delimiter in line}
        if not (headers.keys() - {" "}):
            headers[_SINGLE] = _header(line, _SINGLE)
        headers = {mark: cells for mark, cells in headers.items() if any(map(vocabulary.is_loss, cells))}
        if not headers:
            continue
        ahead = list(itertools.islice(lines, _LOOKAHEAD))
        lines = _rewound(ahead, lines)
        for delimiter in sorted(
            headers, key=lambda mark: 0 if mark.isspace() and mark != "\t" else -len(headers[mark])
        ):
            if losses := _losses(headers[delimiter], list(_split(ahead, delimiter)), vocabulary):
                return Table(headers[delimiter], delimiter, number, lines, decimal_mark(losses))
    return None


class _Rewound(Iterator[str]):
    def __init__(self, rest: Iterator[str]) -> None:
        self.waiting: list[str] = []
        self._rest = rest

    def __next__(self) -> str:
        return self.waiting.pop() if self.waiting else next(self._rest)


def _rewound(ahead: list[str], lines: Iterator[str]) -> Iterator[str]:
    rewound = lines if isinstance(lines, _Rewound) else _Rewound(lines)
    rewound.waiting += reversed(ahead)
    return rewound


class _Columns:
    def __init__(self, header: list[str], vocabulary: Vocabulary) -> None:
        self.header, self._vocabulary = header, vocabulary
        # Two columns of one name stay apart, so that the user is asked.
        names = [
            f"column {column + 1} - {name}" if header.count(name) > 1 and vocabulary.is_loss(name) else name
            for column, name in enumerate(header)
        ]
        self._numeric = [(column, name) for column, name in enumerate(names) if vocabulary.role(name)]
        self._others = [column for column, name in enumerate(names) if not vocabulary.role(name)]
        lowered = [name.lower() for name in header]
        keys = [column for column, name in enumerate(lowered) if name in METRIC_KEYS]
        self._key = keys[0] if keys and "value" in lowered else None

    def row(self, cells: list[str], decimal: str) -> Row | None:
        """Raises ValueError with the cell that makes the row unfit."""
        vocabulary, fields = self._vocabulary, {}
        if len(cells) != len(self.header):
            if "".join(cells[len(self.header) :]).strip():
                raise ValueError(f"{len(cells)} cells under {len(self.header)} headings")
            cells += [""] * (len(self.header) - len(cells))
        for column, name in self._numeric:
            if not (cell := cells[column]):
                continue
            if self._key is not None and name.lower() == "value":
                name = cells[self._key].strip()
                if not vocabulary.role(name):
                    continue
            if (value := parse_number(cell, decimal)) is not None:
                fields[name] = value
            elif vocabulary.signal(name) == "counter" and (share := _SHARE.fullmatch(cell)):
                fields[name] = float(share[1])
            elif not is_blank(cell) and vocabulary.signal(name) in ("loss", "counter"):
                raise ValueError(f"{cell[:40]!r} under {name!r}")
        if not fields:
            return None
        held_out = any(cells[column].strip().lower() in VALIDATION for column in self._others)
        return Shape(tuple(map(vocabulary.held_out, fields) if held_out else fields)), list(fields.values())


def read_table(table: Table, vocabulary: Vocabulary, note: Callable[[str], None]) -> Iterator[Row]:
    columns, unfit, first = _Columns(table.header, vocabulary), 0, ""
    for number, cells in enumerate(_split(table.body, table.delimiter), table.header_line + 1):
        try:
            if row := columns.row(cells, table.decimal):
                yield row
        except ValueError as error:
            names = [cell.strip() for cell in cells]
            if len(set(filter(None, names)) & set(table.header)) >= min(2, len(table.header)):
                columns = _Columns(names, vocabulary)  # a second file was appended
            elif re.search(r"\w", "".join(cells)):  # not a ruled line
                unfit, first = unfit + 1, first or f"row {number} has {error}"
    if unfit:
        note(f"{unfit} rows do not fit the table and were left out: {first}.")
