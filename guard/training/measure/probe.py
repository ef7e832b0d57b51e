"""Run one batch in FP8 and outside it, and compare the loss and each layer's gradient."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from fp8guard.hooks.products import is_plain
from fp8guard.hooks.protocol import Array
from fp8guard.training.decide.incident import IncidentFacts
from fp8guard.training.measure.checks.matrices import Matrix, positions
from fp8guard.training.measure.checks.readings import Readings
from fp8guard.training.rerun.runner import LossClosure, RerunFailed, Reruns

_ELEMENTS = 1024  # of every layer at once


class Probe:
    def __init__(
        self,
        reruns: Reruns,
        facts: IncidentFacts,
        matrices: Sequence[Matrix],
        readings: Readings,
        warn: Callable[[str], None],
    ) -> None:
        self._reruns, self._facts, self._matrices = reruns, facts, matrices
        self._readings, self._warn = readings, warn

    def run(self, replay: LossClosure) -> float | None:
        """Collective. How much higher the loss is in FP8, as a share. Layer signals come a step later."""
        layers = self._facts.fp8_layers()
        cast = set(layers)
        matrices = [matrix for matrix in self._matrices if matrix.layer in cast]
        try:
            with self._reruns.scratch_gradients():
                low_loss, low = self._pass(replay, matrices, outside=())
                high_loss, high = self._pass(replay, matrices, outside=layers)
        except RerunFailed as error:
            self._warn(f"replay failed, so FP8 and BF16 cannot be compared ({error})")
            return None
        for matrix, exact in high.items():
            self._readings.add(matrix.tensor, _error, low=low.get(matrix, 0.0), high=exact)
        return (low_loss - high_loss) / abs(high_loss) if high_loss else None

    def _pass(
        self, replay: LossClosure, matrices: Sequence[Matrix], outside: Sequence[str]
    ) -> tuple[float, dict[Matrix, torch.Tensor]]:
        for matrix in matrices:
            if (accumulated := getattr(matrix.parameter, "main_grad", None)) is not None:
                accumulated.zero_()
        loss = self._reruns.run(replay, outside=outside).loss
        gradients = {matrix: matrix.gradient for matrix in matrices}
        return loss, {
            matrix: torch.take(gradient, positions(gradient, _ELEMENTS))
            for matrix, gradient in gradients.items()
            if gradient is not None and is_plain(gradient)
        }


def _error(low: Array, high: Array) -> dict[str, float]:
    """The error is mostly noise, which a batch's many roundings give in good health. What is lost is not."""
    return {
        "layer_gradient_error": float(np.linalg.norm(low - high) / np.linalg.norm(high)),
        "layer_gradient_lost": float(1 - (low * high).sum() / (high @ high)),
    }
