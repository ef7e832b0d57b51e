"""The compact notation for a test's input: `2.5x20 9 _ 3-0.1x5 (1 2)x4`."""

import re
from collections.abc import Callable

from fp8guard.rules.catalog import CAUSES
from fp8guard.rules.spelling import suggest

MAX_LENGTH = 100_000

Value = float | str | None  # None: missing

_NUMBER = r"(?:(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|inf|nan)"
_TERM = re.compile(rf"([+-]?{_NUMBER})([+-]{_NUMBER})?")
_TOKEN = re.compile(r"\(|\)?[^\s()]+|\)")


class SeriesError(ValueError):
    def __init__(self, message: str, offset: int) -> None:
        super().__init__(message)
        self.offset = offset


def expand(text: str, *, causes: bool = False) -> list[Value]:
    """One value a step. Raises SeriesError."""
    groups: list[list[Value]] = [[]]
    for token in _TOKEN.finditer(text.lower()):
        if token[0] == "(":
            groups.append([])
            continue
        term, repeated, times = token[0].partition("x")
        if repeated and not re.fullmatch(r"[0-9]{1,9}", times):
            raise SeriesError(f"`{token[0]}` needs a whole number after the `x`.", token.start())
        count = int(times) if repeated else 1
        group = groups.pop() if term == ")" and len(groups) > 1 else None
        if sum(map(len, groups)) + count * (1 if group is None else len(group)) > MAX_LENGTH:
            raise SeriesError(f"a series holds at most {MAX_LENGTH:,} values.", token.start())
        if group is None:
            groups[-1] += map(_term(term, causes, bool(repeated), token.start()), range(count))
        else:
            groups[-1] += group * count
    if len(groups) > 1:
        raise SeriesError("a `(` is never closed.", text.rindex("("))
    return groups[0]


def _term(term: str, causes: bool, repeated: bool, offset: int) -> Callable[[int], Value]:
    if term == "_":
        return lambda _: None
    if causes:
        if term not in CAUSES:
            raise SeriesError(f"unknown cause `{term}`.{suggest(term, CAUSES)}", offset)
        return lambda _: term
    found = _TERM.fullmatch(term)
    if not found or (found[2] and not repeated):
        raise SeriesError(
            f"cannot read `{term}`. Write values with spaces between: `2.5 2.5x20 2+0.1x5 _`.", offset
        )
    start, stride = float(found[1]), float(found[2] or 0)
    return lambda index: start + stride * index if index else start
