"""Windows over run signals, in plain floats.

Each rule owns its windows, but on a healthy run they all hold the same values. So a window points at one
shared series, with one append and one cached statistic a step, and keeps a copy only while it differs.
"""

import math
import operator
from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

MIN_PATIENCE = 256
# MAD to sigma for normal noise; a difference of two values has sqrt(2) times the sigma of one.
NOISE_SCALE = 1.4826 / math.sqrt(2)


@dataclass(frozen=True)
class WindowPlan:
    """What one rule needs of one window."""

    signal: str
    length: int
    least: int  # until it has this many, it also takes steps on which the rule held
    takes_all: bool
    functions: frozenset[str]

    @property
    def patience(self) -> int:
        """How far held-out observations may outnumber admitted ones before their level is accepted."""
        return max(self.length, MIN_PATIENCE)


def _median(values: Iterable[float]) -> float:
    ordered = sorted(values)
    middle, odd = divmod(len(ordered), 2)
    return ordered[middle] if odd else (ordered[middle - 1] + ordered[middle]) / 2


def _mean(values: deque[float]) -> float:
    if values[0] == values[-1] and min(values) == max(values):
        return values[0]  # rounding must not set a constant series apart from its own mean
    return sum(values) / len(values)


def _std(values: deque[float]) -> float:
    return math.dist(values, [_mean(values)] * len(values)) / math.sqrt(len(values))


def _mad(values: Iterable[float]) -> float:
    ordered = sorted(values)
    middle, odd = divmod(len(ordered), 2)
    centre = ordered[middle] if odd else (ordered[middle - 1] + ordered[middle]) / 2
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


def _noise(values: deque[float]) -> float:
    return NOISE_SCALE * _mad(map(operator.sub, islice(values, 1, None), values))


STATISTICS: dict[str, Callable[[deque[float]], float]] = {
    "mean": _mean,
    "median": _median,
    "min": min,
    "max": max,
    "std": _std,
    "mad": _mad,
    "noise": _noise,
    "previous": operator.itemgetter(0),
}


class Series:
    __slots__ = ("cache", "values")

    def __init__(self, values: Iterable[float], length: int) -> None:
        self.values = deque(values, maxlen=length)
        self.cache: dict[str, float] = {}


class RunWindow:
    __slots__ = ("debt", "plan", "series", "shared")

    def __init__(self, plan: WindowPlan, shared: Series) -> None:
        self.plan = plan
        self.series = self.shared = shared
        self.debt = 0  # held-out minus admitted observations; negative while a new level flows in

    def reader(self, function: str, least: int) -> Callable[[object], float]:
        compute = STATISTICS[function]

        def read(_: object) -> float:
            series = self.series
            if len(series.values) < least:
                return math.nan
            value = series.cache.get(function)
            if value is None:
                value = series.cache[function] = compute(series.values)
            return value

        return read

    def offer(self, value: float, held: bool, dropped: bool) -> None:
        plan, series = self.plan, self.series
        if self.debt < 0:
            self.debt += 1
        elif not plan.takes_all and (dropped or (held and len(series.values) >= plan.least)):
            self.debt = self.debt + 1 if self.debt + 1 < plan.patience else -plan.length
            return
        elif self.debt:
            self.debt -= 1
        series.values.append(value)
        series.cache.clear()

    def state(self) -> dict[str, Any]:
        return {"values": list(self.series.values), "debt": self.debt}


class RunWindows:
    """Every run-signal window of an engine."""

    def __init__(self) -> None:
        self._shared: dict[tuple[str, int], Series] = {}
        self._all: list[RunWindow] = []
        self._apart: list[RunWindow] = []

    def add(self, plan: WindowPlan) -> RunWindow:
        shared = self._shared.setdefault((plan.signal, plan.length), Series((), plan.length))
        self._all.append(RunWindow(plan, shared))
        return self._all[-1]

    def assign(self, window: RunWindow, values: Iterable[float], debt: int = 0) -> None:
        if window.series is window.shared:
            self._apart.append(window)
        window.series, window.debt = Series(values, window.plan.length), debt

    def clear(self, signals: Container[str]) -> None:
        for window in self._all:
            if window.plan.signal in signals:
                self.assign(window, ())

    def feed(self, run: Mapping[str, float], held: list[RunWindow], dropped: bool) -> None:
        for window in self._all if dropped else held:
            if window.series is window.shared and not window.plan.takes_all:
                self.assign(window, window.shared.values)
        for (signal, _), series in self._shared.items():
            value = run.get(signal, math.nan)
            if math.isfinite(value):
                series.values.append(float(value))
                series.cache.clear()
        if self._apart:
            self._feed_apart(run, set(held), dropped)

    def _feed_apart(self, run: Mapping[str, float], held: set[RunWindow], dropped: bool) -> None:
        for window in self._apart:
            value = run.get(window.plan.signal, math.nan)
            if math.isfinite(value):
                window.offer(float(value), window in held, dropped)
            if not window.debt and window.series.values == window.shared.values:
                window.series = window.shared
        self._apart = [window for window in self._apart if window.series is not window.shared]
