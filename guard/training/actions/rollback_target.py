"""Find the state that a rollback returns to, in memory or on disk."""

from collections.abc import Mapping
from dataclasses import dataclass

from fp8guard.rules.engine import Engine
from fp8guard.rules.intervention import NotApplicable
from fp8guard.training.checkpoint.manager import CheckpointManager
from fp8guard.training.checkpoint.recall import Recall, Recalled
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.state.snapshots import Snapshots
from fp8guard.training.state.training_state import Snapshot


@dataclass(frozen=True)
class RollbackTarget:
    saved: Snapshot
    trusted: bool = True

    @property
    def checkpoint(self) -> str | None:
        return self.saved.name if isinstance(self.saved, Recalled) else None

    @property
    def same_ranks(self) -> bool:
        return not isinstance(self.saved, Recalled) or self.saved.same_ranks


class RollbackTargets:
    """Every method is collective."""

    def __init__(
        self,
        snapshots: Snapshots,
        checkpoints: CheckpointManager,
        recall: Recall,
        engine: Engine,
        ranks: Ranks,
    ) -> None:
        self._recall = recall
        self._snapshots, self._checkpoints, self._engine, self._ranks = snapshots, checkpoints, engine, ranks
        self._furthest = -1  # the most updates in any state that a rule has gone back to
        self._returns = 0  # rollbacks by a rule since that last grew
        self._last = -1, -1  # the last rollback by a rule: its step, and the step that it restored

    def find(self, step: int, min_steps_back: int, *, by_rule: bool) -> RollbackTarget | None:
        """Only a rule goes further back when the last rollback has failed."""
        last_step, last_origin = self._last
        newest = next(reversed(self._snapshots.trusted), None)
        snapshot = self._snapshots.choose(step, min_steps_back) if by_rule else newest
        latest = step - min_steps_back  # no state newer than this is good enough
        if by_rule and self._snapshots.failed(step) and self._recall.newest_origin() <= last_step:
            latest = min(latest, last_origin - 1)
        if snapshot is None or snapshot.position.step > latest:
            before = step + 1 if snapshot is None else snapshot.position.step
            # While the disk hangs, a snapshot that is too new is better than waiting for it.
            answers = self._checkpoints.saver.wait() or snapshot is None
            if answers and (
                found := self._recall.find(latest, before, by_restart=by_rule and snapshot is None)
            ):
                return RollbackTarget(found)
        return None if snapshot is None else RollbackTarget(snapshot)

    def load(self, target: RollbackTarget) -> None:
        """A trainer's checkpoint can be read only now, between steps."""
        if isinstance(target.saved, Recalled) and target.saved.trainers is not None:
            self._recall.restore(target.saved)

    def require_progress(self, target: RollbackTarget) -> None:
        """Rollbacks that get the run no further share one budget, however far apart. Raises NotApplicable."""
        budget = self._engine.budgets.of("rollback")
        if target.saved.position.updates <= self._furthest and self._returns >= budget.limit:
            raise NotApplicable(
                f"the run has gone back {self._returns} times without getting further", fallback=budget.then
            )

    def state_is_corrupt(self) -> bool:
        return any(self._ranks.all_gather_object(self._snapshots.check_live()))

    def returned_to(self, target: RollbackTarget, step: int, *, by_rule: bool) -> None:
        """Forget every state that came after this one."""
        origin = target.saved.position.step
        self._checkpoints.returned_to(origin, trusted=target.trusted)
        if by_rule:
            updates = target.saved.position.updates
            self._returns = 1 if updates > self._furthest else self._returns + 1
            self._furthest, self._last = max(updates, self._furthest), (step, origin)
        self._snapshots.returned_to(origin, step, by_rule=by_rule, repeated=self._returns > 1)

    def state_dict(self) -> dict[str, int]:
        return {"furthest": self._furthest, "returns": self._returns}

    def load_state_dict(self, state: Mapping[str, int] | None) -> None:
        self._furthest, self._returns = (state["furthest"], state["returns"]) if state else (-1, 0)
