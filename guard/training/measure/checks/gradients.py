"""Does a layer that trains get a gradient, and what share of it is zero?"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fp8guard.hooks.edges import WeightHook
from fp8guard.hooks.products import is_plain
from fp8guard.hooks.protocol import Array
from fp8guard.training.measure.checks import outputs
from fp8guard.training.measure.checks.matrices import Matrix
from fp8guard.training.measure.checks.passes import StepHooks
from fp8guard.training.measure.checks.readings import Readings

SIGNAL = "layer_zero_gradients"


def _is_dense(matrix: Matrix) -> bool:
    """Embeddings and the experts of a mixture are meant to go without a gradient, in part or in turn."""
    kind = type(matrix.module).__name__
    if matrix.part.isdigit():  # of a grouped linear, which says how many tokens it had
        return True
    return "Embedding" not in kind and "expert" not in matrix.layer.lower() + kind.lower()


class GradientCheck:
    def __init__(self, left_out: Collection[Matrix], hooks: StepHooks, readings: Readings) -> None:
        self._left_out, self._hooks, self._readings = left_out, hooks, readings
        self._ran: set[Matrix] = set()
        self._reached: set[Matrix] = set()
        self._grouped: list[int] = []

    def _trains(self, matrix: Matrix) -> bool:
        """A matrix of another name may be a lookup table, or serve a rare case, as a mask token does."""
        return "weight" in matrix.key and matrix.parameter.requires_grad and matrix not in self._left_out

    def watch(self, matrices: Sequence[Matrix]) -> None:
        for matrix in filter(self._trains, matrices):
            self._hooks.after(matrix.module, functools.partial(self._see, matrix))

    def _see(self, matrix: Matrix, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
        given = [each for each in (*args, *kwargs.values()) if torch.is_tensor(each)]
        if matrix in self._ran or not given or not given[0].numel():
            return
        self._ran.add(matrix)
        if matrix.parameter.requires_grad and matrix.parameter.is_leaf:
            self._hooks.keep(WeightHook(matrix.parameter, functools.partial(self._note_arrival, matrix)))

    def _note_arrival(self, matrix: Matrix, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._reached.add(matrix)

    def measure(self, matrices: Sequence[Matrix]) -> None:
        ran, reached = self._ran, self._reached
        self._ran, self._reached, self._grouped = set(), set(), []
        for matrix in filter(self._trains, matrices):
            if (gradient := matrix.gradient) is None:
                # A loop that drops a gradient after it has arrived is freezing the layer.
                if matrix in ran and matrix not in reached:
                    self._readings.add(matrix.tensor, lambda: {SIGNAL: 1.0})
            elif is_plain(gradient) and _is_dense(matrix):
                count = torch.count_nonzero(gradient)
                self._readings.add(
                    matrix.tensor, _zeros, count=count, size=gradient.numel(), ran=matrix in ran
                )
                self._grouped += [matrix.tensor] * matrix.part.isdigit()

    def excuse(self, signals: dict[str, Array], run: Mapping[str, float]) -> None:
        """Zeros mean nothing on a step with nothing to learn, or while a rate of 0 holds a layer at zero."""
        if SIGNAL not in signals:
            return
        if not (0 < run.get("grad_norm", 0) < math.inf and run.get("lr", 1) > 0):
            del signals[SIGNAL]
            return
        for tensor in self._grouped:  # an idle expert has no output to check either
            if outputs.SIGNAL not in signals or np.isnan(signals[outputs.SIGNAL][tensor]):
                signals[SIGNAL][tensor] = np.nan


def _zeros(count: Array, size: int, ran: bool) -> dict[str, float]:
    return {SIGNAL: 1 - count[0] / size} if ran or count[0] else {}
