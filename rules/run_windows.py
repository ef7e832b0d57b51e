"""A window over a run signal and its statistics, in plain floats."""

import math
import operator
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from fp8guard.rules.tree import Measure
from fp8guard.rules.window_plans import WindowPlan

# MAD to sigma for normal noise; a difference of two values has sqrt(2) times the sigma of one.
NOISE_SCALE = 1.4826 / math.sqrt(2)


class Series:
    """The last values of a signal. A sorted list is built when first read, and then kept up to date."""

    __slots__ = ("_differences", "_ordered", "cache", "values")

    def __init__(self, values: Iterable[float], length: int | None) -> None:
        self.values = deque(values, maxlen=length)
        self.cache: dict[Measure, float] = {}
        self._ordered: list[float] = []
        self._differences: list[float] = []

    def copy(self) -> "Series":
        other = Series(self.values, self.values.maxlen)
        other.cache = self.cache.copy()
        other._ordered, other._differences = self._ordered.copy(), self._differences.copy()
        return other

    def ordered(self) -> list[float]:
        if not self._ordered:
            self._ordered = sorted(self.values)
        return self._ordered

    def differences(self) -> list[float]:
        """From each value to the next, sorted."""
        if not self._differences:
            self._differences = sorted(map(operator.sub, islice(self.values, 1, None), self.values))
        return self._differences

    def append(self, value: float) -> None:
        values = self.values
        full = len(values) == values.maxlen
        if ordered := self._ordered:
            if full:
                del ordered[bisect_left(ordered, values[0])]
            insort(ordered, value)
        if differences := self._differences:
            if full:
                del differences[bisect_left(differences, values[1] - values[0])]
            insort(differences, value - values[-1])
        values.append(value)
        self.cache.clear()

    def extend(self, values: Iterable[float]) -> None:
        self.values.extend(values)
        self.cache, self._ordered, self._differences = {}, [], []


def _median(ordered: list[float]) -> float:
    middle, odd = divmod(len(ordered), 2)
    return ordered[middle] if odd else (ordered[middle - 1] + ordered[middle]) / 2


def _quantile(ordered: list[float], q: float) -> float:
    position = q * (len(ordered) - 1)
    below = int(position)
    if below == position:
        return ordered[below]
    return ordered[below] + (ordered[below + 1] - ordered[below]) * (position - below)


def _mean(values: deque[float]) -> float:
    if values[0] == values[-1] and min(values) == max(values):
        return values[0]  # rounding must not set a constant series apart from its own mean
    return sum(values) / len(values)


def _std(values: deque[float]) -> float:
    return math.dist(values, [_mean(values)] * len(values)) / math.sqrt(len(values))


def _mad(ordered: list[float]) -> float:
    middle, odd = divmod(len(ordered), 2)
    centre = _median(ordered)
    upper = _deviation(ordered, centre, middle + 1)
    return upper if odd else (_deviation(ordered, centre, middle) + upper) / 2


def _deviation(ordered: list[float], centre: float, rank: int) -> float:
    """The `rank`-th smallest distance from `centre`. The nearest values are adjacent, so bisect."""
    low, high = 0, len(ordered) - rank
    while low < high:
        start = (low + high) // 2
        if centre - ordered[start] > ordered[start + rank] - centre:
            low = start + 1
        else:
            high = start
    return max(centre - ordered[low], ordered[low + rank - 1] - centre)


STATISTICS: dict[str, Callable[[Series, float], float]] = {
    "mean": lambda series, _: _mean(series.values),
    "median": lambda series, _: _median(series.ordered()),
    "min": lambda series, _: series.ordered()[0],
    "max": lambda series, _: series.ordered()[-1],
    "quantile": lambda series, q: _quantile(series.ordered(), q),
    "std": lambda series, _: _std(series.values),
    "mad": lambda series, _: _mad(series.ordered()),
    "noise": lambda series, _: NOISE_SCALE * _mad(series.differences()),
    "previous": lambda series, _: series.values[0],
}


class RunWindow:
    """Its series may be shared with equal windows, so only the pool appends to it."""

    __slots__ = ("debt", "plan", "series")

    def __init__(self, plan: WindowPlan) -> None:
        self.plan = plan
        self.assign(())

    def assign(self, values: Iterable[float], debt: int = 0) -> None:
        self.series = Series(values, self.plan.length)
        self.debt = debt  # held-out minus admitted observations; negative while a new level flows in

    def reader(self, measure: Measure, least: int) -> Callable[[object], float]:
        compute, q = STATISTICS[measure[0]], measure[1]

        def read(_: object) -> float:
            series = self.series
            if len(series.values) < least:
                return math.nan
            value = series.cache.get(measure)
            if value is None:
                value = series.cache[measure] = compute(series, q)
            return value

        return read

    def admits(self, held: bool, dropped: bool) -> bool:
        """Count one observation, and say whether it enters."""
        plan = self.plan
        if self.debt < 0:
            self.debt += 1
        elif not plan.takes_all and (dropped or (held and len(self.series.values) >= plan.least)):
            self.debt = self.debt + 1 if self.debt + 1 < plan.patience else -plan.length
            return False
        elif self.debt:
            self.debt -= 1
        return True

    def state(self) -> dict[str, Any]:
        return {"values": list(self.series.values), "debt": self.debt}
