"""Remarks on how a log was read."""

from collections import Counter
from collections.abc import Callable, Iterator

Note = Callable[[str], None]


class FaultNotes:
    """Gives one note for each kind of fault, however often it occurs."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, what: str, where: str, count: int = 1) -> None:
        self._counts[what] += count
        self._first.setdefault(what, where)

    def notes(self) -> Iterator[str]:
        for what, count in self._counts.items():
            yield f"{what} ({f'{count:,} times, first ' * (count > 1)}{self._first[what]})."


def at_step(step: float | None) -> str:
    return "in a row with no step" if step is None else f"at step {step:.0f}"
