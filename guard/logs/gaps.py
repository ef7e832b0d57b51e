"""Steps that a log mentions without a loss. That is how many writers record a NaN."""

import math
from array import array
from collections import Counter

from fp8guard.logs.layouts import Missing, RowLayout
from fp8guard.logs.notes import FaultNotes, at_step


class Gaps:
    """A log that gives its loss on every tenth step has gaps of nine. Only longer ones are remarked on."""

    def __init__(self, tally: FaultNotes) -> None:
        self._tally = tally
        self._lengths: Counter[int] = Counter()
        self._firsts: dict[int, float | None] = {}  # where each length was first seen
        self._open = array("d")  # the steps since the last loss, NaN for a row that has none
        self._least = Missing.NULL  # of the open steps
        self._step: float | None = None

    def _open_steps(self) -> list[float | None]:
        if len(self._open) == 1 and self._least == Missing.PERHAPS:  # such as a last evaluation
            return []
        return [None if math.isnan(step) else step for step in self._open]

    def no_loss(self, layout: RowLayout, step: float | None) -> None:
        missing = layout.missing
        if step is None or self._step is None:
            setting = not self._lengths and (layout.form != "record" or step is None)  # before the first loss
            new = missing == Missing.NULL or not setting
        else:
            new = step > self._step or (missing == Missing.NULL and step < self._step)
        if new:
            self._open.append(math.nan if step is None else step)
            self._least = min(self._least, missing)
            self._step = step

    def loss(self, step: float | None) -> None:
        if self._open and self._open[-1] == step:  # the other signals of this step came first
            self._open.pop()
        steps = self._open_steps() if self._open else ()
        self._lengths[len(steps)] += 1
        if steps:
            self._firsts.setdefault(len(steps), steps[0])
        del self._open[:]
        self._step, self._least = step, Missing.NULL

    def end(self) -> list[float | None]:
        """The steps at the end of the log whose loss is to be read as NaN."""
        usual = max(self._lengths, key=self._lengths.__getitem__, default=0)
        for length, first in self._firsts.items():
            if length > usual:
                what = "A step has no loss and was left out. Its loss may have been NaN"
                self._tally.add(what, at_step(first), (length - usual) * self._lengths[length])
        tail = self._open_steps()
        if self._least == Missing.NULL and len(tail) > max([1, *self._lengths]):
            what = "The log ends in steps whose loss is null, which was read as NaN"
            self._tally.add(what, at_step(tail[0]), len(tail))
            return tail
        if len(tail) > usual:
            what = "The log ends in steps with no loss, which were left out. The run may have diverged"
            self._tally.add(what, at_step(tail[0]), len(tail))
        return []
