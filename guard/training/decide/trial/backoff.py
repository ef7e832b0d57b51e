"""Data that keeps changing must not keep costing updates and alerts."""

import math

_MEMORY = 1000  # steps
WAIT = 32  # steps that a known rise must last before it is tried again


class KnownRises:
    """The highest recent loss that a trial has shown not to be the fault of the weights."""

    def __init__(self) -> None:
        self._step, self._loss = 0, -math.inf

    def covers(self, step: int, loss: float) -> bool:
        return 0 <= step - self._step <= _MEMORY and loss <= self._loss + abs(self._loss) / 2

    def add(self, step: int, loss: float) -> None:
        if math.isfinite(loss):
            self._step, self._loss = step, max(loss, self._loss) if self.covers(step, loss) else loss
