"""The one definition of a raised loss, with the numbers of the rule pack in force."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from fp8guard.rules.ruleset import RuleSet

LEVEL_STEPS = 16
_SIGMAS_PER_DIFFERENCE = 1.05  # for normal noise, from the median distance between neighbours


@dataclass(frozen=True)
class LossThreshold:
    """The defaults are those of the default pack, and serve a pack that has no such lets."""

    rise_share: float = 0.1
    least_rise: float = 0.05
    rise_sigmas: float = 2.5

    @classmethod
    def of(cls, rules: RuleSet) -> "LossThreshold":
        return cls(
            **{name: rules.numbers[name] for name in cls.__dataclass_fields__ if name in rules.numbers}
        )

    def margin(self, level: float, noise: float = 0.0) -> float:
        """How far a loss may be above `level` and not count as raised."""
        return max(self.rise_share * abs(level), self.least_rise, self.rise_sigmas * noise)

    def is_raised(self, loss: float, level: float, noise: float = 0.0) -> bool:
        """A NaN is. Leave `noise` out for a median of several batches."""
        return not loss - level <= self.margin(level, noise)


def noise_of(losses: Iterable[float]) -> float:
    """The batch-to-batch standard deviation, such that trends and single spikes hardly move it."""
    steps = [abs(after - before) for before, after in pairwise(losses)]
    return _SIGMAS_PER_DIFFERENCE * statistics.median(steps) if steps else 0.0
