"""Ranges of steps, each a start and a stop."""

from collections.abc import Iterable, Sequence


def merged(ranges: Iterable[Sequence[int]], gap: int = 0) -> list[list[int]]:
    """In order, with those joined that overlap or are at most `gap` apart."""
    found: list[list[int]] = []
    for start, stop in sorted(map(tuple, ranges)):
        if found and start <= found[-1][1] + gap:
            found[-1][1] = max(found[-1][1], stop)
        else:
            found.append([start, stop])
    return found
