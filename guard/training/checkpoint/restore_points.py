"""Keep states that a rollback can return to: snapshots in memory, and checkpoints on disk."""

import dataclasses
from collections.abc import Callable, Mapping

from fp8guard.training.checkpoint.manager import CheckpointManager
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.progress import Progress
from fp8guard.training.state.data_loader import DataCursor
from fp8guard.training.state.snapshots import Snapshots
from fp8guard.training.state.trust import Trust


class RestorePoints:
    def __init__(
        self,
        progress: Progress,
        trust: Trust,
        snapshots: Snapshots,
        checkpoints: CheckpointManager,
        cursor: DataCursor,
        ranks: Ranks,
    ) -> None:
        self._progress, self._trust, self._ranks = progress, trust, ranks
        self._snapshots, self._checkpoints, self._cursor = snapshots, checkpoints, cursor

    def flags(self) -> dict[str, bool]:
        """What this rank knows from a clock or a disk, and all must agree on."""
        snapshot = self._snapshots.wanted(self._progress.step)
        return {"snapshot": snapshot, "saved": self._checkpoints.saver.ready}

    def keep_start(self, run: Mapping[str, float]) -> None:
        """Before the first update since the start or a load. By then the user has loaded all they will."""
        if not (self._snapshots.wants_first and self._cursor.untrained) or run["nonfinite"]:
            return
        position = self._progress.position
        peak = max(position.peak_lr, run.get("lr", 0.0))
        with self._cursor.taken_back():
            own = self._snapshots.take_first(
                dataclasses.replace(position, loss=run.get("loss"), peak_lr=peak)
            )
        if not any(self._ranks.all_gather_object(own)):
            self._snapshots.trust_first()

    def follow(self, flags: Mapping[str, int], *, healthy: bool, corrupt: bool) -> None:
        """Count one step towards trust, before its remedies."""
        self._trust.follow(healthy=healthy)
        self._snapshots.follow(self._progress.position.step, corrupt=corrupt)
        self._checkpoints.follow(corrupt=corrupt, all_ready=flags["saved"] == self._ranks.size)

    def save(self, flags: Mapping[str, int], usual_loss: Callable[[], float | None]) -> None:
        """Take what is due, after the step's remedies."""
        position = self._progress.position
        if flags["snapshot"] == self._ranks.size and self._trust.streak:
            self._snapshots.take(dataclasses.replace(position, loss=usual_loss()))
        self._checkpoints.end_step(position)
