"""Whether a snapshot's losses beat those of the present weights. Arithmetic only."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from fp8guard.training.decide.baseline import LOSS_SHARE, Baseline
from fp8guard.training.state.training_state import Snapshot

LEAST_GAP = 0.05  # a loss near zero moves by multiples of itself
# The share of the rise that may remain on the snapshot. Under harder data, older and less confident
# weights do better too, but they are raised as well.
_REMAINDER = 1 / 3
# One batch settles it only with a gap of this many spreads, and of more than both the level and 1.
_DECISIVE_SPREADS = 15.0


@dataclass(frozen=True)
class Yardstick:
    level: float  # the loss that sound weights are expected to have
    spread: float  # its standard deviation from batch to batch
    erratic: bool = False  # the spread rivals the usual loss, as with a batch size of 1

    @classmethod
    def of(cls, snapshot: Snapshot, baseline: Baseline) -> "Yardstick":
        """A snapshot is sound if it is as good as it was, or as good as the run has been since."""
        usual, spread = baseline.long_loss(), baseline.spread()
        levels = [level for level in (snapshot.position.loss, usual) if level is not None]
        return cls(max(levels, default=0.0), spread, erratic=spread > abs(usual or 0.0))

    def is_raised(self, loss: float) -> bool:
        return not loss - self.level <= max(LOSS_SHARE * abs(self.level), LEAST_GAP)

    def explains(self, present: float, snapshot: float, error: float = 0.0) -> bool:
        """Whether the loss is raised, and on the snapshot clearly lower and back near the level."""
        if not math.isfinite(snapshot) or not math.isfinite(present):
            return math.isfinite(snapshot)
        least = max(LOSS_SHARE * abs(snapshot), LEAST_GAP, error)
        near = snapshot - self.level <= max(_REMAINDER * (present - self.level), self.spread)
        return self.is_raised(present) and near and present - snapshot > least

    def wins_pair(self, present: float, snapshot: float) -> bool:
        """On the same batch."""
        return self.explains(present, snapshot, self.spread)

    def is_decisive(self, present: float, snapshot: float) -> bool:
        """Whether this one pair is proof. Two sound models can differ widely on a single hard batch."""
        least = max(abs(self.level), 1.0, _DECISIVE_SPREADS * self.spread)
        return self.wins_pair(present, snapshot) and not present - snapshot <= least

    def standard_error(self, present: Sequence[float], snapshot: Sequence[float]) -> float:
        """Of a gap between different batches. Ruined weights are erratic, so their own spread is left out."""
        spread = max(self.spread, statistics.stdev(snapshot))
        return spread * math.sqrt(1 / len(present) + 1 / len(snapshot))


def typical(losses: Sequence[float]) -> float:
    """The median, with NaN counted as the worst. Ruined weights can still be right about one batch."""
    return statistics.median([math.inf if math.isnan(loss) else loss for loss in losses])
