"""Find the state that a rollback returns to, and go there."""

import copy
from dataclasses import dataclass
from typing import Any

from fp8guard.rules import RollbackOptions
from fp8guard.training.optimization import Optimization
from fp8guard.training.snapshots import Snapshots
from fp8guard.training.state import Progress, Snapshot, TrainingState


@dataclass(frozen=True)
class Destination:
    snapshot: Snapshot
    options: RollbackOptions
    losses: dict[str, Any]  # for the journal: what going back costs


class Rollbacks:
    def __init__(self, state: TrainingState, snapshots: Snapshots, optimization: Optimization) -> None:
        self._state, self._snapshots, self._optimization = state, snapshots, optimization
        self.progress = Progress()

    def to(self, snapshot: Snapshot, options: RollbackOptions | None = None) -> Destination:
        then, now = snapshot.progress, self.progress
        losses = {
            "restored_step": then.step,
            "steps_lost": max(now.updates - then.updates, 0),
            "tokens_lost": max(now.tokens - then.tokens, 0.0) if now.tokens else None,
        }
        return Destination(snapshot, options or RollbackOptions(), losses)

    def find(self, options: RollbackOptions) -> Destination | None:
        snapshot = self._snapshots.choose(self.progress.step, options.min_steps_back)
        return None if snapshot is None else self.to(snapshot, options)

    def go(self, destination: Destination, *, by_rule: bool) -> None:
        snapshot, step = destination.snapshot, self.progress.step
        self._state.restore(snapshot)
        self._optimization.zero_gradients()
        self._snapshots.returned_to(snapshot, step, on_trial=by_rule)
        self.progress = copy.copy(snapshot.progress)
        self.progress.step = step
