"""What the loss has been lately: the yardstick of reruns and trials, and the rules' windows on it."""

import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fp8guard.rules.engine import Engine
from fp8guard.training.progress import Progress
from fp8guard.training.rerun.runner import Outcome

# A loss is raised beyond both of these, and a gradient norm beyond this multiple of its median.
LOSS_SHARE, _LOSS_SIGMAS, _NORM_FACTOR = 0.1, 4.0, 10.0
_STEPS = 32
# Other data, or another objective, moves all of these.
_OF_THE_DATA = ("loss", "val_loss", "grad_norm")


class Baseline:
    """The same on every rank."""

    def __init__(self, engine: Engine, progress: Progress) -> None:
        self._engine, self._progress = engine, progress
        self._losses: deque[float] = deque(maxlen=_STEPS)  # of healthy steps
        self._norms: deque[float] = deque(maxlen=_STEPS)
        self._expected_until = -1
        self.changed_at = -1
        """The last step at which a new level was announced or accepted. Older states knew another."""

    def add(self, run: Mapping[str, float]) -> None:
        for name, values in (("loss", self._losses), ("grad_norm", self._norms)):
            if math.isfinite(value := run.get(name, math.nan)):
                values.append(value)

    def loss(self, steps: int = 8) -> float | None:
        return statistics.median(list(self._losses)[-steps:]) if self._losses else None

    def long_loss(self) -> float | None:
        """A level that the first steps of a rise have not moved."""
        return self.loss(_STEPS)

    def spread(self) -> float:
        """The batch-to-batch standard deviation. Unlike a MAD, it does not vanish under a heavy tail."""
        return float(np.std(np.diff(self._losses))) / math.sqrt(2) if len(self._losses) > 2 else 0.0

    def margin(self, usual: float) -> float:
        noise = float(np.median(np.abs(np.diff(self._losses)))) * 1.05 if len(self._losses) > 1 else 0.0
        return max(LOSS_SHARE * abs(usual), _LOSS_SIGMAS * noise)

    def accepts(self, outcome: Outcome) -> bool:
        if outcome.impossible:
            return False
        if self._norms and outcome.grad_norm > _NORM_FACTOR * np.median(self._norms):
            return False
        usual = self.loss()
        return usual is None or outcome.loss <= usual + self.margin(usual)

    def cures(self, before: Outcome, after: Outcome) -> bool:
        """Whether `after` is healthy and clearly better. Two outcomes may also just straddle the margin."""
        return self.accepts(after) and (
            before.impossible
            or before.loss - after.loss > self.margin(after.loss) / 2
            or before.grad_norm > 2 * after.grad_norm
        )

    def expect_change(self, steps: int) -> None:
        """Between steps, on any rank: the next exchange tells the others."""
        self._expected_until = max(self._expected_until, self._progress.position.step + steps)

    @property
    def change_expected(self) -> bool:
        return self._progress.step <= self._expected_until

    def restart(self) -> None:
        """Whatever loss comes next is the level."""
        self._engine.clear_windows(_OF_THE_DATA)
        self._losses.clear()
        self._norms.clear()
        self.changed_at = self._progress.step

    def accept(self, losses: Sequence[float]) -> None:
        """These latest losses are the new level. The run's noise and tail stay as they were measured."""
        self._engine.accept_level(("loss",), keep=len(losses))
        self._losses = deque(losses, _STEPS)
        self._norms.clear()
        self.changed_at = self._progress.step

    def restore(self, guard_state: Mapping[str, Any]) -> None:
        """Baselines belong to the weights, so a rollback brings back those that went with its state."""
        self._engine.restore_windows(guard_state["engine"])
        self._load_values(guard_state["baseline"])
        if guard_state["progress"]["step"] <= self.changed_at:  # but they were measured on other data
            self.restart()

    def _load_values(self, state: Mapping[str, Any]) -> None:
        self._losses, self._norms = deque(state["losses"], _STEPS), deque(state["norms"], _STEPS)

    def state_dict(self) -> dict[str, Any]:
        steps = {"changed_at": self.changed_at, "expected_until": self._expected_until}
        return {"losses": list(self._losses), "norms": list(self._norms), **steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._load_values(state)
        self.changed_at, self._expected_until = state.get("changed_at", -1), state.get("expected_until", -1)
