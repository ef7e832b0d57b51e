"""Run one rule test through the engine."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fp8guard.rules.engine import Engine
from fp8guard.rules.testing.cases import Case, Firing
from fp8guard.rules.verdict import Frame, TensorName


@dataclass(frozen=True)
class CaseResult:
    case: Case
    got: tuple[Firing, ...]
    missing: tuple[Firing, ...]  # expected, but did not happen
    unexpected: tuple[Firing, ...]
    notes: tuple[str, ...]  # why a rule may have stayed idle

    @property
    def passed(self) -> bool:
        return not self.missing and not self.unexpected


def _frames(case: Case, names: list[TensorName]) -> Iterator[Frame]:
    """A series that ends early is missing from there on."""
    every = [*case.run.values(), *(series for group in case.tensors.values() for series in group.values())]
    for index in range(max(map(len, every), default=0)):
        now = {name: series[index] for name, series in case.run.items() if index < len(series)}
        run = {name: value for name, value in now.items() if isinstance(value, float)}
        tensors = {signal: np.full(len(names), np.nan, np.float32) for signal in case.tensors}
        for signal, group in case.tensors.items():
            for position, name in enumerate(names):
                if index < len(group.get(name, ())) and (value := group[name][index]) is not None:
                    tensors[signal][position] = value
        cause = now.get("cause")
        yield Frame(case.first_step + index, run, tensors, cause if isinstance(cause, str) else None)


def _fits(expected: Firing, got: Firing) -> bool:
    same_layers = expected.layers is None or set(expected.layers) == set(got.layers or ())
    return same_layers and set(expected.actions) == set(got.actions)


def run_case(case: Case) -> CaseResult:
    """Every firing must be expected, and every expected one must happen."""
    names = list(dict.fromkeys(name for group in case.tensors.values() for name in group))
    engine = Engine(case.rules, names)
    with np.errstate(over="ignore"):  # an input beyond float32 becomes Inf, as it would in a run
        got = tuple(
            Firing(frame.step, verdict.rule, verdict.actions, verdict.layers, verdict.reason)
            for frame in _frames(case, names)
            for verdict in engine.step(frame)
        )
    waiting: dict[tuple[int, str], list[Firing]] = {}
    for firing in case.expected:
        waiting.setdefault((firing.step, firing.rule), []).append(firing)
    unexpected = []
    for firing in got:
        candidates = waiting.get((firing.step, firing.rule), [])
        if match := next((expected for expected in candidates if _fits(expected, firing)), None):
            candidates.remove(match)
        else:
            unexpected.append(firing)
    missing = tuple(firing for candidates in waiting.values() for firing in candidates)
    silent = {firing.rule for firing in missing}
    notes = [
        f"rule `{rule.name}` reads `{signal}`, which is not in the input."
        for rule in case.rules.rules
        for signal in sorted(rule.signals - {*case.run, *case.tensors, "step"})
        if rule.name in silent
    ]
    return CaseResult(
        case, got, missing, tuple(unexpected), (*notes, *(case.rules.idle_patterns(names) if names else ()))
    )
