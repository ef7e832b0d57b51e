"""The one owner of how a run ends: by a `stop`, by SIGTERM, or by `close`."""

import weakref
from collections.abc import Callable
from pathlib import Path

import torch

from fp8guard.errors import TrainingStopped
from fp8guard.record.ending import status_after
from fp8guard.training.callbacks import Callback, Step
from fp8guard.training.checkpoint.manager import CheckpointManager
from fp8guard.training.checkpoint.preemption import Preemption
from fp8guard.training.distributed.comm import RankLost, Ranks
from fp8guard.training.events import EventLog
from fp8guard.training.flags import Flag, Flags
from fp8guard.training.progress import Progress
from fp8guard.training.recording.steps import StepRecorder
from fp8guard.training.state.data_loader import DataCursor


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
        release: Callable[[str], None],
    ) -> None:
        """`release` removes every hook, and closes the record and the trackers with its status."""
        self._run_dir, self._progress, self._checkpoints = run_dir, progress, checkpoints
        self._preemption, self._cursor, self._recorder = preemption, cursor, recorder
        self._ranks, self._events, self._release = ranks, events, release
        self.closed = False
        self._stopped = False
        preemption.on_received = weakref.WeakMethod(self._note_sigterm)

    def _note_sigterm(self) -> None:
        self._events.publish(sigterm_step=self._progress.step)

    def flags(self) -> Flags:
        return {Flag.SIGTERM: self._preemption.received}

    def after_step(self, step: Step) -> None:
        """May end the process, or raise TrainingStopped."""
        if step.votes.any(Flag.SIGTERM):
            self._preemption.hold()
            self._note_sigterm()  # it may have come to another rank
            self._checkpoints.save_last(self._progress.position, "SIGTERM")
            if self._preemption.fatal:
                self._shut("stopped")
            self._preemption.pass_on()
        if stop := next((e for e in (*step.plan, *step.commanded) if e.action == "stop" and e.applied), None):
            self._stopped = True
            self._recorder.save_evidence(step.number)
            self._checkpoints.save_last(self._progress.position, "stopped")
            why = "; ".join(filter(None, (stop.verdict.reason, stop.instead_of)))
            raise TrainingStopped(
                f"Stopped at step {step.number} by {stop.verdict.rule}: {why}. "
                f"`fp8guard explain {self._run_dir}` shows the evidence."
            )

    def close(self, error: BaseException | None, *, may_save: bool) -> None:
        """`error` is what has ended the loop. The other ranks may then be anywhere, so nothing is saved."""
        if self.closed:
            return
        try:
            if may_save and error is None:
                self._save()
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
                self._checkpoints.save_last(self._progress.position, "end of the run")
        except RankLost:
            self._events.warn("the last steps are not saved, because another rank has already gone")

    def _shut(self, status: str) -> None:
        self.closed = True
        try:
            self._checkpoints.close()
            self._events.note("close", f"{status} after {self._progress.position.step} steps", quiet=True)
        finally:
            self._release(status)
