"""On which steps the layers take their turns, so that sampling keeps to a share of the time."""

import collections
import math
import statistics
import time
from typing import Any

from fp8guard.hooks.stopwatch import SAMPLING

TIME_SHARE = 0.0025
_TURNS_KEPT = 5


def _longest_interval(age: int) -> int:
    """Most faults are there from the start, so a young run samples often whatever that costs.

    This allows 2 steps from step 32, 4 from 128, 8 from 512, and so on.
    """
    return 1 << (max(math.isqrt(age // 8), 1).bit_length() - 1)


class SamplingInterval:
    """The interval is a power of two, so that ranks whose clocks disagree still pay on the same steps."""

    def __init__(self, every: int | None) -> None:
        self._every = every
        self.turns = 0
        self._wanted = 1
        self._measured: collections.deque[float] = collections.deque(maxlen=_TURNS_KEPT)
        self._last: tuple[int, float, float] | None = None  # the last turn's step, clock and stopwatch

    def is_turn(self, step: int) -> bool:
        """Call once before each step."""
        if step % (self._every or min(self._wanted, _longest_interval(step))):
            return False
        self.turns += 1
        self._measure(step)
        return True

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
        return {"turns": self.turns, "wanted": self._wanted}

    def load_state_dict(self, state: Any) -> None:
        self._last = None
        if state is not None:
            self.turns, self._wanted = state["turns"], state["wanted"]
            self._measured = collections.deque([self._wanted] * _TURNS_KEPT, _TURNS_KEPT)
