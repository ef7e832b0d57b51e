"""The `checkpoint` action: save in the trainer's format, for its resume, and in the guard's, for export."""

from collections.abc import Sequence

from fp8guard.rules.intervention import Intervention, NotApplicable
from fp8guard.training.actions.action import Action
from fp8guard.training.callbacks import LossClosure
from fp8guard.training.checkpoint.manager import CheckpointManager
from fp8guard.training.checkpoint.trainer import TrainerCheckpoints


class SaveCheckpoint(Action):
    def __init__(self, checkpoints: CheckpointManager, trainer: TrainerCheckpoints) -> None:
        self._checkpoints, self._trainer = checkpoints, trainer

    def plan(self, wish: Intervention, replay: LossClosure | None) -> Intervention:
        if wish.applied and not self._trainer.can_save() and (why := self._checkpoints.objection()):
            raise NotApplicable(why)
        return wish

    def after_update(self, plan: Sequence[Intervention]) -> None:
        if any(each.applied for each in plan):
            self._trainer.asked = True
            if not (self._trainer.can_save() and self._checkpoints.objection()):
                self._checkpoints.ask()
