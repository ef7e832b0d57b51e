"""The one owner of how a run ends: by a `stop`, by SIGTERM, or by `close`."""

import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NoReturn

import torch

from fp8guard.errors import TrainingStopped
from fp8guard.record.ending import status_after
from fp8guard.rules.catalog import blames_device
from fp8guard.rules.intervention import Intervention
from fp8guard.rules.verdict import Verdict
from fp8guard.training import launcher
from fp8guard.training.actions.executor import Executor
from fp8guard.training.callbacks import Callback, Step
from fp8guard.training.checkpoint.ledger import Ledger
from fp8guard.training.checkpoint.manager import CheckpointManager
from fp8guard.training.checkpoint.preemption import Preemption
from fp8guard.training.checkpoint.trainer import TrainerCheckpoints
from fp8guard.training.distributed.comm import RankLost, Ranks
from fp8guard.training.events import EventLog
from fp8guard.training.flags import Flag, Flags
from fp8guard.training.progress import Progress
from fp8guard.training.recording.steps import StepRecorder
from fp8guard.training.restarts import Restarts
from fp8guard.training.state.data_loader import DataCursor
from fp8guard.training.state.snapshots import Snapshots
from fp8guard.training.state.trust import Trust


def _names_a_device(each: Intervention) -> bool:
    """A layer has computed wrongly on one rank, and rightly on its replicas."""
    return blames_device(each.verdict.signals)


def _is_last_resort(stop: Intervention) -> bool:
    return stop.verdict.escalated or stop.instead_of is not None


def _is_for_damage(stop: Intervention, shows_damage: bool) -> bool:
    """A rule may also stop a sound run: at some step, say, at a target loss or for a hot GPU."""
    signs = {"nonfinite", "corrupt_state", *(("loss", "grad_norm") if shows_damage else ())}
    return bool(signs.intersection(stop.verdict.signals) or stop.verdict.tensors) or _is_last_resort(stop)


class Lifecycle(Callback):
    def __init__(
        self,
        run_dir: Path,
        progress: Progress,
        checkpoints: CheckpointManager,
        preemption: Preemption,
        cursor: DataCursor,
        recorder: StepRecorder,
        ranks: Ranks,
        events: EventLog,
        ledger: Ledger,
        trainer: TrainerCheckpoints,
        restarts: Restarts,
        snapshots: Snapshots,
        trust: Trust,
        executor: Executor,
        release: Callable[[str], None],
    ) -> None:
        """`release` removes every hook, and closes the record and the trackers with its status."""
        self._run_dir, self._progress, self._checkpoints = run_dir, progress, checkpoints
        self._preemption, self._cursor, self._recorder = preemption, cursor, recorder
        self._ranks, self._events, self._release = ranks, events, release
        self._ledger, self._trainer, self._restarts = ledger, trainer, restarts
        self._snapshots, self._trust, self._executor = snapshots, trust, executor
        self.closed = False
        self._stopped = self._damaged = self._excluded = False
        self._stop: tuple[Intervention, str] | None = None  # which waits until the trainer can save
        preemption.on_received = weakref.WeakMethod(self._note_sigterm)
        preemption.on_expired = weakref.WeakMethod(self._save_snapshot_alone)
        self._in_step = False

    def _note_sigterm(self) -> None:
        self._events.publish(sigterm_step=self._progress.step)

    def _save_snapshot_alone(self) -> None:
        """The live state is in doubt. Several ranks can save nothing, as the others may be anywhere."""
        if self._ranks.size > 1 or self._in_step:
            return
        try:
            self._checkpoints.save_snapshot("the job is ending")
        except Exception as error:  # the device may be what has failed
            self._events.warn(
                f"the newest trusted snapshot cannot be saved ({type(error).__name__}: {error})"
            )

    def post_exchange(self, run: Mapping[str, float]) -> None:
        self._in_step = True

    def on_step_end(self, step: Step) -> None:
        self._in_step = False
        self._preemption.note_step()
        self._report_faulty_node(step)

    def wants_wait(self) -> bool:
        return self._preemption.received

    def flags(self) -> Flags:
        return {Flag.SIGTERM: self._preemption.received}

    def after_step(self, step: Step) -> None:
        """May end the process, or raise TrainingStopped."""
        if step.votes.any(Flag.SIGTERM):
            self._preemption.hold()
            self._note_sigterm()  # it may have come to another rank
            self._checkpoints.save_last(self._progress.position, "SIGTERM", present=self._seems_sound)
            self._restarts.preempted()
            if self._preemption.fatal:
                self._shut("stopped")
            self._preemption.pass_on()
        if self._stop is not None:  # the trainer has not come to where it can save
            self._raise_stop()
        if stop := next((e for e in (*step.plan, *step.commanded) if e.action == "stop" and e.applied), None):
            self._stopped, self._damaged = True, _is_for_damage(stop, self._restarts.shows_damage(step))
            self._recorder.save_evidence(step.number)
            why = "; ".join(filter(None, (stop.verdict.reason, stop.instead_of)))
            self._stop = stop, f"Stopped at step {step.number} by {stop.verdict.rule}: {why}."
            self._checkpoints.save_last(self._progress.position, "stopped", present=not self._damaged)
            if not self._trainer.can_save():
                self._raise_stop()

    def _report_faulty_node(self, step: Step) -> None:
        """The launcher acts on it at its next restart."""
        for each in filter(_names_a_device, step.plan):
            if each.applied and each.verdict.rank == self._ranks.rank and not self._excluded:
                self._excluded = True
                launcher.ask_fault_tolerant_launcher(
                    "ExcludeThisNode", each.verdict.reason, self._events.warn
                )

    @property
    def _seems_sound(self) -> bool:
        """Sound enough to be saved as suspect. A few unusual steps are common in a healthy run."""
        return bool(self._trust.streak) or not self._restarts.in_trouble

    def between_steps(self) -> None:
        """The trainer can save now. May raise TrainingStopped."""
        trainer = self._trainer
        if self._stop is not None:
            # One bad step need not have touched the weights. Damage that has outlasted a remedy has.
            if not self._damaged or self._return_to_snapshot() or not _is_last_resort(self._stop[0]):
                trainer.save_now()
        elif trainer.asked or trainer.rolled_back:
            trainer.save_now(only_if_it_saves=not trainer.asked)
        trainer.asked = trainer.rolled_back = False
        if self._stop is not None:
            self._raise_stop()

    def _return_to_snapshot(self) -> bool:
        """The trainer saves only the live state, and a snapshot may hold progress that no checkpoint does."""
        saved = (each.origin for each in self._trainer.known if each.verdict == "good")
        newest, trusted = self._ranks.all_gather_object(max(saved, default=0))[0], self._snapshots.trusted
        if not trusted or trusted[-1].position.step <= newest:
            return False
        verdict = Verdict("stop", ("rollback",), reason="the trainer is to save the newest trusted state")
        self._executor.by_hand(Intervention(verdict, "rollback", "guard", applied=True))
        return True

    def _raise_stop(self) -> NoReturn:
        assert self._stop is not None
        (stop, why), self._stop = self._stop, None
        message = f"{why} `fp8guard explain {self._run_dir}` shows the evidence."
        self._events.say(message)
        # Without the faulty node the job can go on, so then its launcher may restart it.
        if not (_names_a_device(stop) and launcher.is_fault_tolerant()):
            self._restarts.stop(why)
            launcher.ask_fault_tolerant_launcher("ShutdownWorkload", why, self._events.warn)
        self._ranks.distinct(None)  # a launcher ends all ranks when one exits, and the record must be written
        raise TrainingStopped(message)

    def close(self, error: BaseException | None, *, may_save: bool) -> None:
        """`error` is what has ended the loop. The live state is then not saved."""
        if self.closed:
            return
        try:
            if may_save and error is None:
                self._save()
            elif error is not None and not self._stopped:
                self._save_snapshot_alone()
        finally:
            self._shut("stopped" if self._stopped else status_after(error))
        if self._preemption.received:
            self._preemption.pass_on()

    def _save(self) -> None:
        if self._preemption.received:
            self._preemption.hold()
        if self._ranks.size > 1 and not torch.distributed.is_initialized():
            if self._checkpoints.every:
                self._events.warn("the last steps are not saved: close the guard before the process group")
            return
        try:
            with self._cursor.taken_back():
                self._checkpoints.save_last(
                    self._progress.position, "end of the run", present=self._seems_sound and not self._stopped
                )
            if self._checkpoints.every and not (self._seems_sound or self._stopped):
                self._events.note(
                    "warning", "warning: the final weights are not saved: the run ends in an incident"
                )
            if not self._stopped or self._stop is not None:
                self.end_training()
        except RankLost:
            self._events.warn("the last steps are not saved, because another rank has already gone")

    def end_training(self) -> None:
        """Good health at the end of a run is all the proof that there will be."""
        trainer, step = self._trainer, self._progress.position.step
        self._restarts.end_trouble()
        if self._trust.settled:
            trainer.proven = trainer.proven if trainer.proven and trainer.proven[0] == step else (step, step)
            self._ledger.promote(reason="the run ended in good health")
        if self._stop is not None or trainer.asked or not trainer.saves_at_end:
            trainer.save_now(only_if_it_saves=self._stop is None and not trainer.asked)

    def _shut(self, status: str) -> None:
        self.closed = True
        try:
            self._trainer.close()
            self._checkpoints.close()
            self._events.note("close", f"{status} after {self._progress.position.step} steps", quiet=True)
        finally:
            self._release(status)
