"""One training step: measure, agree, judge, act, record."""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

from fp8guard.auditing.live import LiveAudits
from fp8guard.training.actions.bad_batches import BadBatches
from fp8guard.training.actions.executor import Executor
from fp8guard.training.actions.planner import Planner
from fp8guard.training.actions.precision import Precision
from fp8guard.training.checkpoint.restore_points import RestorePoints
from fp8guard.training.commands import Commands
from fp8guard.training.consensus.reduce import Consensus
from fp8guard.training.control import Control
from fp8guard.training.decide.baseline import Baseline
from fp8guard.training.decide.judge import Judge
from fp8guard.training.decide.trials import Trials
from fp8guard.training.decision import Decision
from fp8guard.training.lifecycle import Shutdown
from fp8guard.training.measure.collector import Collector
from fp8guard.training.measure.sampling import Sampling
from fp8guard.training.mode import Mode
from fp8guard.training.optim.update import Update
from fp8guard.training.progress import Progress
from fp8guard.training.recording.result import StepResult
from fp8guard.training.recording.steps import StepRecorder
from fp8guard.training.rerun.runner import LossClosure, StepRandomness
from fp8guard.training.state.data_loader import DataCursor


@dataclass(frozen=True)
class OpenStep:
    """A step between `decide` and `finish`."""

    decision: Decision
    result: StepResult
    lr_factor: float
    seconds: float  # that the guard has taken so far


@dataclass(kw_only=True, eq=False)
class StepRunner:
    progress: Progress
    mode: Mode
    cursor: DataCursor
    control: Control
    collector: Collector
    sampling: Sampling
    consensus: Consensus
    judge: Judge
    baseline: Baseline
    trials: Trials
    randomness: StepRandomness
    planner: Planner
    executor: Executor
    bad_batches: BadBatches
    precision: Precision
    update: Update
    commands: Commands
    audits: LiveAudits
    restore_points: RestorePoints
    recorder: StepRecorder
    shutdown: Shutdown
    intact: bool = True  # False during a step, and so for good once one has failed half-way

    def decide(self, loss: Any, grad_norm: Any, replay: LossClosure | None) -> OpenStep:
        self.update.require_control()
        self.progress.end_step()  # the last one may have been interrupted
        started, step, self.intact = time.perf_counter(), self.progress.step, False
        self.restore_points.before_measuring()
        local = self.collector.collect(loss, grad_norm, self.consensus.tensor_signals())
        verdicts, flags = self.judge.judge_tensors(step, local)
        flags |= {"replay": replay is not None} | self.restore_points.flags() | self.shutdown.flags()
        shared = self.consensus.reduce(local, verdicts, self.control.messages(), flags)
        if shared.flags["replay"] < shared.size:
            replay = None
        self.restore_points.after_agreeing(shared.run)
        judgement = self.judge.judge_run(step, local, shared, replay)
        plan = self.planner.from_rules(step, judgement, replay) if judgement.verdicts else []
        self.audits.run_commands(shared.messages, replay)
        self.consensus.end_step(shared)
        result = self._announce(StepResult(step, local, shared, judgement, plan))
        self.executor.before_update(result.plan)
        factor = 1.0
        if not result.dropped:
            factor = self.update.prepare(step, judgement.run, scaler_skips=bool(shared.flags["scaler_skips"]))
        decision = result.decision(result.signals(lr_factor=factor))
        return OpenStep(decision, result, factor, time.perf_counter() - started - local.waited)

    def _announce(self, result: StepResult) -> StepResult:
        drawn, corrupt = self.cursor.drawn, bool(result.shared.run["corrupt_state"])
        cause = "weights" if result.judgement.trial.on_snapshot else result.cause  # the batch is not to blame
        self.bad_batches.note(
            drawn, troubled=result.troubled, dropped=result.dropped, corrupt=corrupt, cause=cause
        )
        if not result.plan:
            return result
        self.precision.note_switches(result.plan, healthy=not result.judgement.troubled)
        fields = result.journal_fields(batch=drawn[0] if drawn else self.progress.position.data_steps)
        plan = [self.executor.announce(each, **fields, batches=list(drawn) or None) for each in result.plan]
        return dataclasses.replace(result, plan=plan)

    def finish(self, current: OpenStep) -> Decision:
        started, result = time.perf_counter(), current.result
        shared, healthy = result.shared, not result.troubled
        self.update.clear_up(dropped=result.dropped, scaler_skips=bool(shared.flags["scaler_skips"]))
        self.judge.commit(result.judgement, would_drop=result.would_drop)
        self.cursor.end_step(updated=result.updated)
        tokens, rate = shared.run.get("tokens", 0.0), shared.run.get("lr", 0.0) * current.lr_factor
        self.progress.count(updated=result.updated, tokens=tokens, rate=rate, would_drop=result.would_drop)
        self.restore_points.follow(shared.flags, healthy=healthy, corrupt=bool(shared.run["corrupt_state"]))

        self.executor.after_update(result.plan)
        self.precision.end_due_fallbacks(applied=self.mode.enforcing)
        if shared.messages is not None:
            result = dataclasses.replace(result, plan=[*result.plan, *self.commands.apply(shared.messages)])

        self.sampling.plan_next(result.local.numerics, healthy=healthy)
        self.randomness.begin_step(reruns_used=bool(shared.flags["replay"]))
        self.restore_points.save(shared.flags, self.baseline.loss)
        seconds = current.seconds + time.perf_counter() - started
        self.collector.log("guard_seconds", seconds)
        signals = {**result.signals(lr_factor=current.lr_factor), "guard_seconds": seconds}
        self.recorder.record(result, signals)
        self.progress.end_step()
        self.intact = True
        self.shutdown.after_step(result)
        self.trials.begin_step(enforcing=self.mode.enforcing)
        return dataclasses.replace(result.decision(signals), updated=current.decision.updated)
