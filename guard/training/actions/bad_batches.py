"""Which batches are to blame for a rollback."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

_NOT_THE_DATA = ("weights", "transient", "precision")
_REMEMBERED = 4096


class _Trouble(NamedTuple):
    batches: Sequence[int]
    dropped: bool
    excused: bool  # reruns found another cause


class BadBatches:
    def __init__(self) -> None:
        self._skipped: deque[int] = deque(maxlen=_REMEMBERED)  # in spells of trouble that have passed
        self._spell: deque[_Trouble] = deque(maxlen=_REMEMBERED)
        self._bad_weights = False  # in this spell
        self._before: Sequence[int] = ()  # the last healthy step's
        self._tried: set[int] = set()  # where spells began that were rolled back

    def note(
        self, batches: Sequence[int], *, troubled: bool, dropped: bool, corrupt: bool, cause: str | None
    ) -> None:
        """Count one step, before its remedies."""
        if troubled:
            self._spell.append(_Trouble(tuple(batches), dropped, cause in _NOT_THE_DATA))
            self._bad_weights |= corrupt or cause == "weights"
            return
        if self._spell:
            self._skipped.extend(
                at for step in self._spell if step.dropped and not step.excused for at in step.batches
            )
            self._spell.clear()
        self._bad_weights, self._before = False, tuple(batches)

    def _start(self) -> int | None:
        return next((at for step in self._spell for at in step.batches), None)

    def offending(self, since: int) -> list[int]:
        """Damaged weights make any batch look bad, so then only those that were learnt from are blamed.

        If the trouble returns at the same batch, the data was at fault after all: that batch, or the
        update just before it.
        """
        again = self._start() in self._tried
        blamed = [*self._skipped, *(self._before if again else ())]
        for step in self._spell:
            if again or not (step.excused or (self._bad_weights and step.dropped)):
                blamed += step.batches
        return [at for at in blamed if at >= since]

    def rolled_back(self) -> None:
        if (start := self._start()) is not None:
            self._tried.add(start)
        self._skipped.clear()
        self._spell.clear()
        self._bad_weights, self._before = False, ()
