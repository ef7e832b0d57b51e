"""What lost trials have shown about the data. Data that keeps changing must not keep costing anything."""

import math

_MEMORY = 1000  # steps
_FIRST_WAIT, _LONGEST_WAIT = 16, 64


class LostTrials:
    def __init__(self) -> None:
        self._step = self._wait = 0
        self._loss, self._rise = -math.inf, 0.0  # the greatest that were not the weights' fault

    def expire(self, step: int) -> None:
        if not 0 <= step - self._step <= _MEMORY:
            self._wait, self._loss, self._rise = 0, -math.inf, 0.0

    def wait(self, loss: float) -> int:
        """How many steps more such a loss must last before it is tried."""
        return self._wait if self._wait and loss <= self._loss + abs(self._loss) / 2 else 0

    def is_news(self, rise: float) -> bool:
        return not rise <= 2 * self._rise

    def confirm(self, step: int) -> None:
        """A rise like those has passed by itself, so the data still behaves that way."""
        self._step = step

    def add(self, step: int, loss: float, rise: float, *, cost_updates: bool) -> None:
        if math.isfinite(loss):
            self._step, self._loss, self._rise = step, max(self._loss, loss), max(self._rise, rise)
            self._wait = min(max(self._wait * (2 if cost_updates else 1), _FIRST_WAIT), _LONGEST_WAIT)
