"""The one test of every trial: is the snapshot clearly better, and near the level? Arithmetic only."""

import enum
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from fp8guard.rules.loss_threshold import LossThreshold
from fp8guard.training.decide.loss_level import LossLevel

LATEST = 3  # losses, whose median stands for the present one
MOST_BATCHES = 8  # on the present weights
_ERRORS = 3.0  # standard errors in a gap that is proof
_ONE_BATCH = (
    15.0  # as many spreads or margins on one batch. Two sound models can differ widely on a hard one.
)
_SHARE = 1 / 3  # of the rise: the most that the snapshot may have, and the least that must still stand
_NEAR = 5  # margins: the most that the snapshot may be above the level
_FAR_OFF = 20  # margins. Such a loss counts as lasting, however far it has come down.


class Result(enum.Enum):
    OPEN = enum.auto()
    WON = enum.auto()  # by the snapshot
    LOST = enum.auto()


def typical(losses: Sequence[float]) -> float:
    """The median, with NaN counted as the worst. Ruined weights can still be right about one batch."""
    return statistics.median([math.inf if math.isnan(loss) else loss for loss in losses])


@dataclass(frozen=True)
class Comparison:
    threshold: LossThreshold
    level: float  # of the loss before it rose
    spread: float  # its standard deviation from batch to batch
    raised: float  # the loss that led to the trial

    @classmethod
    def of(cls, loss_level: LossLevel, raised: float, level_without_history: float | None) -> "Comparison":
        level = loss_level.long_loss()
        level = (level_without_history or 0.0) if level is None else level
        return cls(loss_level.threshold, level, loss_level.spread(), raised)

    @property
    def rise(self) -> float:
        return self.raised - self.level

    def lasts(self, loss: float) -> bool:
        """After a burst of hard data the weights are a little worse for a while, and mend by themselves."""
        least = min(_SHARE * self.rise, _FAR_OFF * self.threshold.margin(self.level))
        return self.threshold.is_raised(loss, self.level) and not loss - self.level < least

    def is_near_level(self, earlier: float, present: float) -> bool:
        """Under other data, older weights can do better too. But not as well as the run has just done."""
        most = _SHARE * (present - self.level)
        if math.isfinite(present):
            # After a turn on narrow data, sound weights can be far worse on the rest.
            most = min(most, _NEAR * self.threshold.margin(self.level))
        return math.isfinite(earlier) and not earlier - self.level > max(most, self.spread)

    def snapshot_wins(self, present: float, earlier: float, batches: float) -> bool:
        """`batches` is how many the gap is worth, which sets its standard error."""
        least = max(self.threshold.margin(earlier), _ERRORS * self.spread / math.sqrt(batches))
        return self.lasts(present) and self.is_near_level(earlier, present) and not present - earlier <= least

    def is_decisive(self, present: float, earlier: float) -> bool:
        """Whether one batch is proof. Not where the spread rivals the loss, as with a batch size of 1."""
        erratic = self.spread > abs(self.level)
        least = math.inf if erratic else _ONE_BATCH * max(self.spread, self.threshold.margin(self.level))
        return self.snapshot_wins(present, earlier, 1) and not present - earlier < least

    def is_hopeless(self, earlier: Sequence[float]) -> bool:
        """Whether the snapshot is so far from the level that more batches would not bring it near."""
        return not self.is_near_level(statistics.fmean(earlier) - self.spread, self.raised)
