"""Prepare a step's gradients and rate for its update, and clear up afterwards."""

from collections.abc import Mapping

from fp8guard.training.mode import Mode
from fp8guard.training.optim.grad_norm import Gradients
from fp8guard.training.optim.learning_rate import LearningRate
from fp8guard.training.optim.optimizers import Optimization


class Update:
    def __init__(
        self, optimization: Optimization, gradients: Gradients, rate: LearningRate, mode: Mode
    ) -> None:
        self._optimization, self._gradients, self._rate, self._mode = optimization, gradients, rate, mode

    def require_control(self) -> None:
        self._optimization.require_control()

    def prepare(self, step: int, run: Mapping[str, float], *, scaler_skips: bool) -> float:
        """For an update that goes ahead. Returns what its rate is multiplied by."""
        factor = self._rate.lower(step, run.get("lr", 0.0))
        self._gradients.clip(run.get("grad_norm"))
        if self._mode.enforcing and scaler_skips and self._gradients.clipping:
            # The scaler looked only at its optimizers' gradients, and clipping has spread the NaN.
            self._optimization.share_overflow()
        return factor

    def run(self, *, dropped: bool) -> None:
        """For a loop that leaves the update to the guard."""
        try:
            if not dropped:
                self._optimization.update()
        finally:
            self._rate.restore()
        self._optimization.advance()

    def clear_up(self, *, dropped: bool, scaler_skips: bool) -> None:
        self._rate.restore()
        if dropped:
            self._optimization.zero_gradients()
        if dropped or (self._mode.enforcing and scaler_skips):
            self._optimization.drop_stray_gradients()
