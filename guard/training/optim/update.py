"""Prepare a step's gradients and rate for its update, and clear up afterwards."""

from fp8guard.training.callbacks import Callback, Restore, Step
from fp8guard.training.flags import Flag
from fp8guard.training.mode import Mode
from fp8guard.training.optim.grad_norm import Gradients, RankNorms
from fp8guard.training.optim.learning_rate import LearningRate
from fp8guard.training.optim.optimizers import Optimization


class Update(Callback):
    def __init__(
        self, optimization: Optimization, gradients: Gradients, rate: LearningRate, mode: Mode
    ) -> None:
        self._optimization, self._gradients, self._rate, self._mode = optimization, gradients, rate, mode

    def prepare(self, step: Step, norms: RankNorms | None, own_norm: float) -> float:
        """Returns what the update's rate is multiplied by. With one rank there are no `norms`."""
        if norms is not None:
            self._gradients.adopt(norms, own_norm)
        # Another rank's overflow must hold back this one's update too. And the scaler has looked only at its
        # optimizers' gradients, to which clipping spreads a NaN from any other.
        spreads = self._mode.enforcing and self._gradients.clipping and not step.dropped
        if step.votes.any(Flag.SCALER_SKIPS) and (step.votes.ranks > 1 or spreads):
            self._optimization.share_overflow()
        if step.dropped:
            return 1.0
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

    def require_control(self) -> None:
        self._optimization.require_control()

    def post_update(self, step: Step) -> None:
        self._rate.restore()
        if step.dropped:
            self._optimization.zero_gradients()
        if step.dropped or (self._mode.enforcing and step.votes.any(Flag.SCALER_SKIPS)):
            self._optimization.drop_stray_gradients()

    def on_rollback(self, restore: Restore | None) -> None:
        self._optimization.zero_gradients()
