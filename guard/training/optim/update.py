"""Prepare a step's gradients and rate for its update, and clear up afterwards."""

import contextlib
from collections.abc import Iterator

import torch

from fp8guard.training.callbacks import Callback, Restore, Step
from fp8guard.training.flags import Flag
from fp8guard.training.mode import Mode
from fp8guard.training.optim.grad_norm import Gradients, RankNorms
from fp8guard.training.optim.held_update import Holding
from fp8guard.training.optim.learning_rate import LearningRate
from fp8guard.training.optim.optimizers import Optimization


class Update(Callback):
    def __init__(
        self, optimization: Optimization, gradients: Gradients, rate: LearningRate, mode: Mode
    ) -> None:
        self._optimization, self._gradients, self._rate, self._mode = optimization, gradients, rate, mode
        self.holding = Holding(optimization)
        self._factor = 1.0  # of the update that was queued last
        self._last_rate = 0.0

    def prepare(self, step: Step, norms: RankNorms | None, own_norm: float) -> float:
        """Returns what the update's rate is multiplied by. With one rank there are no `norms`."""
        self._last_rate = step.run.get("lr", 0.0)
        if norms is not None:
            self._gradients.adopt(norms, own_norm)
        # Another rank's overflow must hold back this one's update too. And the scaler has looked only at its
        # optimizers' gradients, to which clipping spreads a NaN from any other.
        spreads = self._mode.enforcing and self._gradients.clipping and not step.dropped
        if step.votes.any(Flag.SCALER_SKIPS) and (step.votes.ranks > 1 or spreads):
            self._optimization.share_overflow()
        if step.dropped:
            return 1.0
        if step.late:
            return self._factor
        self._gradients.clip(step.run.get("grad_norm"))
        return self._rate.lower(step.number, step.run.get("lr", 0.0))

    def run(self, *, dropped: bool) -> None:
        """For a loop that leaves the update to the guard."""
        try:
            if not dropped:
                self._optimization.update()
        finally:
            self._rate.restore()
        self._optimization.advance()

    @contextlib.contextmanager
    def unjudged(self, step: int, rate: float | None, held: torch.Tensor | None) -> Iterator[bool]:
        """Encloses the update of a step that is yet to be judged, and says whether it may run.

        A `rate` on the device is None.
        """
        self._gradients.clip()
        self._factor = self._rate.lower(step, self._last_rate if rate is None else rate)
        try:
            if held is not None and self.holding.possible_now():
                with self.holding.held_if(held):
                    yield True
            else:
                # This rank may wait alone: the others hear only a step later that its optimizer has changed.
                yield held is None or not held
        finally:
            self._rate.restore()

    @property
    def is_graphed(self) -> bool:
        return self._optimization.graphs.whole

    def require_control(self) -> None:
        self._optimization.require_control()

    def post_update(self, step: Step) -> None:
        self._rate.restore()
        if step.dropped and not step.late:
            self._optimization.zero_gradients()
        if step.dropped or (self._mode.enforcing and step.votes.any(Flag.SCALER_SKIPS)):
            self._optimization.drop_stray_gradients()

    def on_rollback(self, restore: Restore | None) -> None:
        self._optimization.zero_gradients()
