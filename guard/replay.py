"""Run a rule set over a recorded run, and list what would have fired."""

import math
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from fp8guard.logs import Log, Point
from fp8guard.record import Recorder
from fp8guard.record.jsonfiles import Json
from fp8guard.rules import RUN_SIGNALS, TENSOR_SIGNALS, Engine, Frame, RuleSet, Verdict
from fp8guard.rules.tree import can_hold

_FLUSH_EVERY = 4096  # a replay outruns the recorder's thread, which would drop what it cannot queue


class Event(NamedTuple):
    position: int  # among the training-loss points, from 0
    step: int
    rule: str
    action: str
    layers: tuple[str, ...]
    reason: str
    trial: bool = False  # the action is a rollback that a live run would try before it kept it

    @property
    def deed(self) -> str:
        return "try a rollback" if self.trial else self.action

    def to_json(self) -> Json:
        fields = self._asdict()
        return {"index": fields.pop("position"), **fields}


def _event(position: int, step: int, verdict: Verdict, action: str) -> Event:
    trial = action == "rollback" and verdict.needs_trial
    return Event(position, step, verdict.rule, action, verdict.layers, verdict.reason, trial)


@dataclass
class Replay:
    points: int = 0
    restarts: list[int] = field(default_factory=list)
    """The positions at which the step counter went back."""
    events: list[Event] = field(default_factory=list)
    idle_rules: list[str] = field(default_factory=list)
    """Rules that read a signal which the log does not have."""
    notes: list[str] = field(default_factory=list)

    def action_counts(self) -> Counter[str]:
        """On how many points each action would have been taken."""
        return Counter(action for _, action in dict.fromkeys((e.position, e.action) for e in self.events))


class _Judging:
    def __init__(self, log: Log, rules: RuleSet) -> None:
        self._log, self._rules = log, rules
        self._signals = {"step", "nonfinite", *log.columns}
        self.result = Replay()

    def _usable_rules(self) -> RuleSet:
        """A long log need not pay for rules that cannot hold."""
        usable = [rule for rule in self._rules.rules if can_hold(rule.condition, self._signals)]
        return replace(self._rules, rules=tuple(usable))

    def __iter__(self) -> Iterator[tuple[Point, Sequence[Verdict]]]:
        result, engine = self.result, Engine(self._usable_rules(), self._log.tensors)
        for point in self._log:
            step, run, restart, tensors = point
            if restart:
                engine.restart()
                result.restarts.append(result.points)
            verdicts = engine.step(Frame(step, run, tensors))
            position = result.points if "loss" in run else max(result.points - 1, 0)
            for verdict in verdicts:
                result.events += (_event(position, step, verdict, action) for action in verdict.actions)
            result.points += "loss" in run
            yield point, verdicts
        idle_patterns = Engine(self._rules, self._log.tensors).idle() if self._log.tensors else []
        result.idle_rules = [rule.name for rule in self._rules.rules if rule not in engine.rules.rules]
        result.notes += [*self._log.notes, *map(str, self._rules.warnings), *idle_patterns]
        result.notes += [
            f"rule `{rule.name}` reads `{name}`, which the log lacks."
            for rule in self._rules.rules
            for name in sorted(rule.signals - self._signals)
            if name not in RUN_SIGNALS and name not in TENSOR_SIGNALS
        ]
        if len(result.restarts) > max(2, result.points / 4):
            result.notes.append("The step counter keeps going back. Sort the log by step, oldest first.")


def replay(log: Log, rules: RuleSet) -> Replay:
    """The log cannot react, so it goes on as recorded after any action, even a `stop`."""
    judging = _Judging(log, rules)
    for _ in judging:
        pass
    return judging.result


def replay_with_report(log: Log, rules: RuleSet, *, name: str, report: str | os.PathLike[str]) -> Replay:
    """Also write the HTML report, which shows the log under `name` as a run that was only observed."""
    from fp8guard.report import write_report

    judging = _Judging(log, rules)
    with tempfile.TemporaryDirectory() as scratch:
        run_dir, info = Path(scratch, name), {"mode": "observe", "rules": rules.name}
        recorder = Recorder(run_dir, info=info, tensors=log.tensors, warn=judging.result.notes.append)
        try:
            _record(judging, recorder, log)
        finally:
            recorder.close("finished")
        write_report(run_dir, report)
    return judging.result


def _record(judging: _Judging, recorder: Recorder, log: Log) -> None:
    recorder.update(mode="observe", layers=list(dict.fromkeys(layer for layer, _, _ in log.tensors)))
    last, offset = -math.inf, 0
    for count, (point, verdicts) in enumerate(judging, 1):
        # A record hides steps that were taken back, so the runs of one log are laid end to end.
        if point.step + offset <= last:
            offset = int(last) + 1 - point.step
        last = step = point.step + offset
        for verdict in verdicts:
            tensors = ["/".join(filter(None, log.tensors[index])) for index in verdict.tensors]
            for action in verdict.actions:
                event = _event(0, step, verdict, action)
                recorder.event(
                    step,
                    verdict.rule,
                    action,
                    verdict.layers,
                    message=f"step {point.step} [{verdict.rule}] {verdict.reason} -> would {event.deed}",
                    reason=verdict.reason,
                    signals=verdict.signals,
                    trial=event.trial,
                    value=verdict.value,
                    threshold=verdict.threshold,
                    tensors=tensors,
                    applied=False,
                    escalated=verdict.escalated,
                    source="rule",
                )
        recorder.record(step, point.run, point.tensors, incident=bool(verdicts))
        if count % _FLUSH_EVERY == 0 or (point.tensors and count % 64 == 0):
            recorder.flush()
