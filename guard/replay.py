"""Run a rule set over a recorded run, and list what would have fired."""

import itertools
import math
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from fp8guard.incidents.grouping import CLOSE_STEPS
from fp8guard.logs import Log, Point
from fp8guard.record import Recorder
from fp8guard.record.jsonfiles import Json
from fp8guard.rules.catalog import RUN_SIGNALS, TENSOR_SIGNALS
from fp8guard.rules.engine import Engine
from fp8guard.rules.ruleset import RuleSet
from fp8guard.rules.tree import can_hold
from fp8guard.rules.verdict import Frame, Verdict

_FLUSH_EVERY = 4096  # a replay outruns the recorder's thread, which would drop what it cannot queue

_SHORTEST_STRETCH, _LONGEST_STRETCH = 64, 4096  # of points that are judged at once


def _judged(points: Iterator[Point], engine: Engine) -> Iterator[tuple[Point, Sequence[Verdict]]]:
    """Quiet stretches are judged at once. Where they are short that does not pay, and is tried less often."""
    ahead: list[Point] = []
    size, singly = _SHORTEST_STRETCH, 1
    while ahead := ahead + list(itertools.islice(points, max(max(size, singly) - len(ahead), 0))):
        unbroken = itertools.takewhile(lambda point: not point.restart, ahead[:size])
        quiet = engine.step_while_quiet([Frame(each.step, each.run, each.tensors) for each in unbroken])
        yield from zip(ahead[:quiet], itertools.repeat(()))
        if quiet == size:
            size, singly = min(2 * size, _LONGEST_STRETCH), 0
        else:
            size = max(quiet, _SHORTEST_STRETCH)
            singly = 8 if quiet >= _SHORTEST_STRETCH else min(max(2 * singly, 8), _LONGEST_STRETCH // 4)
        for point in ahead[quiet : quiet + singly]:
            if point.restart:
                engine.restart()
            yield point, engine.step(Frame(point.step, point.run, point.tensors))
        del ahead[: quiet + singly]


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
    trial = action == "rollback" and bool(verdict.rollback.trial)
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
        signals = self._signals
        usable = [rule for rule in self._rules.rules if can_hold(rule.condition, signals, signals)]
        return replace(self._rules, rules=tuple(usable))

    def __iter__(self) -> Iterator[tuple[Point, Sequence[Verdict]]]:
        result, engine = self.result, Engine(self._usable_rules(), self._log.tensors)
        for point, verdicts in _judged(iter(self._log), engine):
            step, run, restart, _ = point
            if restart:
                result.restarts.append(result.points)
            for verdict in verdicts:
                position = result.points if "loss" in run else max(result.points - 1, 0)
                result.events += (_event(position, step, verdict, action) for action in verdict.actions)
            result.points += "loss" in run
            yield point, verdicts
        idle_patterns = self._rules.idle_patterns(self._log.tensors) if self._log.tensors else []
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
    """Also write the HTML report, which shows the log under `name`."""
    from fp8guard.report import write_report

    judging = _Judging(log, rules)
    with tempfile.TemporaryDirectory() as scratch:
        run_dir, info = Path(scratch, "run"), {"name": name, "mode": "observe", "rules": rules.name}
        recorder = Recorder(run_dir, info=info, tensors=log.tensors, warn=judging.result.notes.append)
        try:
            transcript = _Transcript(recorder, log)
            for point, verdicts in judging:
                transcript.add(point, verdicts)
            transcript.finish(judging.result, rules)
        finally:
            recorder.close("finished")
        write_report(run_dir, report)
    return judging.result


class _Transcript:
    """Writes a log and its verdicts as a run directory, under the log's own step numbers.

    A record hides steps that were taken back, so each later run of one log is shifted to follow the last.
    """

    def __init__(self, recorder: Recorder, log: Log) -> None:
        self._recorder, self._tensors = recorder, log.tensors
        self._waiting: Point | None = None  # more may come for its step
        self._points = self._rows = self._shift = 0
        self._fired: int | None = None  # the latest point with a verdict, until its incident is over
        self._marked = False
        self._restarts: list[tuple[int, int]] = []  # the shifted step at which a run begins, and its shift
        self._steps: tuple[int, int] | None = None
        recorder.update(mode="observe")

    def add(self, point: Point, verdicts: Sequence[Verdict]) -> None:
        last = self._waiting
        again = last is not None and (point.restart or point.step + self._shift < last.step)
        if last is not None and again:
            self._shift = max(0, last.step + 1 - point.step)
            self._restarts.append((point.step + self._shift, self._shift))
        self._steps = (point.step if self._steps is None else self._steps[0], point.step)
        point = point._replace(step=point.step + self._shift)
        if last is not None and last.step == point.step:
            point = _joined(last, point)
        elif last is not None:
            self._write(last)
        self._waiting, self._marked = point, self._marked or bool(verdicts)
        if last is None or again:
            self._fired = None
            self._line(point.step, None, None, kind="start")
        for verdict in verdicts:
            self._fired = self._points
            self._journal(point.step, verdict)
        if self._fired is not None and self._points >= self._fired + CLOSE_STEPS:
            self._fired = None
            self._line(point.step, None, None, kind="recovered")
        self._points += 1

    def finish(self, result: Replay, rules: RuleSet) -> None:
        if self._waiting is not None:
            self._write(self._waiting)
            self._line(self._waiting.step, None, None, kind="close")
        counts = {"points": result.points, "rules": len(rules.rules), "steps": self._steps or (0, 0)}
        remarks = {"idle_rules": result.idle_rules, "notes": result.notes, "restarts": self._restarts}
        self._recorder.update(replay=counts | remarks)

    def _write(self, point: Point) -> None:
        self._recorder.record(point.step, point.run, point.tensors, incident=self._marked)
        self._rows, self._marked = self._rows + 1, False
        if self._rows % _FLUSH_EVERY == 0 or (point.tensors and self._rows % 64 == 0):
            self._recorder.flush()

    def _line(self, step: int, rule: str | None, action: str | None, **fields: Any) -> None:
        self._recorder.event(step, rule, action, point=self._points, shift=self._shift, **fields)

    def _journal(self, step: int, verdict: Verdict) -> None:
        named = (self._tensors[index] for index in verdict.tensors)
        tensors = ["/".join(filter(None, (layer, part, kind))) for layer, kind, part in named]
        for action in verdict.actions:
            event = _event(0, step - self._shift, verdict, action)
            self._line(
                step,
                verdict.rule,
                action,
                layers=verdict.layers,
                message=f"step {event.step} [{verdict.rule}] {verdict.reason} -> would {event.deed}",
                reason=verdict.reason,
                signals=verdict.signals,
                subject=verdict.subject or "",
                cooldown=verdict.cooldown,
                trial=event.trial,
                value=verdict.value,
                threshold=verdict.threshold,
                tensors=tensors,
                applied=False,
                escalated=verdict.escalated,
                source="rule",
            )


def _joined(first: Point, second: Point) -> Point:
    """Two points of one step. The worse loss stays, so that no peak is lost."""
    run = {**first.run, **second.run}
    if "loss" in first.run and (math.isnan(first.run["loss"]) or first.run["loss"] > run["loss"]):
        run["loss"] = first.run["loss"]
    return second._replace(run=run)
