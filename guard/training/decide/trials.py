"""Hold back a rollback until a snapshot has beaten the present weights. The same on every rank."""

import dataclasses
import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fp8guard.rules.verdict import Verdict
from fp8guard.training.checkpoint.store import CheckpointStore
from fp8guard.training.decide.baseline import Baseline
from fp8guard.training.decide.comparison import Yardstick, typical
from fp8guard.training.decide.diagnosis import Diagnosis, Finding
from fp8guard.training.decide.divergences import Divergences
from fp8guard.training.decide.lost_trials import LostTrials
from fp8guard.training.decide.trial import LATEST, Result, Trial
from fp8guard.training.events import EventLog
from fp8guard.training.progress import Progress
from fp8guard.training.rerun.runner import LossClosure
from fp8guard.training.rerun.weight_swap import WeightSwap
from fp8guard.training.state.snapshots import Snapshots
from fp8guard.training.state.training_state import Snapshot

_RECENT = 16  # steps
_DOUBT = 0.5  # a lost trial leaves doubt if the present loss is this much above the snapshot's


@dataclass(frozen=True)
class TrialStep:
    """What a trial adds to one step."""

    verdicts: Sequence[Verdict] = ()
    finding: Finding | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)  # for the journal
    winner: Snapshot | None = None
    running: bool = False
    on_snapshot: bool = False


class Trials:
    def __init__(
        self,
        progress: Progress,
        snapshots: Snapshots,
        store: CheckpointStore,
        swap: WeightSwap,
        baseline: Baseline,
        diagnosis: Diagnosis,
        divergences: Divergences,
        events: EventLog,
    ) -> None:
        self._progress, self._snapshots, self._store, self._swap = progress, snapshots, store, swap
        self._baseline, self._diagnosis, self._divergences = baseline, diagnosis, divergences
        self._events = events
        self._trial: Trial | None = None
        self._losses: deque[float] = deque(maxlen=_RECENT)  # of the present weights
        self._rates: deque[float] = deque(maxlen=_RECENT)
        self._accepting = False
        self._lost = LostTrials()

    @property
    def on_snapshot(self) -> bool:
        """Whether the step under way belongs to the snapshot."""
        return self._trial is not None and self._trial.wants_snapshot

    def end_passes(self) -> bool:
        """Give the model its own weights back. Returns whether the passes ran on the snapshot's."""
        return self._swap.end_passes()

    def judge_snapshot(self, loss: float | None) -> TrialStep:
        """A step that belongs to the snapshot. Its gradients are of no use, so it is dropped."""
        trial = self._trial
        assert trial is not None
        reason = f"this batch went to the weights of step {trial.snapshot.position.step}, on trial"
        skip = Verdict(next(iter(trial.verdicts)), ("skip",), reason=reason, value=loss, signals=("loss",))
        outcome = self._conclude(trial, trial.add_snapshot(loss))
        verdicts, fields = [skip, *outcome.verdicts], {**outcome.fields, "on_snapshot": True}
        return dataclasses.replace(outcome, verdicts=verdicts, fields=fields, on_snapshot=True)

    def judge(
        self,
        run: Mapping[str, float],
        asking: Sequence[Verdict],
        finding: Finding | None,
        replay: LossClosure | None,
    ) -> TrialStep:
        """Any other step. `asking` are its verdicts that need a trial. Collective."""
        self._rates.append(run.get("lr", 0.0) * run["lr_factor"])
        if "loss" in run:
            self._losses.append(run["loss"])
        if self._trial is None and asking and (why := self._begin(asking[0], replay)):
            return self._without_trial(asking[0], why)
        if (trial := self._trial) is None:
            return TrialStep()
        trial.verdicts.update({verdict.rule: verdict for verdict in asking})
        if "loss" not in run:
            return TrialStep(running=True)
        if trial.wait:
            return self._conclude(trial, trial.keep_waiting(list(self._losses)))
        if replay is not None and not trial.blind:
            known = finding.losses if finding is not None and finding.snapshot is trial.snapshot else None
            if (pair := known or self._diagnosis.compare_weights(replay, trial.snapshot)) is not None:
                return self._conclude(trial, trial.add_pair(*pair))
        blind, result = trial.blind, trial.add_present(list(self._losses))
        if trial.blind and not blind:
            self._note(
                trial,
                f"{next(iter(trial.verdicts.values())).reason} -> trying the weights of step "
                f"{trial.snapshot.position.step} on the next batches, and keeping the present ones",
            )
        return self._conclude(trial, result)

    def _begin(self, verdict: Verdict, replay: LossClosure | None) -> str | None:
        """Returns why there can be no trial."""
        if not self._losses:
            return "the guard is given no loss"
        step = self._progress.step
        if (snapshot := self._snapshots.choose_for_trial(step, verdict.rollback.min_steps_back)) is None:
            return "no trusted snapshot is in memory"
        if not self._swap.has_room(copies=1 if replay is None else 2):  # a rerun sets the gradients aside too
            return "host memory has no room for a copy of the present weights"
        self._lost.expire(step)
        wait = self._lost.wait(self._losses[-1])
        yardstick, loss = Yardstick.of(snapshot, self._baseline), typical(list(self._losses)[-LATEST:])
        self._trial = Trial({}, snapshot, yardstick, loss - yardstick.level, max(self._rates), wait)
        return None

    def _without_trial(self, verdict: Verdict, why: str) -> TrialStep:
        """A rollback that nothing has proved may throw away hours of sound training, so a person decides."""
        self._accepting = True
        text, kept = f"no trial is possible, since {why}, so training goes on", self._keep_checkpoint()
        fields = {"accepted": True, "no_trial": why, "kept_checkpoint": kept}
        return TrialStep([_as_alert(verdict, text + _keeping(kept))], fields=fields)

    def _keep_checkpoint(self) -> str | None:
        kept = self._store.pin_newest()
        return None if kept is None else kept.name

    def _conclude(self, trial: Trial, result: Result) -> TrialStep:
        if result is Result.OPEN:
            return TrialStep(running=True)
        self.cancel()
        first, *others = trial.verdicts.values()
        if result is Result.PASSED:
            self._lost.confirm(self._progress.step)
            return TrialStep()
        if result is Result.SPOILT:
            return self._without_trial(first, "the loop keeps saving or evaluating the model within a step")
        (present, earlier), then = trial.losses, trial.snapshot.position.step
        fields: dict[str, Any] = {"present_loss": present, "snapshot_loss": earlier, "snapshot_step": then}
        evidence = f"loss {present:.4g} on the present weights, {earlier:.4g} on those of step {then}"
        if result is Result.WON:
            self._divergences.expect(trial.rate)
            verdicts = [_proved(first, evidence), *(_without_rollback(verdict) for verdict in others)]
            return TrialStep(verdicts, Finding("weights", evidence), fields, trial.snapshot)
        lasting = any("loss" in verdict.signals for verdict in trial.verdicts.values())
        news = self._lost.is_news(trial.rise)
        if lasting or trial.blind:
            raised = trial.yardstick.level + trial.rise
            self._lost.add(self._progress.step, raised, trial.rise, cost_updates=trial.blind)
        self._accepting = lasting and trial.stays_raised(present)
        text = f"{evidence}, so nothing is rolled back"
        text += " and the higher loss is accepted" if self._accepting else ""
        # A snapshot that is clearly better, and yet far from the level, may know only earlier data.
        doubtful = self._accepting and present - earlier > _DOUBT * abs(earlier)
        kept = self._keep_checkpoint() if doubtful else None
        text += _keeping(kept)
        fields |= {"accepted": self._accepting or None, "kept_checkpoint": kept}
        if self._accepting and news:
            finding = Finding("unknown" if doubtful else "data", evidence)
            return TrialStep([_as_alert(first, text)], finding, fields)
        self._note(trial, text, quiet=not trial.blind, **fields)
        return TrialStep()

    def _note(self, trial: Trial, text: str, **fields: Any) -> None:
        self._events.note(
            "trial", f"step {self._progress.step} [{next(iter(trial.verdicts))}] {text}", **fields
        )

    def after_commit(self) -> None:
        """The step's loss is in the windows now, so they can be moved to it."""
        if self._accepting:
            self._accepting = False
            self._snapshots.take_one_soon(self._progress.step)
            self._baseline.accept([loss for loss in list(self._losses)[-LATEST:] if math.isfinite(loss)])

    def begin_step(self, *, enforcing: bool) -> None:
        """The very last thing before the loop gets control back."""
        if not enforcing:
            self.cancel()
        if self._trial is not None and self._trial.wants_snapshot:
            self._swap.begin(self._trial.snapshot)

    def show_present_weights(self) -> None:
        self._swap.put_back()

    def cancel(self) -> None:
        if self._trial is not None:
            self._swap.release()
            self._trial = None

    def expect_change(self) -> None:
        """On each step at which an announced change may come."""
        self.cancel()
        self._baseline.restart()
        self._snapshots.take_one_soon(self._progress.step)

    def forget(self) -> None:
        """The weights have been replaced."""
        self.cancel()
        self._losses.clear()
        self._rates.clear()


def _keeping(checkpoint: str | None) -> str:
    return f"; checkpoint {checkpoint} is kept, in case the weights are damaged" if checkpoint else ""


def _as_alert(verdict: Verdict, text: str) -> Verdict:
    return dataclasses.replace(verdict, actions=("alert",), reason=f"{verdict.reason}; {text}")


def _proved(verdict: Verdict, evidence: str) -> Verdict:
    rollback = dataclasses.replace(verdict.rollback, trial=False)
    return dataclasses.replace(verdict, rollback=rollback, reason=f"{verdict.reason}; {evidence}")


def _without_rollback(verdict: Verdict) -> Verdict:
    return dataclasses.replace(verdict, actions=tuple(a for a in verdict.actions if a != "rollback"))
