"""What a job learns from the one before it, and leaves for the next: trouble, blamed data and a stop."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence

from fp8guard.errors import GuardError
from fp8guard.record.checkpoints import Checkpoint, Trouble
from fp8guard.rules.intervention import Intervention
from fp8guard.rules.verdict import RollbackOptions, Verdict
from fp8guard.training import launcher
from fp8guard.training.callbacks import Callback, Restore, Step
from fp8guard.training.checkpoint.choice import SAME_PLACE, Choice
from fp8guard.training.checkpoint.ledger import Ledger
from fp8guard.training.checkpoint.recall import Recall
from fp8guard.training.checkpoint.store import CheckpointStore
from fp8guard.training.checkpoint.trainer import LiveRun, TrainerCheckpoints
from fp8guard.training.decide.loss_level import LossLevel
from fp8guard.training.events import EventLog
from fp8guard.training.flags import Flag
from fp8guard.training.mode import Mode
from fp8guard.training.progress import Progress
from fp8guard.training.rerun.step_reruns import Outcome
from fp8guard.training.state.data_loader import DataCursor, merged
from fp8guard.training.state.snapshots import Snapshots
from fp8guard.training.state.trust import Trust

_PROBATION = 8  # healthy steps that a suspect checkpoint needs once it has been resumed
_RAISED = 2  # steps in a row with a raised loss that send it to trial
_REMEMBERED = 64  # ranges of blamed data
_MOST_BLAMED = 32  # steps of one spell of trouble. Later ones only show the damage that is already done.
_LEFT_BEHIND = "the run was resumed from"  # begins the reason of one that is bad through no fault of its own


class Restarts(Callback):
    """The same on every rank."""

    def __init__(
        self,
        ledger: Ledger,
        store: CheckpointStore,
        recall: Recall,
        trainer: TrainerCheckpoints,
        snapshots: Snapshots,
        trust: Trust,
        level: LossLevel,
        cursor: DataCursor,
        progress: Progress,
        mode: Mode,
        events: EventLog,
    ) -> None:
        self._ledger, self._record, self._store, self._recall = ledger, ledger.record, store, recall
        self._snapshots, self._trust, self._level, self._cursor = snapshots, trust, level, cursor
        self._trainer, self._progress, self._mode, self._events = trainer, progress, mode, events
        ledger.is_raised = level.is_raised
        trainer.live = LiveRun(
            lambda: dataclasses.replace(progress.present, loss=level.loss()),
            snapshots.inspect_live,
            self.resumed,
        )
        self._start: tuple[Choice, Checkpoint | None] | None = None  # until training begins from it
        self._trained = False
        self._blamed: list[tuple[int, int]] = []  # steps of data, by earlier jobs
        self._suspect: Checkpoint | None = None  # resumed from, and not yet trusted
        self._raised = 0  # steps in a row since then. It stays at `_RAISED` once they have led to a trial.
        self._passed = 0  # healthy ones
        self._spell: Trouble | None = None
        self.in_trouble = False
        """Whether this spell has had impossible values, or a rule has asked to roll back."""

    def resumed(self, choice: Choice, loaded: Checkpoint | None, *, same_ranks: bool = True) -> None:
        """The record changes only once training begins, since a script may also load in order to evaluate."""
        for message in choice.messages:
            self._events.note("warning", message)
        self._start, record = (choice, loaded), self._record
        if choice.from_step is not None:
            os.environ.pop(launcher.FROM_STEP, None)
        if choice.failures > 1 and record.trouble is not None:
            self._blame(record.trouble)
        if self._mode.enforcing and self._continues(choice, loaded):
            self._blamed = list(record.blamed_steps)
            self._cursor.leave_out(record.blamed_batches if same_ranks else ())
        self._suspect, self._raised, self._passed = None, 0, 0
        if loaded is not None and loaded.reason.startswith(_LEFT_BEHIND):
            loaded.verdict, loaded.reason, loaded.passed = "suspect", "the run has returned to it", False
        if loaded is not None and loaded.verdict == "suspect" and not loaded.passed:
            self._ledger.put_on_probation(loaded, _PROBATION)
            if self._recall.newest_good() is not None:
                self._suspect = loaded
                self._events.note(
                    "resume", f"{loaded.name} is suspect, and is not trusted until healthy steps follow"
                )
        self._snapshots.held_back = self._suspect is not None

    def _continues(self, choice: Choice, loaded: Checkpoint | None) -> bool:
        """Whether this job counts its steps as the last one did. So does one that was sent to the start."""
        sent_to_start = loaded is None and choice.checkpoint is None and bool(choice.messages)
        return sent_to_start or self._store.lineage == self._record.lineage

    def pre_step(self) -> None:
        start, self._start, record = self._start, None, self._record
        first, self._trained = not self._trained, True
        if not first and start is None:
            return
        if first and (step := os.environ.get(launcher.FROM_STEP)) is not None:
            raise GuardError(
                f"--from-step {step} was not obeyed, since the script loads no checkpoint. Have it call "
                "guard.resume(), or accelerator.load_state()."
            )
        (choice, loaded), trouble = start or (Choice(None), None), record.trouble
        if not self._continues(choice, loaded):
            record.begin_anew()
        record.lineage = self._store.lineage
        record.had_sound |= loaded is not None and loaded.verdict != "bad"
        if choice.failures and trouble is not None:
            place = trouble.steps[0]
            record.failed_at = max(place, record.failed_at) if choice.failures > 1 else place
            record.failures = choice.failures
        for each in record.checkpoints:
            if each.path in choice.condemned:
                each.condemn(f"the run failed again by step {record.failed_at} after it")
            elif loaded is not None and each.lineage == loaded.lineage and each.origin > loaded.origin:
                each.condemn(f"{_LEFT_BEHIND} {loaded.name}, behind it")
        record.trouble = None
        record.began, record.began_in = loaded.name if loaded else None, launcher.identity()
        record.from_step = record.from_step if choice.from_step is None else choice.from_step
        if record.checkpoints:
            self._ledger.flush()

    def needs_wait(self) -> bool:
        """Whether the next step may be dropped or tried, whatever the rules say."""
        return self._suspect is not None or self._is_blamed()

    def _is_blamed(self) -> bool:
        now = self._progress.position.data_steps
        return self._mode.enforcing and any(start <= now < end for start, end in self._blamed)

    def review(
        self, verdicts: Sequence[Verdict], run: Mapping[str, float]
    ) -> tuple[list[Verdict], list[Intervention]]:
        """The step's verdicts, and what is done in any case."""
        if self._is_blamed() and not run["corrupt_state"]:
            verdict = Verdict("blamed-data", ("skip",), reason="an earlier job blamed this step's data")
            return [], [Intervention(verdict, "skip", "guard", applied=True, budget="")]
        if (
            self._suspect is None
            or self._raised == _RAISED
            or (usual := self._suspect.position["loss"]) is None
        ):
            return list(verdicts), []
        # The rules' windows were saved with it, and may have got used to the damage.
        loss = run.get("loss", math.nan)
        self._raised = self._raised + 1 if self._level.is_raised(loss, usual) else 0
        if self._raised != _RAISED:
            return list(verdicts), []
        reason = f"the loss is {loss:.4g} after {self._suspect.name}, and was {usual:.4g} before it"
        trial = Verdict(
            "suspect-checkpoint", ("rollback",), reason=reason, rollback=RollbackOptions(trial=True)
        )
        return [*verdicts, dataclasses.replace(trial, signals=("loss",))], []

    def post_decision(self, step: Step) -> None:
        if any("loss" in verdict.signals for verdict in step.verdicts):
            self._ledger.doubt(step.number)
        accepted = any(e.fields.get("accepted") and e.fields.get("cause") == "data" for e in step.plan)
        if accepted or step.votes.any(Flag.CHANGE_EXPECTED):
            self._record.doubted = False
        if step.healthy:
            return
        # The update before the first bad step may have done the damage.
        now, drawn = self._progress.position.data_steps, step.batches
        if (spell := self._spell) is None:
            first = drawn[0] - len(drawn) if drawn else None
            spell = self._spell = Trouble((now - 1, now), None if first is None else (first, first))
        if now < spell.steps[0] + _MOST_BLAMED:
            spell.steps = spell.steps[0], now + 1
            spell.batches = spell.batches and (spell.batches[0], drawn[-1] + 1 if drawn else spell.batches[1])
        serious = step.run["corrupt_state"] or "rollback" in step.proposed
        serious = serious or (step.run["nonfinite"] and not step.run["empty_batch"])
        self.in_trouble |= bool(serious)
        if serious and self._record.checkpoints and self._mode.enforcing:
            opens, self._record.trouble = self._record.trouble is None, spell
            self._ledger.flush(wait=opens)

    def post_update(self, step: Step) -> None:
        run = step.run
        if not (step.votes.any(Flag.ON_SNAPSHOT) or run.get("empty_batch")):
            self._ledger.follow(step.number, run.get("loss", math.nan), healthy=step.healthy)
            self._passed += step.healthy
        if self._suspect is not None and self._passed >= _PROBATION and self._trust.settled:
            self._trust_again()
        if self._spell is not None and self._trust.settled:
            self.end_trouble()
        if self._spell is None and self._progress.position.data_steps > self._record.failed_at + SAME_PLACE:
            self._record.failures = 0

    def shows_damage(self, step: Step) -> bool:
        """Whether the loss or the gradient norm is too high, whatever a rule has made of them."""
        loss, norm = step.run.get("loss", 0.0), step.run.get("grad_norm", 0.0)
        level = self._level
        return not level.is_healthy(Outcome(loss, norm)) or level.is_raised(loss, level.long_loss())

    def preempted(self) -> None:
        """The job has not failed, even if its last steps were in trouble."""
        if self._record.trouble is not None:
            self._record.trouble = None
            self._ledger.flush()

    def _trust_again(self) -> None:
        self._suspect, self._raised, self._snapshots.held_back = None, 0, False

    def end_trouble(self) -> None:
        if self._spell is not None and self._record.trouble is self._spell:
            self._record.trouble = None
            self._ledger.flush(wait=False)
        self._spell, self.in_trouble = None, False

    def before_rollback(self, origin: int, by_rule: bool) -> None:
        """The record comes first, since the job may not survive the rollback."""
        if by_rule and self._spell is not None and self._spell.batches is None:
            self._blame(self._spell)
        why = f"the run went back behind it at step {self._progress.step}"
        self._ledger.went_back(self._store.lineage, origin, why)

    def on_rollback(self, restore: Restore | None) -> None:
        if restore is not None:
            self._record.blamed_batches = self._cursor.left_out[-_REMEMBERED:]
            if restore.cause.fields.get("checkpoint") and restore.cause.fields.get("diverged_lr"):
                self._record.fell_back_to = restore.position.step
            self._trust_again()
            if restore.cause.source != "user":
                # A restart then keeps the budgets spent, and need not meet the same data again.
                self._trainer.proven = self._progress.position.step, restore.position.step
                self._trainer.rolled_back = True
        self.end_trouble()

    def _blame(self, trouble: Trouble) -> None:
        record = self._record
        if trouble.batches is None:
            record.blamed_steps = merged([*record.blamed_steps, trouble.steps])[-_REMEMBERED:]
        else:
            record.blamed_batches = merged([*record.blamed_batches, trouble.batches])[-_REMEMBERED:]

    def stop(self, why: str) -> None:
        self._record.stopped, self._record.stopped_in = why, launcher.identity()
        self._ledger.flush()
