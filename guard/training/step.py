"""One training step: measure, agree, judge, resolve, act, record.

A step that is judged late is measured and launched at once, and goes through the rest when it is settled.
"""

import dataclasses
import math
import threading
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fp8guard.rules.catalog import ACTIONS
from fp8guard.training.actions.executor import Executor
from fp8guard.training.actions.planner import Late, Planner
from fp8guard.training.callbacks import Callback, LossClosure, Step
from fp8guard.training.checkpoint.restore_points import RestorePoints
from fp8guard.training.commands import Commands
from fp8guard.training.consensus.reduce import Consensus, Sent, SharedMetrics
from fp8guard.training.control import ControlMessages
from fp8guard.training.decide.judge import Judge
from fp8guard.training.decision import Decision, LateDecision, resolve
from fp8guard.training.flags import Flag, Flags
from fp8guard.training.measure.collector import Collector, Measurement
from fp8guard.training.measure.probe import Probe
from fp8guard.training.optim.update import Update
from fp8guard.training.progress import Progress
from fp8guard.training.recording.steps import StepRecorder
from fp8guard.training.state.data_loader import DataCursor
from fp8guard.training.update_queue import QueuedStep, UpdateQueue
from fp8guard.training.waiting import Waiting

# Once the next step's passes have begun, these wait for its end.
_CHANGES = frozenset(ACTIONS) - {"alert", "skip"}


@dataclass(frozen=True)
class OpenStep:
    """A step between `decide` and `finish`."""

    decision: Decision
    step: Step
    shared: SharedMetrics
    seconds: float  # that the guard has taken so far


@dataclass(frozen=True)
class LateStep:
    """A step whose update is queued, and which is yet to be judged."""

    decision: Decision
    launch: QueuedStep
    batches: tuple[int, ...]
    seconds: float
    thread: int = dataclasses.field(default_factory=threading.get_ident)
    autograd_nodes: int = dataclasses.field(default_factory=torch._C._autograd._get_sequence_nr)


@dataclass(kw_only=True, eq=False)
class StepRunner:
    progress: Progress
    cursor: DataCursor
    collector: Collector
    probe: Probe
    consensus: Consensus
    judge: Judge
    planner: Planner
    executor: Executor
    update: Update
    commands: Commands
    recorder: StepRecorder
    callbacks: Callback
    waiting: Waiting
    queue: UpdateQueue
    restore_points: RestorePoints
    intact: bool = True  # False during a step, and so for good once one has failed half-way
    _late: LateStep | None = None
    _messages: ControlMessages | None = None  # until a step waits
    _read: bool = False  # the last decision, before this step

    def begin(self, loss: Any, grad_norm: Any, replay: LossClosure | None) -> OpenStep | LateStep:
        self.update.require_control()
        self.settle(_CHANGES)
        self.progress.end_step()  # the last one may have been interrupted
        started, number, self.intact = time.perf_counter(), self.progress.step, False
        self.callbacks.pre_step()
        measurement = self.collector.collect(loss, grad_norm)
        self.consensus.collect(measurement.transfer)
        self._messages = self._messages or self.commands.messages()
        own = {Flag.HAS_REPLAY: replay is not None, Flag.HAS_MESSAGES: bool(self._messages)}
        owed, read, self._read = bool(self.planner.postponed), self._read, False
        waits, flags = self.waiting.decide(number, own, self.callbacks, owed=owed, read=read)
        if not waits:
            return self._launch(self.collector.timed(measurement), flags, started)
        before = time.perf_counter()
        measurement.transfer.run()
        started += time.perf_counter() - before  # on a GPU, that is mostly the backward pass finishing
        measurement = self.collector.timed(measurement)
        return self._decide(measurement, flags, tuple(self.cursor.drawn), started, replay=replay)

    def _launch(self, measurement: Measurement, flags: Flags, started: float) -> LateStep:
        number, batches, device = self.progress.step, tuple(self.cursor.drawn), self.waiting.device
        assert device is not None
        flags = {**flags, **self.callbacks.flags(), Flag.SNAPSHOT_DUE: self.restore_points.due_next}
        launch = self.queue.send(number, measurement, flags, device)
        before = time.perf_counter()
        self.queue.run_update(launch)
        started += time.perf_counter() - before
        self.callbacks.post_launch(flags)
        decision = LateDecision(number, lambda: self._on_read(launch))
        self._late = LateStep(decision, launch, batches, time.perf_counter() - started)
        self.progress.unjudged, self.intact = 1, True
        return self._late

    def settle(self, postpones: Collection[str] = ()) -> Step | None:
        """Collective. Judge the step that has been launched, if there is one."""
        if (late := self._late) is None:
            return None
        launch, limits = late.launch, Late(late.launch.wait(), postpones)
        self._late, self.intact, started = None, False, time.perf_counter() - late.seconds
        self.progress.unjudged = 0
        step, decision = self.finish(
            self._decide(launch.measurement, launch.sent, late.batches, started, late=limits)
        )
        resolve(late.decision, decision)
        return step

    def settle_alone(self) -> None:
        """For a caller that the other ranks may not follow, or that may come between two passes.

        A `stop` is left to the next step, which can raise it.
        """
        late = self._late
        if late is None or not self.queue.alone or late.thread != threading.get_ident():
            return
        # A graph's replay makes no autograd nodes.
        idle = late.autograd_nodes == torch._C._autograd._get_sequence_nr() and not self.update.is_graphed
        self.settle({"stop"} if idle and not self.cursor.drawn else _CHANGES)

    def preview(self) -> Decision | None:
        """Of the step that has been launched, if there is one."""
        return None if self._late is None else self.queue.preview(self._late.launch)

    def _on_read(self, launch: QueuedStep) -> Decision:
        self._read = True
        if self._late is not None and self._late.launch is launch:
            self.settle_alone()
        return self.queue.preview(launch)

    def watched(self, decision: Decision) -> Decision:
        """A decision that has been made, such that the guard notices when it is read."""
        if self.queue.alone or self.waiting.reason is not None:
            return decision

        def on_read() -> Decision:
            self._read |= self.progress.step + self.progress.unjudged == decision.step + 1
            return decision

        return LateDecision(decision.step, on_read)

    def _decide(
        self,
        measurement: Measurement,
        exchange: Flags | Sent,
        batches: tuple[int, ...],
        started: float,
        *,
        replay: LossClosure | None = None,
        late: Late | None = None,
    ) -> OpenStep:
        number, may_wait = self.progress.step, late is None or self.queue.mode.enforcing
        local = self.collector.read(measurement, self.consensus.tensor_signals(), may_wait=may_wait)
        verdicts, troubled = self.judge.judge_tensors(number, local, self.planner.postponed)
        messages = None
        if not isinstance(exchange, Sent):
            flags = {**exchange, **self.callbacks.flags()}
            exchange = self.consensus.send(local, verdicts, flags, troubled=troubled)
            messages, self._messages = self._messages, None
        held = None if late is None else late.held
        shared = self.consensus.receive(exchange, local, verdicts, messages, troubled=troubled, held=held)
        self.callbacks.post_exchange(shared.run)

        replay = replay if shared.votes.all(Flag.HAS_REPLAY) else None
        if probed := self.probe.measure(number, replay):
            shared = dataclasses.replace(shared, run={**probed, **shared.run})
        judged = self.judge.judge_run(number, local, shared, replay)
        step = self.planner.plan(judged, local.numerics, replay, late)
        step = dataclasses.replace(step, batches=batches) if batches else step
        self.commands.before_update(shared.messages, replay)
        self.callbacks.post_decision(step)

        if step.plan:
            plan = self.executor.announce_step(step, judged.finding, shared.first_bad_layer)
            step = dataclasses.replace(step, plan=plan)
            self.executor.before_update(plan)
        factor = self.update.prepare(step, shared.norms, local.run.get("grad_norm", math.nan))
        if not step.dropped and factor != step.run["lr_factor"]:  # its own actions may have cut the rate
            step = dataclasses.replace(step, run={**step.run, "lr_factor": factor})
        return OpenStep(_decision(step, step.run), step, shared, time.perf_counter() - started)

    def finish(self, current: OpenStep) -> tuple[Step, Decision]:
        started, step, run = time.perf_counter(), current.step, current.step.run
        tokens, rate = run.get("tokens", 0.0), run.get("lr", 0.0) * run["lr_factor"]
        self.progress.count(updated=step.updated, tokens=tokens, rate=rate, would_drop=step.would_drop)
        self.callbacks.post_update(step)
        self.executor.after_update(step.plan)
        if current.shared.messages is not None:
            step = dataclasses.replace(step, commanded=self.commands.apply(current.shared.messages))
        self.callbacks.on_step_end(step)

        seconds = current.seconds + time.perf_counter() - started
        self.collector.log("guard_seconds", seconds)
        signals = {**run, "guard_seconds": seconds}
        self.recorder.record(step, signals, current.shared.by_rank)
        self.progress.end_step()
        self.intact = True
        return step, _decision(step, signals)


def _decision(step: Step, signals: Mapping[str, float]) -> Decision:
    return Decision(step.number, step.updated, step.actions, step.proposed, step.cause, dict(signals))
