"""How long the trainer's steps take and how long ago the last one ended, whatever the wall clock does."""

import time
from collections import deque
from itertools import pairwise

_DECAY = 0.999


class StepClock:
    def __init__(self) -> None:
        self._stepped = time.monotonic()
        self._slowest = 0.0
        self._times: deque[float] = deque(maxlen=4)
        self.usual_seconds = 0.0
        """The quickest of the last few steps. It is 0 until there have been three."""

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._stepped

    def step(self, wall_time: float) -> float:
        """Note the end of a step, and return the seconds that a slow step of this run takes."""
        if self._times:
            # A slow step among quick ones, such as one with an evaluation, sets the pace for a long while.
            self._slowest = max(self.idle_seconds, self._slowest * _DECAY)
        self._stepped = time.monotonic()
        self._times.append(wall_time)
        # A caller may date steps by a clock of its own. A jump lengthens one gap, and a slow pace them all.
        gaps = [later - earlier for earlier, later in pairwise(self._times)]
        self.usual_seconds = min(gaps) if len(gaps) > 1 else 0.0
        return max(self._slowest, self.usual_seconds)
