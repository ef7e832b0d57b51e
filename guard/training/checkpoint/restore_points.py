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
        self._starting = False

    def flags(self) -> dict[str, bool]:
        """What this rank knows from a clock or a disk, and all must agree on."""
        snapshot = self._snapshots.wanted(self._progress.step)
        saved, misjudged = self._checkpoints.saver.ready, self._snapshots.misjudged()
        return {"snapshot": snapshot, "saved": saved, "memory_misjudged": misjudged}

    def before_measuring(self) -> None:
        """Keep the state from before the first update. By now the user has loaded all that they will."""
        self._starting = self._snapshots.wants_first and self._cursor.untrained
        if self._starting:
            with self._cursor.taken_back():
                self._snapshots.take(self._progress.position, before_update=True)

    def after_agreeing(self, run: Mapping[str, float]) -> None:
        if self._starting:
            now = self._progress.position
            start = dataclasses.replace(
                now, loss=run.get("loss"), peak_lr=max(now.peak_lr, run.get("lr", 0.0))
            )
            self._snapshots.settle_first(None if run["nonfinite"] or run["corrupt_state"] else start)

    def follow(self, flags: Mapping[str, int], *, healthy: bool, corrupt: bool) -> None:
        """Count one step towards trust, before its remedies."""
        self._trust.follow(healthy=healthy)
        self._snapshots.follow(self._progress.position.step, corrupt=corrupt)
        self._checkpoints.follow(corrupt=corrupt, all_ready=flags["saved"] == self._ranks.size)

    def save(self, flags: Mapping[str, int], usual_loss: Callable[[], float | None]) -> None:
        """Take what is due, after the step's remedies."""
        position = self._progress.position
        if flags["memory_misjudged"]:
            self._snapshots.plan_again(self._ranks.all_gather_object)
        elif flags["snapshot"] == self._ranks.size and self._trust.streak:
            self._snapshots.take(dataclasses.replace(position, loss=usual_loss()))
        self._checkpoints.end_step(position)
