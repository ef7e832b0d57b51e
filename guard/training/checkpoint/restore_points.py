"""Keep states that a rollback can return to: snapshots in memory, and checkpoints on disk."""

import dataclasses
from collections.abc import Callable, Mapping

from fp8guard.training.callbacks import Callback, Step
from fp8guard.training.checkpoint.manager import CheckpointManager
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.flags import Flag, Flags
from fp8guard.training.progress import Progress
from fp8guard.training.state.data_loader import DataCursor
from fp8guard.training.state.snapshots import Snapshots
from fp8guard.training.state.trust import Trust


class RestorePoints(Callback):
    def __init__(
        self,
        progress: Progress,
        trust: Trust,
        snapshots: Snapshots,
        checkpoints: CheckpointManager,
        cursor: DataCursor,
        ranks: Ranks,
        usual_loss: Callable[[], float | None],
    ) -> None:
        self._progress, self._trust, self._ranks, self._usual_loss = progress, trust, ranks, usual_loss
        self._snapshots, self._checkpoints, self._cursor = snapshots, checkpoints, cursor
        self._starting = False
        self.due_next = False
        """Whether the ranks have agreed on a snapshot after the coming step."""

    def pre_step(self) -> None:
        """Keep the state from before the first update. By now the user has loaded all that they will."""
        self._starting = self._snapshots.wants_first and self._cursor.untrained
        if self._starting:
            with self._cursor.taken_back():
                self._snapshots.take(self._progress.position, before_update=True)

    def flags(self) -> Flags:
        return {
            Flag.SNAPSHOT_DUE: self._snapshots.wanted(self._progress.step),
            Flag.SNAPSHOT_STALE: self._snapshots.stale,
            Flag.SNAPSHOT_NEXT: self._snapshots.wanted(self._progress.step + 1),
            Flag.SAVE_READY: self._checkpoints.saver.ready,
            Flag.MEMORY_MISJUDGED: self._snapshots.misjudged(),
        }

    def needs_wait(self) -> bool:
        return self._starting or self._checkpoints.is_due(self._progress.step + 1)

    def post_launch(self, flags: Flags) -> None:
        if flags[Flag.SNAPSHOT_DUE]:
            self._snapshots.take(self._progress.after(updated=True))

    def post_exchange(self, run: Mapping[str, float]) -> None:
        if self._starting:
            now = self._progress.position
            start = dataclasses.replace(
                now, loss=run.get("loss"), peak_lr=max(now.peak_lr, run.get("lr", 0.0))
            )
            self._snapshots.settle_first(None if run["nonfinite"] or run["corrupt_state"] else start)

    def post_update(self, step: Step) -> None:
        corrupt = bool(step.run["corrupt_state"])
        if corrupt or not step.run.get("empty_batch"):  # which says nothing about the weights
            self._trust.follow(healthy=step.healthy)
        if step.votes.any(Flag.SNAPSHOT_STALE):
            self._snapshots.take_again()
        self._snapshots.follow(self._progress.position.step, corrupt=corrupt)
        self._checkpoints.follow(corrupt=corrupt, all_ready=step.votes.all(Flag.SAVE_READY))

    def on_step_end(self, step: Step) -> None:
        position = self._progress.position
        self.due_next = step.votes.all(Flag.SNAPSHOT_NEXT) and self._trust.streak > 0
        due = step.votes.all(Flag.SNAPSHOT_DUE)
        kept = dataclasses.replace(position, loss=self._usual_loss()) if due and self._trust.streak else None
        if step.late and due:
            self._snapshots.confirm(position.step, kept)
        if step.votes.any(Flag.MEMORY_MISJUDGED):
            self._snapshots.plan_again(self._ranks.all_gather_object)
            self.due_next = False  # there may be no room for it now
        elif kept and not step.late:
            self._snapshots.take(kept)
        if not step.late:
            self._checkpoints.end_step(position)
