"""The callback that `fp8guard run` gives to Lightning. It is a class, since spawning strategies pickle it."""

from typing import Any

from fp8guard.trainers import lightning
from fp8guard.trainers.launch import process
from fp8guard.trainers.launch.session import Session


class GuardCallback(lightning.GuardCallback):
    """Lightning files a callback's state under its class's name, so checkpoints fit either class."""

    def _is_needed(self, trainer: Any) -> bool:
        own = (each for each in trainer.callbacks if isinstance(each, lightning.GuardCallback))
        return not _session().guarded and all(each is self for each in own)

    def _follow_checkpoints(self, trainer: Any) -> None:
        if self._is_needed(trainer):
            super()._follow_checkpoints(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._is_needed(trainer):
            with _session().starting(self.stop):
                super().on_train_start(trainer, pl_module)


def _session() -> Session:
    session = process.session()
    assert session is not None, "only a launched process makes this callback"
    return session
