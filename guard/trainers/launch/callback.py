"""The callback that `fp8guard run` gives to Lightning. It is a class, since spawning strategies pickle it."""

from typing import Any

from fp8guard.trainers import lightning
from fp8guard.trainers.launch import process


class GuardCallback(lightning.GuardCallback):
    """Lightning files a callback's state under its class's name, so checkpoints fit either class."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        session = process.session()
        assert session is not None, "only a launched process makes this callback"
        own = (each for each in trainer.callbacks if isinstance(each, lightning.GuardCallback))
        if not session.guarded and all(each is self for each in own):
            with session.starting(self.stop):
                super().on_train_start(trainer, pl_module)
