"""What the loss has been lately, and so whether a loss is raised. The same on every rank."""

import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from fp8guard.rules.engine import Engine
from fp8guard.rules.loss_threshold import LossThreshold, noise_of
from fp8guard.training.callbacks import Callback, Restore, Step
from fp8guard.training.flags import Flag, Flags
from fp8guard.training.progress import Progress
from fp8guard.training.rerun.step_reruns import Outcome

_STEPS = 32
_NORM_FACTOR = 10.0  # a gradient norm is raised beyond this multiple of its median
# Other data, or another objective, moves all of these.
OF_THE_DATA = ("loss", "val_loss", "grad_norm")


class LossLevel(Callback):
    def __init__(self, engine: Engine, progress: Progress) -> None:
        self._engine, self._progress = engine, progress
        self._losses: deque[float] = deque(maxlen=_STEPS)  # of healthy steps
        self._norms: deque[float] = deque(maxlen=_STEPS)
        self._expected_until = -1
        self.changed_at = -1
        """The last step at which a new level was announced or accepted."""

    @property
    def threshold(self) -> LossThreshold:
        return LossThreshold.of(self._engine.rules)

    def loss(self, steps: int = 8) -> float | None:
        """The median of the latest healthy steps."""
        return statistics.median(list(self._losses)[-steps:]) if self._losses else None

    def long_loss(self) -> float | None:
        """A level that the first steps of a rise have not moved."""
        return self.loss(_STEPS)

    def spread(self) -> float:
        """The batch-to-batch standard deviation. Unlike the noise, it counts a heavy tail in full."""
        steps = [after - before for before, after in pairwise(self._losses)]
        return statistics.pstdev(steps) / math.sqrt(2) if len(steps) > 1 else 0.0

    def is_raised(self, loss: float, level: float | None = None) -> bool:
        """Whether one batch's loss is raised above `level`, or above the present level."""
        level = self.loss() if level is None else level
        return level is not None and self.threshold.is_raised(loss, level, noise_of(self._losses))

    def is_healthy(self, outcome: Outcome) -> bool:
        if self._norms and outcome.grad_norm > _NORM_FACTOR * statistics.median(self._norms):
            return False
        return not (outcome.impossible or self.is_raised(outcome.loss))

    def cures(self, before: Outcome, after: Outcome) -> bool:
        """Whether `after` is healthy and clearly better. Two outcomes may just straddle the threshold."""
        margin = self.threshold.margin(after.loss, noise_of(self._losses))
        better = before.loss - after.loss > margin / 2 or before.grad_norm > 2 * after.grad_norm
        return self.is_healthy(after) and (before.impossible or better)

    def expect_change(self, steps: int) -> None:
        """Between steps, on any rank: the next exchange tells the others."""
        coming = self._progress.position.step + self._progress.unjudged
        self._expected_until = max(self._expected_until, coming + steps)

    def restart(self) -> None:
        """Whatever loss comes next is the level."""
        self._engine.clear_windows(OF_THE_DATA)
        self._losses.clear()
        self._norms.clear()
        self.changed_at = self._progress.step

    def accept(self, losses: Sequence[float]) -> None:
        """These latest losses are the new level. The rules' measures of noise stay as they are."""
        self._engine.accept_level(("loss",), keep=len(losses))
        self._losses = deque(losses, _STEPS)
        self._norms.clear()
        self.changed_at = self._progress.step

    def flags(self) -> Flags:
        return {Flag.CHANGE_EXPECTED: self._progress.step <= self._expected_until}

    def post_update(self, step: Step) -> None:
        if step.healthy:
            for name, values in (("loss", self._losses), ("grad_norm", self._norms)):
                if math.isfinite(value := step.run.get(name, math.nan)):
                    values.append(value)

    def on_rollback(self, restore: Restore | None) -> None:
        """The level belongs to the weights, so it goes back with them, unless the data has changed since."""
        if restore is not None:
            self._engine.restore_windows(restore.guard_state["engine"])
            self._load_values(restore.guard_state["baseline"])
            if restore.position.step <= self.changed_at:
                self.restart()

    def _load_values(self, state: Mapping[str, Any]) -> None:
        self._losses, self._norms = deque(state["losses"], _STEPS), deque(state["norms"], _STEPS)

    def state_dict(self) -> dict[str, Any]:
        steps = {"changed_at": self.changed_at, "expected_until": self._expected_until}
        return {"losses": list(self._losses), "norms": list(self._norms), **steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._load_values(state)
        self.changed_at, self._expected_until = state.get("changed_at", -1), state.get("expected_until", -1)
