"""The object that `fp8guard.attach` returns."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

from fp8guard.errors import GuardError, TrainingStopped
from fp8guard.rules import TENSOR_SIGNALS
from fp8guard.training import bookkeeping
from fp8guard.training.decision import Decision
from fp8guard.training.judge import Judge, Judgement
from fp8guard.training.operator import follow_news
from fp8guard.training.options import OptionError
from fp8guard.training.parts import Parts
from fp8guard.training.planner import DROPPING, Intervention
from fp8guard.training.reruns import Replay
from fp8guard.training.state import Snapshot

_MEASURED = frozenset({"step", "loss", "grad_norm", "nonfinite", "corrupt_state", "cause", *TENSOR_SIGNALS})
_RECOVERED_AFTER = 8  # healthy steps


@dataclasses.dataclass
class _Open:
    """A step between `decide` and `finish`."""

    decision: Decision
    judgement: Judgement
    dropped: bool
    seconds: float


class Guard:
    """Watches one training run. With several ranks, every rank makes the same calls in the same order."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._judge = Judge(parts)
        self._open: _Open | None = None
        self._by_hand: Snapshot | None = None
        self._calm: int | None = None  # healthy steps since an incident, until it counts as over
        self._stopped = self._closed = False

    @property
    def run_dir(self) -> Path:
        return self._parts.run_dir

    @property
    def steps(self) -> int:
        """Steps finished so far, which is the number of the next. A rollback never turns it back."""
        return self._parts.rollbacks.progress.step

    @property
    def bf16_layers(self) -> list[str]:
        """The layers that the guard now runs outside FP8."""
        return list(self._parts.remedies.probation.stays)

    def observe(self, loss: Any, tokens: Any = None) -> None:
        """Count one micro-batch. The step's loss is their mean, weighted by `tokens` if all give it."""
        self._require_attached()
        self._parts.meter.observe(loss, tokens)

    def log(self, **values: Any) -> None:
        """Give the next step signals of your own, such as `val_loss`."""
        self._require_attached()
        if taken := sorted(_MEASURED & values.keys()):
            raise OptionError(f"The guard measures {taken[0]!r} itself. Log yours under another name.")
        for name, value in values.items():
            self._parts.meter.log(name, value)

    def step(self, loss: Any = None, replay: Replay | None = None) -> Decision:
        """After the backward pass: judge the step, then clip, update, schedule and zero the gradients.

        `replay` recomputes and returns this step's loss. It is called only to find an incident's cause.
        """
        self.decide(loss, replay=replay)
        assert self._open is not None
        try:
            if not self._open.dropped:
                self._parts.optimization.update()
            self._parts.rate.restore()
            self._parts.optimization.advance()
        except BaseException:
            self._parts.rate.restore()
            self._open = None
            raise
        return self._finish()

    def decide(self, loss: Any = None, grad_norm: Any = None, *, replay: Replay | None = None) -> Decision:
        """The first half of `step`: unscale, judge and clip. Update if `.updated`, then call `finish`."""
        started = time.perf_counter()
        self._require_attached()
        if self._open is not None:
            raise GuardError(f"Step {self.steps} was decided but not finished. Call guard.finish(decision).")
        if replay is not None and not callable(replay):
            raise OptionError(
                f"replay must be a function that returns the loss, not a {type(replay).__name__}."
            )
        parts, step = self._parts, self.steps
        judgement = self._judge.judge(step, loss, grad_norm, replay)
        for intervention in judgement.plan:
            parts.remedies.announce(intervention, **judgement.journal_fields(batch=step))
        proposed = tuple(dict.fromkeys(each.action for each in judgement.plan))
        actions = proposed if parts.enforcing else ()
        dropped = not DROPPING.isdisjoint(actions)
        run = judgement.agreement.run
        parts.remedies.before_update(judgement.plan, step)
        if parts.enforcing and not dropped and (cut := parts.rate.lower(step, run.get("lr", 0.0))) != 1:
            run["lr_factor"] = cut
        if not dropped:
            parts.optimization.clip()
        updated = not dropped and not judgement.reading.scaler_skips
        cause = judgement.finding.cause if judgement.finding else None
        decision = Decision(step, updated, actions, proposed, cause, run)
        self._open = _Open(decision, judgement, dropped, time.perf_counter() - started - parts.meter.waited)
        return decision

    def finish(self, decision: Decision) -> Decision:
        """The second half of `step`, after your own update and schedule. May raise `TrainingStopped`.

        Returns the decision with any operator command added.
        """
        self._require_attached()
        if self._open is None or decision is not self._open.decision:
            raise GuardError("guard.finish takes the decision that the last guard.decide returned, once.")
        self._parts.rate.restore()
        if self._open.dropped:
            self._parts.optimization.zero_gradients()
        return self._finish()

    def _finish(self) -> Decision:
        started = time.perf_counter()
        assert self._open is not None
        parts, current, self._open = self._parts, self._open, None
        decision, judgement = current.decision, current.judgement
        step, agreement, plan = decision.step, judgement.agreement, judgement.plan
        parts.engine.commit(not DROPPING.isdisjoint(decision.proposed))
        progress = parts.rollbacks.progress
        progress.step = step + 1
        if not current.dropped and not agreement.flags["scaler_skips"]:
            progress.updates += 1
            progress.tokens += agreement.run.get("tokens", 0.0)
        if not judgement.troubled:
            parts.diagnosis.baseline.add(agreement.run)
        parts.snapshots.follow(healthy=not judgement.troubled, corrupt=bool(agreement.run["corrupt_state"]))
        parts.remedies.after_update(plan, step)
        parts.remedies.end_stays(step, applied=parts.enforcing)
        if commanded := follow_news(parts, agreement.news, step) if agreement.news else []:
            added = tuple(each.action for each in commanded)
            actions, proposed = decision.actions + added, decision.proposed + added
            decision, plan = (
                dataclasses.replace(decision, actions=actions, proposed=proposed),
                plan + commanded,
            )
        if agreement.flags["snapshot"] == parts.ranks.size and not judgement.troubled:
            self._take_snapshot()
        self._prepare_next(judgement)
        agreement.run["guard_seconds"] = current.seconds + time.perf_counter() - started
        self._record(judgement, plan)
        parts.announcer.step = step + 1
        self._stop_if_asked(plan, step)
        return decision

    def _take_snapshot(self) -> None:
        parts = self._parts
        parts.rollbacks.progress.loss = parts.diagnosis.baseline.loss()
        parts.snapshots.take(parts.rollbacks.progress)

    def _prepare_next(self, judgement: Judgement) -> None:
        parts = self._parts
        # With no amax on every step, nothing points at the culprit: look everywhere, once.
        search = judgement.troubled and self._calm != 0 and "scale" not in judgement.reading.numerics.signals
        returning = parts.remedies.probation.due(self.steps)  # measure them for their new scales
        parts.watch.plan(parts.engine.watched().tolist(), returning, sweep=search or parts.checks.wants_sweep)
        parts.reruns.randomness.begin_step(reruns_used=bool(judgement.agreement.flags["replay"]))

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
            step, incident = self.steps - 1, bool(plan)
            parts.recorder.record(
                step, agreement.run, numerics.signals, incident=incident, ranks=agreement.by_rank
            )
            parts.publish_progress(numerics.recipe)

    def _stop_if_asked(self, plan: list[Intervention], step: int) -> None:
        if stop := next((each for each in plan if each.action == "stop" and each.applied), None):
            self._stopped = True
            if self._parts.recorder is not None:
                self._parts.recorder.save_evidence(step)
            why = "; ".join(filter(None, (stop.verdict.reason, stop.instead_of)))
            raise TrainingStopped(
                f"Stopped at step {step} by {stop.verdict.rule}: {why}. "
                f"`fp8guard explain {self.run_dir}` shows the evidence."
            )

    def snapshot(self) -> None:
        """Keep the present state for `rollback()`, in a buffer of its own."""
        self._require_between_steps()
        self._by_hand = self._by_hand or Snapshot()
        self._parts.state.capture(self._by_hand, self._parts.rollbacks.progress)
        self._by_hand.host.guard_sources()

    def rollback(self) -> None:
        """Restore the last `snapshot()`, or else the newest trusted one. Uses no budget, never escalates."""
        self._require_between_steps()
        parts = self._parts
        snapshot = self._by_hand or next(reversed(parts.snapshots.trusted), None)
        if snapshot is None:
            raise GuardError(
                "There is nothing to roll back to: call guard.snapshot() first, or train for longer."
            )
        destination = parts.rollbacks.to(snapshot)
        message = f"called by hand -> rollback to step {snapshot.progress.step}"
        parts.announcer.act(
            "manual", "rollback", (), message, applied=True, source="user", **destination.losses
        )
        parts.rollbacks.go(destination, by_rule=False)
        parts.engine.rolled_back()
        parts.meter.forget()
        parts.reruns.randomness.begin_step(reruns_used=False)

    @contextlib.contextmanager
    def bf16(self) -> Iterator[None]:
        """Run the whole model outside FP8, for an evaluation. The FP8 state is left as it was."""
        self._require_attached()
        with self._parts.watch.outside_fp8(self._parts.watch.layers):
            yield

    def state_dict(self) -> dict[str, Any]:
        """The guard's own state and the FP8 scales, for a checkpoint that you write yourself."""
        self._require_between_steps()
        return bookkeeping.save(self._parts, with_fp8=True)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._require_between_steps()
        bookkeeping.load(self._parts, state)
        self._by_hand = None

    def close(self) -> None:
        """Remove every hook and patch, which also returns BF16 layers to FP8. Safe to repeat."""
        self._close("finished")

    def _close(self, status: str) -> None:
        if not self._closed:
            self._closed = True
            status = "stopped" if self._stopped else status
            self._judge.report_unseen()
            self._parts.announcer.note("close", f"{status} after {self.steps} steps", quiet=True)
            self._parts.close(status)

    def __enter__(self) -> "Guard":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._close("finished" if kind is None else "failed")

    def _require_attached(self) -> None:
        if self._closed:
            raise GuardError("This guard is closed. Call fp8guard.attach again for a new one.")

    def _require_between_steps(self) -> None:
        self._require_attached()
        if self._open is not None:
            raise GuardError("This cannot be done between guard.decide and guard.finish.")
