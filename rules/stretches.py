"""Judge many steps of a recorded run at once, as far as no rule holds on them.

On such steps every window takes every finite value, so its statistics follow from the signals alone. The
engine judges the step on which a rule holds as it always does. Callers silence numpy's warnings.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fp8guard.rules import scalars, tree
from fp8guard.rules.run_windows import STATISTICS, Series
from fp8guard.rules.tensor_windows import order_statistic
from fp8guard.rules.vectors import array_functions
from fp8guard.rules.verdict import Frame

Column = NDArray[np.float64]  # a value for each step
_FUNCTIONS = array_functions(np)
_LONGEST_SORT = 512  # for a longer window, keeping one list in order is cheaper than sorting each


def _rolling(series: Series, entering: Column, measure: tree.Measure, least: int) -> Column:
    """The statistic of the window as it is, and after each of these values has entered it."""
    (function, q), length = measure, series.values.maxlen or 0
    if function in ("mean", "std") or (length > _LONGEST_SORT and function not in ("min", "max", "previous")):
        series, compute = series.copy(), STATISTICS[function]  # numpy would also round a sum differently
        values = [compute(series, q) if len(series.values) >= least else math.nan]
        for value in entering.tolist():
            series.append(value)
            values.append(compute(series, q) if len(series.values) >= least else math.nan)
        return np.array(values)
    history = np.concatenate([np.full(length - len(series.values), math.nan), series.values, entering])
    rows = sliding_window_view(history, length)
    found = rows[:, 0] if function == "previous" else order_statistic(measure, rows)
    return np.where(len(series.values) + np.arange(len(rows)) >= least, found, math.nan)


class Stretch:
    def __init__(
        self, frames: Sequence[Frame], derived: Mapping[str, tuple[tree.Quantity, scalars.Windows]]
    ) -> None:
        """`derived` has the expression and the windows of each series that is derived from a let."""
        self._frames, self._derived = frames, derived
        self._columns: dict[str, Column] = {}
        self._statistics: dict[tuple[Series, tree.Measure, int], Column] = {}

    def quiet(self, conditions: Iterable[tuple[tree.Condition, scalars.Windows]]) -> int:
        """How many steps come before the first on which one of these holds."""
        held = np.append(np.zeros(len(self._frames), bool), True)
        for condition, windows in conditions:
            held[:-1] |= self._holds(condition, windows)
        return int(held.argmax())

    def column(self, signal: str) -> Column:
        if signal not in self._columns:
            if signal in self._derived:
                values = np.broadcast_to(self._quantity(*self._derived[signal]), len(self._frames))
            else:
                values = np.array([frame.run.get(signal, math.nan) for frame in self._frames], np.float64)
            self._columns[signal] = values
        return self._columns[signal]

    def _quantity(self, node: tree.Quantity, windows: scalars.Windows) -> Any:
        match node:
            case tree.Number(value):
                return np.float64(value)
            case tree.SignalValue("step"):
                return np.array([frame.step for frame in self._frames], np.float64)
            case tree.SignalValue(name):
                return self.column(name)
            case tree.Statistic(_, signal, length, least):
                key = windows[signal, length].series, node.measure, least
                if key not in self._statistics:
                    enters = np.isfinite(column := self.column(signal))
                    rolling = _rolling(key[0], column[enters], node.measure, least)
                    self._statistics[key] = rolling[enters.cumsum() - enters]
                return self._statistics[key]
        return _FUNCTIONS[node.function](*(self._quantity(part, windows) for part in node.parts))

    def _holds(self, node: tree.Condition, windows: scalars.Windows) -> Any:
        match node:
            case tree.Compare(operator, left, right):
                compare = scalars.COMPARISONS[operator]
                return compare(self._quantity(left, windows), self._quantity(right, windows))
            case tree.IsNan(signal):
                return np.isnan([frame.run.get(signal, 0.0) for frame in self._frames])
            case tree.CauseIn():
                return False
        every = isinstance(node, tree.AllOf)
        held: Any = every
        for part in node.parts:
            held = held & self._holds(part, windows) if every else held | self._holds(part, windows)
            if every and not np.any(held):
                break
        return held
