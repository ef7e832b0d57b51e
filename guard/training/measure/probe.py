"""Run one batch in FP8 and outside it, and compare the loss and each layer's gradient."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from fp8guard.hooks.products import is_plain
from fp8guard.hooks.protocol import Array
from fp8guard.training.callbacks import LossClosure
from fp8guard.training.measure.checks.matrices import Matrix, positions
from fp8guard.training.measure.checks.readings import Readings
from fp8guard.training.rerun.runner import RerunFailed
from fp8guard.training.rerun.step_reruns import StepReruns

_ELEMENTS = 1024  # of every layer at once


class Probe:
    def __init__(
        self,
        every: int | None,
        reruns: StepReruns,
        fp8_layers: Callable[[], Sequence[str]],
        matrices: Sequence[Matrix],
        readings: Readings,
        warn: Callable[[str], None],
    ) -> None:
        self._every, self._reruns, self._fp8_layers, self._matrices = every, reruns, fp8_layers, matrices
        self._readings, self._warn = readings, warn

    def measure(self, step: int, replay: LossClosure | None) -> dict[str, float]:
        """Collective. The run signals, if a probe is due. Its layer signals travel with the next step's."""
        if not (self._every and step and step % self._every == 0):
            return {}
        if replay is None:
            self._warn("probe_every has no effect until guard.step is given replay=")
            return {}
        layers = self._fp8_layers()
        cast = set(layers)
        matrices = [matrix for matrix in self._matrices if matrix.layer in cast]
        try:
            with self._reruns.runner.without_trace():
                low_loss, low = self._pass(replay, matrices, outside=())
                high_loss, high = self._pass(replay, matrices, outside=layers)
        except RerunFailed as error:
            self._warn(f"replay failed, so FP8 and BF16 cannot be compared ({error})")
            return {}
        for matrix, exact in high.items():
            self._readings.add(matrix.tensor, _error, low=low.get(matrix, 0.0), high=exact)
        return {"precision_gap": (low_loss - high_loss) / abs(high_loss)} if high_loss else {}

    def _pass(
        self, replay: LossClosure, matrices: Sequence[Matrix], outside: Sequence[str]
    ) -> tuple[float, dict[Matrix, torch.Tensor]]:
        loss = self._reruns.run(replay, outside=outside).loss
        gradients = {matrix: matrix.gradient for matrix in matrices}
        return loss, {
            matrix: torch.take(gradient, positions(gradient, _ELEMENTS))
            for matrix, gradient in gradients.items()
            if gradient is not None and is_plain(gradient)
        }


def _error(low: Array, high: Array) -> dict[str, float]:
    """Rounding noise gives a healthy gradient a large error too, but takes nothing away from it."""
    return {
        "layer_gradient_error": float(np.linalg.norm(low - high) / np.linalg.norm(high)),
        "layer_gradient_lost": float(1 - (low * high).sum() / (high @ high)),
    }
