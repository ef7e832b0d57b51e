"""One training step from its judgement to its record, and the ways in which a run ends."""

import dataclasses
import time
from typing import Any

import torch

from fp8guard.errors import TrainingStopped
from fp8guard.training.decision import Decision
from fp8guard.training.judge import Judge, Judgement
from fp8guard.training.operator import follow_news
from fp8guard.training.parts import Parts
from fp8guard.training.planner import DROPPING, Intervention
from fp8guard.training.ranks import RankLost
from fp8guard.training.reruns import Replay

_RECOVERED_AFTER = 8  # healthy steps


@dataclasses.dataclass
class OpenStep:
    """A step between `decide` and `finish`."""

    decision: Decision
    judgement: Judgement
    dropped: bool
    seconds: float


class Stepper:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._judge = Judge(parts)
        self.open: OpenStep | None = None
        self.closed = False
        self.intact = True  # False once a step has failed half-way
        self._calm: int | None = None  # healthy steps since an incident, until it counts as over
        self._stopped = False

    def decide(self, loss: Any, grad_norm: Any, replay: Replay | None) -> OpenStep:
        started, parts = time.perf_counter(), self._parts
        progress = parts.rollbacks.progress
        step, self.intact = progress.step, False
        judgement = self._judge.judge(step, loss, grad_norm, replay)
        proposed = tuple(dict.fromkeys(each.action for each in judgement.plan))
        actions = proposed if parts.enforcing else ()
        dropped = not DROPPING.isdisjoint(actions)
        run, drawn = judgement.agreement.run, parts.feed.drawn
        cause = judgement.finding.cause if judgement.finding else None
        parts.rollbacks.suspects.note(
            drawn,
            troubled=judgement.troubled,
            dropped=dropped,
            corrupt=bool(run["corrupt_state"]),
            cause=cause,
        )
        for intervention in judgement.plan:
            fields = judgement.journal_fields(batch=drawn[0] if drawn else progress.data_steps)
            parts.remedies.announce(intervention, **fields, batches=list(drawn) or None)
        parts.remedies.before_update(judgement.plan, step)
        if parts.enforcing and not dropped and (cut := parts.rate.lower(step, run.get("lr", 0.0))) != 1:
            run["lr_factor"] = cut
        if not dropped:
            parts.optimization.clip(run.get("grad_norm"))
            if parts.enforcing and judgement.reading.scaler_skips and parts.options.clip_grad_norm:
                # The scaler looked only at its optimizers' gradients, and clipping has spread the NaN.
                parts.optimization.share_overflow()
        updated = not dropped and not judgement.reading.scaler_skips
        decision = Decision(step, updated, actions, proposed, cause, run)
        self.open = OpenStep(decision, judgement, dropped, time.perf_counter() - started - parts.meter.waited)
        return self.open

    def finish(self, current: OpenStep) -> Decision:
        started, parts, self.open = time.perf_counter(), self._parts, None
        decision, judgement = current.decision, current.judgement
        step, agreement, plan = decision.step, judgement.agreement, judgement.plan
        self._count(current)
        if current.dropped or (parts.enforcing and judgement.reading.scaler_skips):
            parts.optimization.drop_stray_gradients()
        parts.remedies.after_update(plan, step)
        parts.remedies.end_stays(step, applied=parts.enforcing)
        if commanded := follow_news(parts, agreement.news, step) if agreement.news else []:
            added = tuple(each.action for each in commanded)
            actions, proposed = decision.actions + added, decision.proposed + added
            decision = dataclasses.replace(decision, actions=actions, proposed=proposed)
            plan = plan + commanded
        self._prepare_next(judgement)
        self._save(judgement)
        agreement.run["guard_seconds"] = current.seconds + time.perf_counter() - started
        self._record(judgement, plan)
        parts.announcer.step, self.intact = step + 1, True
        if agreement.flags["sigterm"]:
            self._obey_sigterm()
        self._stop_if_asked(plan, step)
        return decision

    def _count(self, current: OpenStep) -> None:
        parts, judgement = self._parts, current.judgement
        agreement, progress = judgement.agreement, parts.rollbacks.progress
        parts.engine.commit(not DROPPING.isdisjoint(current.decision.proposed))
        parts.feed.end_step()
        progress.step += 1
        progress.data_steps += 1
        if not current.dropped and not agreement.flags["scaler_skips"]:
            progress.updates += 1
            progress.tokens += agreement.run.get("tokens", 0.0)
        healthy, corrupt = not judgement.troubled, bool(agreement.run["corrupt_state"])
        if healthy:
            parts.diagnosis.baseline.add(agreement.run)
        parts.snapshots.follow(healthy=healthy, corrupt=corrupt)
        all_ready = agreement.flags["saved"] == parts.ranks.size
        parts.checkpoints.follow(healthy=healthy, corrupt=corrupt, all_ready=all_ready)

    def _prepare_next(self, judgement: Judgement) -> None:
        parts = self._parts
        # With no amax on every step, nothing points at the culprit: look everywhere, once.
        search = judgement.troubled and self._calm != 0 and "scale" not in judgement.reading.numerics.signals
        returning = parts.remedies.probation.due(parts.rollbacks.progress.step)  # measured for new scales
        parts.watch.plan(parts.engine.watched().tolist(), returning, sweep=search or parts.checks.wants_sweep)
        parts.reruns.randomness.begin_step(reruns_used=bool(judgement.agreement.flags["replay"]))

    def _save(self, judgement: Judgement) -> None:
        parts, progress = self._parts, self._parts.rollbacks.progress
        if judgement.agreement.flags["snapshot"] == parts.ranks.size and not judgement.troubled:
            progress.loss = parts.diagnosis.baseline.loss()
            parts.snapshots.take(progress)
        parts.checkpoints.end_step(progress)

    def _record(self, judgement: Judgement, plan: list[Intervention]) -> None:
        parts, agreement, numerics = self._parts, judgement.agreement, judgement.reading.numerics
        if any(each.source == "rule" and each.action not in ("alert", "checkpoint", "fp8") for each in plan):
            self._calm = 0
        elif self._calm is not None:
            self._calm = 0 if judgement.troubled else self._calm + 1
            if self._calm == _RECOVERED_AFTER:
                self._calm = None
                parts.announcer.note(
                    "recovered", f"{_RECOVERED_AFTER} healthy steps have followed", quiet=True
                )
        if parts.recorder is not None:
            step, signals = parts.rollbacks.progress.step - 1, parts.roster.to_record(numerics.signals)
            parts.recorder.record(step, agreement.run, signals, incident=bool(plan), ranks=agreement.by_rank)
            parts.publish_progress(numerics.recipe)

    def _obey_sigterm(self) -> None:
        """Every rank, whichever was sent the signal."""
        parts = self._parts
        parts.sigterm.hold()
        parts.checkpoints.save_last(parts.rollbacks.progress, "SIGTERM")
        if parts.sigterm.fatal:
            self._shut("stopped")
        parts.sigterm.pass_on()

    def _stop_if_asked(self, plan: list[Intervention], step: int) -> None:
        parts = self._parts
        if stop := next((each for each in plan if each.action == "stop" and each.applied), None):
            self._stopped = True
            if parts.recorder is not None:
                parts.recorder.save_evidence(step)
            parts.checkpoints.save_last(parts.rollbacks.progress, "stopped")
            why = "; ".join(filter(None, (stop.verdict.reason, stop.instead_of)))
            raise TrainingStopped(
                f"Stopped at step {step} by {stop.verdict.rule}: {why}. "
                f"`fp8guard explain {parts.run_dir}` shows the evidence."
            )

    def close(self, *, failed: bool, in_unison: bool) -> None:
        """Only when all ranks are known to be closing, `in_unison`, can they save once more."""
        if self.closed:
            return
        parts = self._parts
        try:
            if in_unison and self.intact:
                self._save_at_close()
        finally:
            self._shut("stopped" if self._stopped else "failed" if failed else "finished")
        if parts.sigterm.received:
            parts.sigterm.pass_on()

    def _save_at_close(self) -> None:
        parts = self._parts
        if parts.sigterm.received:
            parts.sigterm.hold()
        if parts.ranks.size > 1 and not torch.distributed.is_initialized():
            if parts.checkpoints.every:
                parts.announcer.warn("the last steps are not saved: close the guard before the process group")
            return
        try:
            with parts.feed.taken_back():
                parts.checkpoints.save_last(parts.rollbacks.progress, "end of the run")
        except RankLost:
            parts.announcer.warn("the last steps are not saved, because another rank has already gone")

    def _shut(self, status: str) -> None:
        parts, self.closed = self._parts, True
        self._judge.close()
        parts.checkpoints.close()
        parts.announcer.note("close", f"{status} after {parts.rollbacks.progress.step} steps", quiet=True)
        parts.close(status)
