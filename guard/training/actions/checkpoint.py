"""The `checkpoint` action: save the newest trusted state to disk."""

from collections.abc import Sequence

from fp8guard.rules.intervention import Intervention, NotApplicable
from fp8guard.training.actions.action import Action
from fp8guard.training.callbacks import LossClosure
from fp8guard.training.checkpoint.manager import CheckpointManager


class SaveCheckpoint(Action):
    def __init__(self, checkpoints: CheckpointManager) -> None:
        self._checkpoints = checkpoints

    def plan(self, wish: Intervention, replay: LossClosure | None) -> Intervention:
        if wish.applied and (why := self._checkpoints.objection()):
            raise NotApplicable(why)
        return wish

    def after_update(self, plan: Sequence[Intervention]) -> None:
        if any(each.applied for each in plan):
            self._checkpoints.ask()
