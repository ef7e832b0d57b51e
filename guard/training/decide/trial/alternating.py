"""Without `replay`: the snapshot gets a few batches with no update, and then the present weights get more."""

import statistics
from itertools import pairwise

from fp8guard.training.decide.trial.comparison import LATEST, MOST_BATCHES, Comparison, Result, typical

_FEWEST_ON_SNAPSHOT, _MOST_ON_SNAPSHOT = 2, 4
# If easy and hard data take turns, the snapshot may just have drawn the easy batches. So the present weights
# must stay bad for longer than the snapshot was good.
_MORE_ON_PRESENT = 4


class AlternatingTrial:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self._present: list[float] = []
        self._earlier: list[float] = []
        self._round = 1
        self.wants_snapshot = True
        """For the next step's passes."""

    @property
    def losses(self) -> tuple[float, float]:
        """That of the present weights, and that of the snapshot."""
        present = typical(self._present[-LATEST:]) if self._present else self._comparison.raised
        return present, statistics.fmean(self._earlier)

    def add_snapshot(self, loss: float) -> Result:
        comparison, earlier = self._comparison, self._earlier
        earlier.append(loss)
        if len(earlier) < _FEWEST_ON_SNAPSHOT:
            return Result.OPEN
        if comparison.is_hopeless(earlier):
            return Result.LOST
        enough = len(earlier) >= self._round * _MOST_ON_SNAPSHOT or comparison.is_decisive(
            comparison.raised, max(earlier)
        )
        self.wants_snapshot = not enough
        return Result.OPEN

    def add_present(self, loss: float) -> Result:
        comparison, present = self._comparison, self._present
        present.append(typical([loss]))
        latest = present[(self._round - 1) * MOST_BATCHES :]
        fewest = len(self._earlier) + _MORE_ON_PRESENT if self._round == 1 else MOST_BATCHES
        if len(latest) < fewest:
            return Result.OPEN
        batches = 1 / (1 / len(present) + 1 / len(self._earlier))
        # Two good batches, in a row or around the bad ones, are as much as the snapshot may have shown.
        least = min(map(max, pairwise([latest[-1], *latest[-fewest:]])))
        figures = typical(latest), self.losses[1]
        if comparison.lasts(least) and comparison.snapshot_wins(*figures, batches):
            return Result.WON
        if len(latest) < MOST_BATCHES:
            return Result.OPEN
        # A noisy run that is still diverging gives a gap that as many batches again would prove.
        close = comparison.lasts(min(latest[-LATEST:])) and comparison.snapshot_wins(*figures, 2 * batches)
        if close and self._round == 1:
            self._round, self.wants_snapshot = 2, True
            return Result.OPEN
        return Result.LOST
