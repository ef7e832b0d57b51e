"""The stages of a training step: measure, agree, judge, resolve, act, record."""

import dataclasses
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fp8guard.training.actions.executor import Executor
from fp8guard.training.actions.planner import Late, Planner
from fp8guard.training.callbacks import Callback, LossClosure, Step
from fp8guard.training.commands import Commands
from fp8guard.training.consensus.reduce import Consensus, SharedMetrics
from fp8guard.training.consensus.signal_row import Sent
from fp8guard.training.control import ControlMessages
from fp8guard.training.decide.judge import Judge
from fp8guard.training.decision import Decision
from fp8guard.training.flags import Flag, Flags
from fp8guard.training.measure.collector import Collector, Measurement
from fp8guard.training.measure.probe import Probe
from fp8guard.training.optim.update import Update
from fp8guard.training.progress import Progress
from fp8guard.training.recording.steps import StepRecorder


@dataclass(frozen=True)
class OpenStep:
    """A step between `decide` and `finish`."""

    decision: Decision
    step: Step
    shared: SharedMetrics
    seconds: float  # that the guard has taken so far


@dataclass(kw_only=True, eq=False)
class StepRunner:
    progress: Progress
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
    intact: bool = True  # False during a step, and so for good once one has failed half-way
    _messages: ControlMessages | None = None  # until a step waits

    def measure(self, loss: Any, grad_norm: Any, replay: LossClosure | None) -> tuple[Measurement, Flags]:
        """Queue the step's readings, and say what it has that needs them at once."""
        self.progress.end_step()  # the last one may have been interrupted
        self.intact = False
        self.callbacks.pre_step()
        measurement = self.collector.collect(loss, grad_norm)
        self.consensus.collect(measurement.transfer)
        self._messages = self._messages or self.commands.messages()
        return measurement, {Flag.HAS_REPLAY: replay is not None, Flag.HAS_MESSAGES: bool(self._messages)}

    def decide(
        self,
        measurement: Measurement,
        exchange: Flags | Sent,
        batches: tuple[int, ...],
        started: float,
        *,
        replay: LossClosure | None = None,
        late: Late | None = None,
    ) -> OpenStep:
        """Collective, once the readings have arrived. A `late` step has sent its part of the `exchange`."""
        number, may_wait = self.progress.step, late is None or self.planner.mode.enforcing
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
