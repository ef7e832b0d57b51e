"""The ways in which a run ends: a `stop`, SIGTERM, and `close`."""

from collections.abc import Callable
from pathlib import Path

import torch

from fp8guard.errors import TrainingStopped
from fp8guard.training.checkpoint.manager import CheckpointManager
from fp8guard.training.checkpoint.preemption import Preemption
from fp8guard.training.decide.blindness import BlindnessAlerts
from fp8guard.training.decide.trials import Trials
from fp8guard.training.distributed.comm import RankLost, Ranks
from fp8guard.training.events import EventLog
from fp8guard.training.progress import Progress
from fp8guard.training.recording.result import StepResult
from fp8guard.training.recording.steps import StepRecorder
from fp8guard.training.state.data_loader import DataCursor


class Shutdown:
    def __init__(
        self,
        run_dir: Path,
        progress: Progress,
        checkpoints: CheckpointManager,
        preemption: Preemption,
        cursor: DataCursor,
        recorder: StepRecorder,
        trials: Trials,
        blindness: BlindnessAlerts,
        ranks: Ranks,
        events: EventLog,
        release: Callable[[str], None],
    ) -> None:
        """`release` removes every hook, and closes the record with the status that it is given."""
        self._run_dir, self._progress, self._checkpoints = run_dir, progress, checkpoints
        self._preemption, self._cursor, self._recorder = preemption, cursor, recorder
        self._blindness, self._ranks, self._events, self._release = blindness, ranks, events, release
        self._trials = trials
        self.closed = False
        self._stopped = False

    def flags(self) -> dict[str, bool]:
        return {"sigterm": self._preemption.received}

    def after_step(self, result: StepResult) -> None:
        """May end the process, or raise TrainingStopped."""
        if result.shared.flags["sigterm"]:  # every rank, whichever was sent the signal
            self._preemption.hold()
            self._checkpoints.save_last(self._progress.position, "SIGTERM")
            if self._preemption.fatal:
                self._shut("stopped")
            self._preemption.pass_on()
        if stop := next((each for each in result.plan if each.action == "stop" and each.applied), None):
            self._stopped = True
            self._recorder.save_evidence(result.step)
            self._checkpoints.save_last(self._progress.position, "stopped")
            why = "; ".join(filter(None, (stop.verdict.reason, stop.instead_of)))
            raise TrainingStopped(
                f"Stopped at step {result.step} by {stop.verdict.rule}: {why}. "
                f"`fp8guard explain {self._run_dir}` shows the evidence."
            )

    def close(self, *, failed: bool, may_save: bool) -> None:
        """`may_save` only if the state is whole and all ranks are known to be closing."""
        if self.closed:
            return
        try:
            self._trials.cancel()
            if may_save:
                self._save()
        finally:
            self._shut("stopped" if self._stopped else "failed" if failed else "finished")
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
        self._blindness.report_unseen()
        self._checkpoints.close()
        self._events.note("close", f"{status} after {self._progress.position.step} steps", quiet=True)
        self._release(status)
