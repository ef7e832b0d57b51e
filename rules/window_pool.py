"""Every run window of an engine, and the series that it derives from lets.

Each rule owns its windows, but most of them hold the same values. Equal windows point at one `Series`, so
that a step costs one append and one computation of each statistic, however many rules read it.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from fp8guard.rules import scalars, tree
from fp8guard.rules.catalog import TENSOR_SIGNALS
from fp8guard.rules.ruleset import Rule
from fp8guard.rules.run_windows import RunWindow, Series
from fp8guard.rules.stretches import Stretch
from fp8guard.rules.verdict import Frame
from fp8guard.rules.window_plans import WindowPlan, plan_rule, plan_windows

Windows = dict[tuple[str, int], RunWindow]


class WindowPool:
    def __init__(self, rules: Iterable[Rule]) -> None:
        self._all: list[RunWindow] = []
        self._groups: dict[tuple[str, int], list[Series]] = {}  # the distinct series of a signal and length
        self._indebted: list[RunWindow] = []
        self._derived: dict[str, Callable[[Frame], float]] = {}
        self._of_derived: dict[str, Windows] = {}
        self.of_rules = {rule: self._open(plan_rule(rule)) for rule in rules}
        # `accept_level` needs the values that a rule's own windows left out.
        levels = sorted((w.plan for w in self._all if w.plan.reads_level), key=lambda plan: plan.length)
        lengths = {plan.signal: plan.length for plan in levels if plan.source is None}
        self._latest = {signal: self._add(WindowPlan(signal, length)) for signal, length in lengths.items()}
        self._regroup()

    def _open(self, plans: Iterable[WindowPlan]) -> Windows:
        return {
            (plan.signal, plan.length): self._add(plan) for plan in plans if plan.signal not in TENSOR_SIGNALS
        }

    def _add(self, plan: WindowPlan) -> RunWindow:
        if plan.source is not None and plan.signal not in self._derived:
            self._of_derived[plan.signal] = inputs = self._open(plan_windows(tree.statistics(plan.source)))
            self._derived[plan.signal] = scalars.compile_quantity(plan.source, inputs)
        self._all.append(RunWindow(plan))
        return self._all[-1]

    def _regroup(self) -> None:
        """Let equal windows share a series, and drop the series that no window reads."""
        self._groups = {}
        chosen: dict[Series, Series] = {}
        for window in self._all:
            series = window.series
            if series not in chosen:
                group = self._groups.setdefault((window.plan.signal, window.plan.length), [])
                chosen[series] = next((other for other in group if other.values == series.values), series)
                if chosen[series] is series:
                    group.append(series)
            window.series = chosen[series]

    def feed(self, frame: Frame, held: Collection[RunWindow], dropped: bool) -> None:
        """Offer a step's values. `held` are the windows of the rules that held on it."""
        run = frame.run
        if self._derived:
            run = {**run, **{name: compute(frame) for name, compute in self._derived.items()}}
        changed = bool(dropped or held or self._indebted) and self._hold_out(run, set(held), dropped)
        for (signal, _), group in self._groups.items():
            value = run.get(signal, math.nan)
            if math.isfinite(value):
                for series in group:
                    series.append(float(value))
                if len(group) > 1 and not changed:
                    changed = any(a.values == b.values for a, b in combinations(group, 2))
        if changed:
            self._regroup()

    def feed_while_quiet(self, frames: Sequence[Frame], rules: Iterable[Rule]) -> int:
        """Offer the steps before the first on which one of these rules holds. Returns how many they are."""
        if self._indebted:
            return 0
        sources = {window.plan.signal: window.plan.source for window in self._all if window.plan.source}
        stretch = Stretch(frames, {name: (sources[name], own) for name, own in self._of_derived.items()})
        count = stretch.quiet((rule.condition, self.of_rules[rule]) for rule in rules)
        columns = {signal: stretch.column(signal)[:count] for signal, _ in self._groups}
        for (signal, length), group in self._groups.items():
            for series in group:
                series.extend(columns[signal][np.isfinite(columns[signal])][-length:].tolist())
        self._regroup()
        return count

    def _hold_out(self, run: Mapping[str, float], held: set[RunWindow], dropped: bool) -> bool:
        """Move the windows that refuse this step to copies, which it will not reach. True if any did."""
        copies: dict[Series, Series] = {}
        candidates = self._all if dropped else held.union(self._indebted)
        for window in candidates:
            offered = math.isfinite(run.get(window.plan.signal, math.nan))
            if offered and not window.admits(window in held, dropped):
                if window.series not in copies:
                    copies[window.series] = window.series.copy()
                window.series = copies[window.series]
        self._indebted = [window for window in candidates if window.debt]
        return bool(copies)

    def _over(self, signals: Collection[str], rule: Rule | None) -> list[RunWindow]:
        windows = self._all if rule is None else self.of_rules[rule].values()
        return [window for window in windows if not window.plan.origins.isdisjoint(signals)]

    def clear(self, signals: Collection[str], rule: Rule | None = None) -> None:
        """Empty the windows over these signals or series derived from them: all, or those of one rule."""
        for window in self._over(signals, rule):
            window.assign(())
        self._regroup()

    @contextlib.contextmanager
    def emptied(self, signals: Collection[str]) -> Iterator[None]:
        """Inside, the windows read as they would after `clear`."""
        kept = {window: window.series for window in self._over(signals, None)}
        try:
            for window in kept:
                window.series = Series((), window.plan.length)
            yield
        finally:
            for window, series in kept.items():
                window.series = series

    def accept_level(self, signals: Collection[str], keep: int, rule: Rule | None = None) -> None:
        for window in self._over(signals, rule):
            if window.plan.reads_level:
                latest = [] if window.plan.source else list(self._latest[window.plan.signal].series.values)
                window.assign(latest[max(len(latest) - keep, 0) :])
        self._regroup()

    def state(self) -> dict[str, Any]:
        """What no rule owns."""
        return {
            "derived": {
                name: {window.plan.key: window.state() for window in windows.values()}
                for name, windows in self._of_derived.items()
            },
            "latest": {signal: list(window.series.values) for signal, window in self._latest.items()},
        }

    def load(self, of_rules: Mapping[str, Mapping[str, Any]], state: Mapping[str, Any]) -> None:
        """Take each rule's saved windows, and the rest from `state`. Those that are not there start empty."""
        of_derived = state.get("derived", {})
        anyones = {
            key: kept for own in (*of_rules.values(), *of_derived.values()) for key, kept in own.items()
        }
        owned = [(windows, of_rules.get(rule.name, {})) for rule, windows in self.of_rules.items()]
        owned += [(windows, of_derived.get(name, {})) for name, windows in self._of_derived.items()]
        for windows, saved in owned:
            for window in windows.values():
                kept = saved.get(window.plan.key)
                if kept is None and window.plan.source:  # its values do not depend on who reads it
                    kept = anyones.get(window.plan.key)
                window.assign(*((kept["values"], kept["debt"]) if kept else ((), 0)))
        for signal, window in self._latest.items():
            # Where `state` has no record of the latest values, the fullest window is the nearest to one.
            others = [w.series.values for w in self._all if w.plan.signal == signal and w is not window]
            window.assign(state.get("latest", {}).get(signal, max(others, key=len)))
        self._indebted = [window for window in self._all if window.debt]
        self._regroup()
