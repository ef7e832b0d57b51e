"""Which batches are to blame for a rollback."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from fp8guard.training.callbacks import Callback, Restore, Step
from fp8guard.training.flags import Flag

_NOT_THE_DATA = ("weights", "transient", "precision")
_REMEMBERED = 4096


class _Trouble(NamedTuple):
    batches: Sequence[int]
    dropped: bool
    excused: bool  # reruns found another cause


class BadBatches(Callback):
    def __init__(self) -> None:
        self._skipped: deque[int] = deque(maxlen=_REMEMBERED)  # in spells of trouble that have passed
        self._spell: deque[_Trouble] = deque(maxlen=_REMEMBERED)
        self._bad_weights = False  # in this spell
        self._before: Sequence[int] = ()  # the last healthy step's
        self._owed = False  # the next step carries out this one's rollback, whatever its own batch is like
        self._tried: set[int] = set()  # where spells began that were rolled back

    def post_decision(self, step: Step) -> None:
        batches, owed, self._owed = step.batches, self._owed, "rollback" in step.postponed
        if not step.healthy:
            cause = "weights" if step.votes.any(Flag.ON_SNAPSHOT) else step.cause  # the batch is not to blame
            self._spell.append(_Trouble(batches, step.dropped, owed or cause in _NOT_THE_DATA))
            self._bad_weights |= bool(step.run["corrupt_state"]) or cause == "weights"
            return
        if self._spell:
            self._skipped.extend(
                at for each in self._spell if each.dropped and not each.excused for at in each.batches
            )
            self._spell.clear()
        self._bad_weights, self._before = False, batches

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

    def on_rollback(self, restore: Restore | None) -> None:
        if (start := self._start()) is not None:
            self._tried.add(start)
        self._skipped.clear()
        self._spell.clear()
        self._bad_weights, self._before, self._owed = False, (), False
