"""Hold back a rollback until its trial has ended, and say what comes of it. The same on every rank."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fp8guard.rules.intervention import Intervention
from fp8guard.training.callbacks import Callback, LossClosure, Restore, Step
from fp8guard.training.checkpoint.recall import Recall, Recalled
from fp8guard.training.decide.diagnosis import Diagnosis
from fp8guard.training.decide.judge import Judgement
from fp8guard.training.decide.loss_level import LossLevel
from fp8guard.training.decide.trial.alternating import AlternatingTrial
from fp8guard.training.decide.trial.backoff import WAIT, KnownRises
from fp8guard.training.decide.trial.comparison import LATEST, Comparison, Result, typical
from fp8guard.training.decide.trial.paired import PairedTrial
from fp8guard.training.events import EventLog
from fp8guard.training.flags import Flag
from fp8guard.training.mode import Mode
from fp8guard.training.rerun.weight_swap import WeightSwap
from fp8guard.training.state.snapshots import Snapshots
from fp8guard.training.state.training_state import Snapshot

_UNSEEN = "the guard sees no call of the model in which it could lend it other weights. Pass replay="


@dataclass
class _Request:
    """A rollback that waits, and its trial once that has begun."""

    snapshot: Snapshot
    comparison: Comparison
    rate: float  # the highest that led up to it
    known: bool  # an earlier trial has put a rise like this down to the data
    wait: int
    held: dict[tuple[str, str], Intervention] = field(default_factory=dict)  # by rule and action
    replaces_skip: bool = False  # of a non-finite step, so no other budget ends a row of lost trials
    trial: PairedTrial | AlternatingTrial | None = None
    problem: str | None = None  # with reading a checkpoint

    @property
    def lacks_weights(self) -> bool:
        return isinstance(self.snapshot, Recalled) and not self.snapshot.has_weights

    @property
    def rollback(self) -> Intervention:
        return next(each for each in self.held.values() if each.needs_trial)


class Trials(Callback):
    def __init__(
        self,
        mode: Mode,
        snapshots: Snapshots,
        recall: Recall,
        swap: WeightSwap,
        level: LossLevel,
        diagnosis: Diagnosis,
        events: EventLog,
    ) -> None:
        self._mode, self._snapshots, self._recall, self._swap = mode, snapshots, recall, swap
        self._level, self._diagnosis, self._events = level, diagnosis, events
        self._request: _Request | None = None
        self._losses: deque[float] = deque(maxlen=LATEST)  # of the present weights
        self._rates: deque[float] = deque(maxlen=16)
        self._accepting = False
        self._known = KnownRises()

    @property
    def is_open(self) -> bool:
        return self._request is not None

    def hold(
        self,
        held: Sequence[Intervention],
        plan: Sequence[Intervention],
        judged: Judgement,
        replay: LossClosure | None,
    ) -> list[Intervention]:
        """Collective, on every step. Returns the actions that the trial leads to on this one."""
        run, votes = judged.run, judged.votes
        loss = math.nan if run["nonfinite"] else run.get("loss")
        if votes.any(Flag.ON_SNAPSHOT):
            return self._on_snapshot(judged, loss)
        self._rates.append(run.get("lr", 0.0) * run["lr_factor"])
        if usable := loss is not None and not run.get("empty_batch"):
            self._losses.append(loss)
        if votes.any(Flag.CHANGE_EXPECTED) or any(
            each.applied and each.action == "rollback" for each in plan
        ):
            self.cancel()  # there is nothing left to prove
            return []
        if self._request is None and held and (why := self._open(held[0], judged.step, replay)):
            return self._without_trial(held, why)
        if (request := self._request) is None:
            return []
        request.replaces_skip |= bool(run["nonfinite"]) and not any(each.would_drop for each in plan)
        request.held.update({(each.verdict.rule, each.action): each for each in held})
        return self._advance(request, judged, replay) if usable else []

    def _open(self, rollback: Intervention, step: int, replay: LossClosure | None) -> str | None:
        """Returns why there can be no trial."""
        if not self._losses:
            return "the guard is given no loss"
        back = rollback.verdict.rollback.min_steps_back
        snapshot = self._snapshots.choose_for_trial(step, back)
        if (snapshot := snapshot or self._recall.find(step - back, step + 1, only_good=True)) is None:
            return "there is no trusted snapshot, and no good checkpoint"
        # A rerun sets the gradients aside too.
        if not self._swap.has_room(copies=1 if replay is None else 2):
            return "host memory and the disk have no room for a copy of the present weights"
        comparison = Comparison.of(self._level, typical(self._losses), snapshot.position.loss)
        if isinstance(snapshot, Recalled) and snapshot.position.loss is not None:
            # It may be old, and cannot do better than the run did then.
            comparison = replace(comparison, level=max(comparison.level, snapshot.position.loss))
        known = self._known.covers(step, comparison.raised)
        self._request = _Request(snapshot, comparison, max(self._rates), known, WAIT * known)
        return None

    def _advance(
        self, request: _Request, judged: Judgement, replay: LossClosure | None
    ) -> list[Intervention]:
        """One step on the present weights."""
        trial, comparison = request.trial, request.comparison
        if request.wait:
            request.wait -= 1
            if not comparison.lasts(typical(self._losses)):
                self._known.add(judged.step, comparison.raised)
                self.cancel()
            return []
        if request.problem is not None:
            return self._without_trial(list(request.held.values()), request.problem)
        if request.lacks_weights:
            return []
        if isinstance(trial, AlternatingTrial):
            if trial.wants_snapshot:
                return self._without_trial(list(request.held.values()), _UNSEEN)
            return self._conclude(request, trial.add_present(self._losses[-1]), judged)
        if replay is not None and (
            pair := self._diagnosis.compare_weights(replay, request.snapshot, judged.finding)
        ):
            request.trial = trial = trial or PairedTrial(comparison)
            return self._conclude(request, trial.add(*pair), judged)
        request.trial = AlternatingTrial(comparison)
        text = f"trying the weights of step {request.snapshot.position.step} on the next batches"
        self._note(
            request, judged, f"{request.rollback.verdict.reason} -> {text}, and keeping the present ones"
        )
        return []

    def _on_snapshot(self, judged: Judgement, loss: float | None) -> list[Intervention]:
        """The step's gradients are of no use to the present weights, so it is dropped."""
        request = self._request
        assert request is not None and isinstance(request.trial, AlternatingTrial)
        reason = f"this batch went to the weights of step {request.snapshot.position.step}, on trial"
        verdict = replace(
            request.rollback.verdict, actions=("skip",), reason=reason, value=loss, threshold=None
        )
        skip = Intervention(verdict, "skip", applied=True, budget="", fields={"on_snapshot": True})
        if judged.votes.any(Flag.CHANGE_EXPECTED):
            self.cancel()
            return [skip]
        if not judged.votes.all(Flag.ON_SNAPSHOT):
            return [skip, *self._without_trial(list(request.held.values()), _UNSEEN)]
        if judged.run.get("empty_batch"):
            return [skip]
        if loss is None:
            return [skip, *self._without_trial(list(request.held.values()), "the guard is given no loss")]
        released = self._conclude(request, request.trial.add_snapshot(loss), judged)
        if request.replaces_skip and not self.is_open:
            verdict = replace(request.rollback.verdict, next_actions=())
            released.append(Intervention(verdict, "skip", applied=True, budget="rollback"))
        return [skip, *released]

    def _without_trial(self, held: Sequence[Intervention], why: str) -> list[Intervention]:
        """A rollback that nothing has proved may throw away hours of sound training, so a person decides."""
        self.cancel()
        if untried := [each for each in held if each.verdict.rollback.trial == "if-possible"]:
            return [_released(each, f"no trial is possible, since {why}") for each in untried]
        self._accepting = True
        text = f"no trial is possible, since {why}, so training goes on"
        return [self._alert(held[0], text, {"accepted": True, "no_trial": why}, keep_checkpoint=True)]

    def _conclude(self, request: _Request, result: Result, judged: Judgement) -> list[Intervention]:
        if result is Result.OPEN:
            return []
        assert request.trial is not None
        self.cancel()
        (present, earlier), then = request.trial.losses, request.snapshot.position.step
        evidence = f"loss {present:.4g} on the present weights, {earlier:.4g} on those of step {then}"
        fields: dict[str, Any] = {"present_loss": present, "snapshot_loss": earlier, "snapshot_step": then}
        if result is Result.WON:
            # An impossible value says nothing about the rate.
            fields |= {
                "cause": "weights",
                "evidence": evidence,
                "diverged_lr": request.rate if present < math.inf else None,
            }
            held = (
                each for each in request.held.values() if each is request.rollback or not each.needs_trial
            )
            return [
                replace(_released(each, evidence), target=request.snapshot, fields=fields)
                if each.needs_trial
                else _released(each, evidence)
                for each in held
            ]
        self._known.add(judged.step, request.comparison.raised)
        on_the_loss = any("loss" in each.verdict.signals for each in request.held.values())
        self._accepting = on_the_loss and math.isfinite(present) and request.comparison.lasts(present)
        text = f"{evidence}, so nothing is rolled back" + " and the higher loss is accepted" * self._accepting
        fields["accepted"] = self._accepting or None
        if request.known or not self._accepting:
            self._note(request, judged, text, quiet=isinstance(request.trial, PairedTrial), **fields)
            return []
        # A snapshot that is much better, and yet far from the level, leaves doubt about the present weights.
        doubtful = present > 1.5 * earlier > 0
        if judged.finding is None:
            fields |= {"cause": "unknown" if doubtful else "data", "evidence": evidence}
        return [self._alert(request.rollback, text, fields, keep_checkpoint=doubtful)]

    def _alert(
        self, rollback: Intervention, text: str, fields: Mapping[str, Any], *, keep_checkpoint: bool
    ) -> Intervention:
        if keep_checkpoint and (kept := self._recall.newest_good()) is not None:
            text += f"; checkpoint {kept.name} is kept, in case the weights are damaged"
            fields = {**fields, "kept_checkpoint": kept.name}
        verdict = replace(rollback.verdict, reason=f"{rollback.verdict.reason}; {text}")
        return Intervention(verdict, "alert", applied=True, fields=fields)

    def _note(self, request: _Request, judged: Judgement, text: str, **fields: Any) -> None:
        self._events.note("trial", f"step {judged.step} [{request.rollback.verdict.rule}] {text}", **fields)

    def cancel(self) -> None:
        if self._request is not None:
            self._swap.release()
            self._request = None

    def needs_wait(self) -> bool:
        return self.is_open

    def post_update(self, step: Step) -> None:
        """The step's loss is in the rules' windows by now, so they can be moved to it."""
        if self._accepting and (losses := [loss for loss in self._losses if math.isfinite(loss)]):
            self._level.accept(losses)
        self._accepting = False
        if self._level.changed_at == step.number:
            self._snapshots.take_one_soon(step.number)

    def on_rollback(self, restore: Restore | None) -> None:
        self.cancel()
        self._losses.clear()
        self._rates.clear()

    def on_step_end(self, step: Step) -> None:
        if not self._mode.enforcing:
            self.cancel()
        if (request := self._request) and request.lacks_weights and not request.wait:
            assert isinstance(request.snapshot, Recalled)
            request.problem = self._recall.fetch_weights(request.snapshot)
        if (
            (request := self._request)
            and isinstance(request.trial, AlternatingTrial)
            and request.trial.wants_snapshot
        ):
            self._swap.arm(request.snapshot)


def _released(held: Intervention, why: str) -> Intervention:
    """It is planned afresh, since the run has moved on."""
    rollback = replace(held.verdict.rollback, trial=False)
    verdict = replace(held.verdict, rollback=rollback, reason=f"{held.verdict.reason}; {why}")
    return Intervention(verdict, held.action, applied=True, instead_of=held.instead_of)
