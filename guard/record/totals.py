"""Counts over a whole run, restarts included. They stay exact after the steps themselves are merged."""

import math
import statistics
from collections import deque
from collections.abc import Mapping

from fp8guard.record.jsonfiles import number
from fp8guard.rules.loss_threshold import LEVEL_STEPS, LossThreshold, noise_of

_SUMS = {
    "overflow_steps": "overflow",
    "large_overflow_steps": "large_overflow",
    "nonfinite_steps": "nonfinite",
    "tokens": "tokens",
    "step_seconds": "step_seconds",
    "guard_seconds": "guard_seconds",
}
NAMES = ("steps", "loss_spikes", *_SUMS)

_SPIKE_SIGMAS = 6.0
_WARM_UP = 32


class Totals:
    def __init__(self, earlier: object) -> None:
        known = earlier if isinstance(earlier, dict) else {}
        self.values = {name: max(0.0, number(known.get(name), 0.0)) for name in NAMES}
        self._losses: deque[float] = deque(maxlen=_WARM_UP)
        self._spiking = False

    @property
    def loss_level(self) -> float | None:
        """The median of this process's latest finite losses."""
        return statistics.median(losses[-LEVEL_STEPS:]) if (losses := list(self._losses)) else None

    def add(self, run: Mapping[str, float], threshold: LossThreshold) -> None:
        self.values["steps"] += 1
        for total, signal in _SUMS.items():
            if 0 < (value := run.get(signal, 0.0)) < math.inf:
                self.values[total] += value
        if abs(loss := run.get("loss", math.nan)) < 1e100:
            spiking = self._is_spike(loss, threshold)
            self.values["loss_spikes"] += spiking and not self._spiking
            self._spiking = spiking
            self._losses.append(loss)

    def _is_spike(self, loss: float, threshold: LossThreshold) -> bool:
        """A raised loss that is also far beyond the noise, whether or not a rule acts on it."""
        level = self.loss_level
        if level is None or len(self._losses) < _WARM_UP or not threshold.is_raised(loss, level):
            return False
        return loss - level > _SPIKE_SIGMAS * noise_of(self._losses)
