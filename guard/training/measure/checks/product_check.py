"""What the checks of a layer's forward and backward products share: which calls they look at."""

import abc
import functools
from collections.abc import Iterable, Sequence
from typing import Any

from fp8guard.training.measure.checks.linears import Linears
from fp8guard.training.measure.checks.matrices import Matrix
from fp8guard.training.measure.checks.passes import StepHooks
from fp8guard.training.measure.checks.readings import Readings


class ProductCheck(abc.ABC):
    def __init__(self, linears: Linears, hooks: StepHooks, readings: Readings) -> None:
        self.linears, self._hooks, self._readings = linears, hooks, readings
        self._waiting: set[Matrix] = set()

    def watch(self, matrices: Sequence[Matrix]) -> None:
        self.expect(matrices)
        self.listen(self._waiting)

    def expect(self, matrices: Iterable[Matrix]) -> None:
        self._waiting = set(filter(self.linears.may_be_a_product, matrices))

    def listen(self, matrices: Iterable[Matrix]) -> None:
        for matrix in matrices:
            self._hooks.after(matrix.module, functools.partial(self._see, matrix))

    @abc.abstractmethod
    def _see(self, matrix: Matrix, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        """A call of the matrix's module has ended."""
