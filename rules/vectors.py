"""Compile a tree over tensor signals to numpy closures. Callers silence numpy's floating-point warnings.

A condition takes the tensors still in question and returns those for which it holds, so the right side of
an `and` is computed only for the tensors that passed the left.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fp8guard.rules import scalars, tree
from fp8guard.rules.tensor_windows import TensorWindow, Where
from fp8guard.rules.verdict import Frame, Indices

NOTHING: Indices = np.empty(0, np.intp)

Measure = Callable[[Frame, Where], Any]  # an array over `where`, or one float for all of it
Filter = Callable[[Frame, Where], Indices]


def array_functions(xp: Any) -> dict[str, Callable[..., Any]]:
    """The language's functions on the arrays of `xp`, which is numpy or torch."""

    def zscore(value: Any, mean: Any, std: Any) -> Any:
        return (value - mean) / xp.maximum(std, scalars.SIGMA_FLOOR * xp.abs(mean) + scalars.TINY)

    return {
        "+": xp.add,
        "-": xp.subtract,
        "*": xp.multiply,
        "/": xp.divide,
        "%": xp.remainder,
        "neg": xp.negative,
        "abs": xp.abs,
        "log": xp.log,
        "sqrt": xp.sqrt,
        "greater": xp.maximum,
        "lesser": xp.minimum,
        "fallback": lambda a, b: xp.where(xp.isnan(a), b, a),
        "zscore": zscore,
    }


_FUNCTIONS = array_functions(np)


def _is_costly(node: tree.Condition) -> bool:
    """Anything but a signal against a number, which is therefore tested first."""
    match node:
        case tree.Compare(_, tree.SignalValue(), tree.Number()):
            return False
    return True


class VectorCompiler:
    def __init__(
        self, size: int, run_windows: scalars.Windows, windows: Mapping[tuple[str, int], TensorWindow]
    ) -> None:
        self._every = np.arange(size)
        self._missing = np.full(size, np.nan, np.float32)
        self._run_windows = run_windows
        self._windows = windows

    def quantity(self, node: tree.Quantity) -> Measure:
        if tree.reads_tensors(node):
            match node:
                case tree.SignalValue(name):
                    return lambda frame, where: frame.tensors.get(name, self._missing)[where]
                case tree.Statistic(_, signal, length, least):
                    # A restore replaces the windows, so they are looked up at each reading.
                    windows, key, measure = self._windows, (signal, length), node.measure
                    return lambda frame, where: windows[key].read(measure, least, where)
                case tree.Apply():
                    function, parts = _FUNCTIONS[node.function], [self.quantity(part) for part in node.parts]
                    return lambda frame, where: function(*[part(frame, where) for part in parts])
        scalar = scalars.compile_quantity(node, self._run_windows)
        return lambda frame, where: scalar(frame)

    def condition(self, node: tree.Condition) -> Filter:
        if tree.reads_tensors(node):
            match node:
                case tree.Compare():
                    return self._comparison(node)
                case tree.AllOf(parts):
                    return self._all([self.condition(part) for part in sorted(parts, key=_is_costly)])
                case tree.AnyOf(parts):
                    return self._any([self.condition(part) for part in parts])
        holds = scalars.compile_condition(node, self._run_windows)
        return lambda frame, where: self._every[where] if holds(frame) else NOTHING

    def _comparison(self, node: tree.Compare) -> Filter:
        compare: Callable[[Any, Any], Any] = scalars.COMPARISONS[node.operator]
        if node.operator == "!=" and node.right == tree.Number(0):  # a flag: one pass fewer
            return self._comparison(replace(node, operator=">", left=tree.Apply("abs", (node.left,))))
        left, right = self.quantity(node.left), self.quantity(node.right)
        limit = node.right.value if isinstance(node.right, tree.Number) else None

        def passing(frame: Frame, where: Where) -> Indices:
            holds = compare(left(frame, where), right(frame, where) if limit is None else limit)
            found: Indices = holds.nonzero()[0]
            return found if isinstance(where, slice) else where[found]

        return passing

    def _all(self, parts: list[Filter]) -> Filter:
        def passing(frame: Frame, where: Where) -> Indices:
            for part in parts:
                where = found = part(frame, where)
                if not found.size:
                    break
            return found

        return passing

    def _any(self, parts: list[Filter]) -> Filter:
        def passing(frame: Frame, where: Where) -> Indices:
            found = NOTHING
            for part in parts:
                more = part(frame, where)
                if more.size:
                    found = np.union1d(found, more) if found.size else more
            return found

        return passing
