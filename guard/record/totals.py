"""Counts over a whole run, restarts included. They stay exact after the steps themselves are merged."""

import math
import statistics
from collections import deque
from collections.abc import Mapping

from fp8guard.record.jsonfiles import number

_SUMS = {
    "overflow_steps": "overflow",
    "nonfinite_steps": "nonfinite",
    "tokens": "tokens",
    "step_seconds": "step_seconds",
    "guard_seconds": "guard_seconds",
}
NAMES = ("steps", "loss_spikes", *_SUMS)

LEVEL_STEPS = 16
_SPIKE_SIGMAS = 6.0
_WARM_UP = 32
_MEMORY = 64


class Totals:
    def __init__(self, earlier: object) -> None:
        known = earlier if isinstance(earlier, dict) else {}
        self.values = {name: max(0.0, number(known.get(name), 0.0)) for name in NAMES}
        self._seen, self._mean, self._variance, self._spiking = 0, 0.0, 0.0, False
        self._losses: deque[float] = deque(maxlen=LEVEL_STEPS)

    @property
    def loss_level(self) -> float | None:
        """The median of this process's latest finite losses."""
        return statistics.median(losses) if (losses := list(self._losses)) else None

    def add(self, run: Mapping[str, float]) -> None:
        self.values["steps"] += 1
        for total, signal in _SUMS.items():
            if 0 < (value := run.get(signal, 0.0)) < math.inf:
                self.values[total] += value
        if abs(loss := run.get("loss", math.nan)) < 1e100:
            self._losses.append(loss)
            self._watch(loss)

    def _watch(self, loss: float) -> None:
        """Count a spike when the loss first goes six sigmas above its moving mean, whatever the rules say."""
        excess = loss - self._mean
        limit = max(_SPIKE_SIGMAS * math.sqrt(self._variance), 0.01 * abs(self._mean), 1e-12)
        spiking = self._seen >= _WARM_UP and excess > limit
        if spiking:
            self.values["loss_spikes"] += not self._spiking
            excess = limit  # a spike must not hide the next one
        self._seen, self._spiking = self._seen + 1, spiking
        weight = 1 / min(self._seen, _MEMORY)
        self._mean += weight * excess
        self._variance = (1 - weight) * (self._variance + weight * excess * excess)
