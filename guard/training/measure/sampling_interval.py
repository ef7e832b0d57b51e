"""On which steps the layers take their turns, so that sampling keeps to a share of the time."""

import collections
import math
import statistics
import time
from typing import Any

from fp8guard.hooks.stopwatch import SAMPLING
from fp8guard.training.flags import Flag, Flags, Votes
from fp8guard.training.recorded_pace import RecordedPace

TIME_SHARE = 0.0025
_TURNS_KEPT = 5


def _longest_interval(age: int) -> int:
    """Most faults are there from the start, so a young run samples often whatever that costs.

    This allows 2 steps from step 32, 4 from 128, 8 from 512, and so on.
    """
    return 1 << (max(math.isqrt(age // 8), 1).bit_length() - 1)


class SamplingInterval:
    """Each rank's clock asks for a power of two, and all take the longest, so they pay on the same steps."""

    def __init__(self, every: int | None, recorded: RecordedPace) -> None:
        self._every, self._recorded = every, recorded
        self.steps = every or 1
        self.turns = 0
        self._wanted, self._since = 1, 0
        self._agreed: int | None = None
        self._measured: collections.deque[float] = collections.deque(maxlen=_TURNS_KEPT)
        self._last: tuple[int, float, float] | None = None  # the last turn's step, clock and stopwatch

    def flags(self) -> Flags:
        return {Flag.SAMPLE_LESS: self._wanted > self.steps, Flag.SAMPLE_MORE: self._wanted < self.steps}

    def hear(self, step: int, votes: Votes) -> None:
        """A step that was judged late may have voted on an interval that has changed since."""
        if step >= self._since:
            less, more = votes.any(Flag.SAMPLE_LESS), votes.all(Flag.SAMPLE_MORE)
            self._agreed = self.steps * 2 if less else self.steps >> more

    def is_turn(self, step: int) -> bool:
        """Call once before each step."""
        agreed, self._agreed = min(self._agreed or self.steps, _longest_interval(step)), None
        if (steps := self._every or self._recorded.sample_interval(step) or agreed) != self.steps:
            self.steps, self._since = steps, step
        if step % self.steps:
            return False
        self.turns += 1
        self._measure(step)
        return True

    def at_most(self, step: int) -> int:
        """The longest interval that this step allows, whatever the clocks say."""
        return self._every or _longest_interval(step)

    def _measure(self, step: int) -> None:
        last, now = self._last, (step, time.perf_counter(), SAMPLING.seconds)
        self._last = now
        if last is None:
            return
        steps, seconds, sampling = (new - old for new, old in zip(now, last, strict=True))
        if steps > 0 and seconds > 0:
            self._measured.append(sampling / (TIME_SHARE * seconds / steps))
            # An evaluation or a sweep makes one turn look cheap or dear.
            self._wanted = 1 << math.ceil(math.log2(max(statistics.median_low(self._measured), 1)))

    def state_dict(self) -> dict[str, Any]:
        return {"turns": self.turns, "wanted": self.steps}

    def load_state_dict(self, state: Any) -> None:
        self._last, self._agreed, self._since = None, None, 0
        if state is not None:
            self.turns, self._wanted = state["turns"], state["wanted"]
            self.steps = self._every or self._wanted
            self._measured = collections.deque([self._wanted] * _TURNS_KEPT, _TURNS_KEPT)
