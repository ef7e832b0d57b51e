"""Which windows an expression needs, and which values they take."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property

from fp8guard.rules import tree
from fp8guard.rules.ruleset import Rule

MIN_PATIENCE = 256
_LEVELS = ("mean", "median", "min", "max")


@dataclass(frozen=True)
class WindowPlan:
    """What one rule, or one derived series, needs of one window."""

    signal: str
    length: int
    least: int = 0  # until it has this many, it also takes steps on which the rule held
    takes_all: bool = True
    measures: frozenset[tree.Measure] = frozenset()
    source: tree.Quantity | None = None  # as in tree.Statistic

    @property
    def key(self) -> str:
        """Its name in a saved state."""
        return f"{self.signal}/{self.length}"

    @property
    def patience(self) -> int:
        """How far held-out observations may outnumber admitted ones before their level is accepted."""
        return max(self.length, MIN_PATIENCE)

    @cached_property
    def origins(self) -> frozenset[str]:
        """The real signals that its values come from."""
        return frozenset(tree.all_signals(self.source) if self.source else (self.signal,))

    @cached_property
    def reads_level(self) -> bool:
        return any(function in _LEVELS for function, _ in self.measures)


def plan_windows(
    statistics: Iterable[tree.Statistic], selective: Container[tuple[str, int]] = ()
) -> list[WindowPlan]:
    """One window for each signal and length. All but the `selective` ones take every finite value."""
    groups: dict[tuple[str, int], list[tree.Statistic]] = {}
    for statistic in statistics:
        groups.setdefault((statistic.signal, statistic.length), []).append(statistic)
    return [
        WindowPlan(
            signal,
            length,
            least=max(statistic.least for statistic in group),
            takes_all=(signal, length) not in selective,
            measures=frozenset(statistic.measure for statistic in group),
            source=group[0].source,
        )
        for (signal, length), group in groups.items()
    ]


def plan_rule(rule: Rule) -> list[WindowPlan]:
    tested, present = tree.statistics(rule.condition), tree.present_signals(rule.condition)
    selective = set()
    for statistic in rule.statistics if rule.baseline != "all" else ():
        # In `mean(loss, 8) > 5` the window stands for the present value. If it left out the steps on which
        # the rule holds, the rule could not stop holding.
        shortest = min((other.length for other in tested if other.signal == statistic.signal), default=0)
        if statistic.source is None and (statistic.signal in present or statistic.length != shortest):
            selective.add((statistic.signal, statistic.length))
    return plan_windows(rule.statistics, selective)
