"""Guard a plain Accelerate loop."""

import os
from collections.abc import Callable
from typing import Any

from fp8guard.trainers import _accelerate_shared as steps
from fp8guard.trainers import settings
from fp8guard.trainers.trainer_guard import STATE_FILE, TrainerGuard
from fp8guard.training.options import OptionError
from fp8guard.training.rerun.runner import LossClosure


def attach(accelerator: Any, *, replay: LossClosure | None = None, **options: Any) -> TrainerGuard:
    """Guard all that `accelerator.prepare` has been given. The loop stays as it is.

    `replay` recomputes the loss of the step under way. The options are those of `fp8guard.attach`.
    """
    from accelerate import Accelerator

    if not isinstance(accelerator, Accelerator):
        raise OptionError(f"attach takes an accelerate.Accelerator, not a {type(accelerator).__name__}.")
    if not accelerator._models or not accelerator._optimizers:
        raise OptionError("Call accelerator.prepare(model, optimizer) before attach.")
    if replay is not None and not callable(replay):
        raise OptionError(f"replay must be a function that returns the loss, not {replay!r}.")
    return attach_to(accelerator, list(accelerator._optimizers), replay, options)


def attach_to(
    accelerator: Any, optimizers: list[Any], replay: LossClosure | None, options: dict[str, Any]
) -> TrainerGuard:
    """Guard these of its optimizers. What belongs only to its other ones is left out."""
    others = [optimizer for optimizer in accelerator._optimizers if optimizer not in optimizers]
    retired = _weights(others) - _weights(optimizers)
    models = [
        model
        for model in accelerator._models
        if retired.isdisjoint(own := set(map(id, model.parameters()))) or own & _weights(optimizers)
    ]
    defaults = {
        "run_dir": settings.run_dir_under(accelerator.project_dir),
        "scheduler": [each for each in accelerator._schedulers if not set(each.optimizers) & set(others)],
    }
    options = defaults | settings.checked(options, supplied=("scaler",))
    guard = steps.start(accelerator, models, optimizers, options)
    _Loop(guard, accelerator, optimizers, replay)
    _follow_checkpoints(guard, accelerator)

    def log(original: Callable[..., None], values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        original({**values, **guard.figures()}, *args, **kwargs)

    def end_training(original: Callable[[], None]) -> None:
        guard.close()  # first: the process group goes with the original
        original()

    guard.patches.wrap(accelerator, "log", log)
    guard.patches.wrap(accelerator, "end_training", end_training)
    return guard


def _weights(optimizers: list[Any]) -> set[int]:
    return {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}


class _Loop:
    def __init__(
        self, guard: TrainerGuard, accelerator: Any, optimizers: list[Any], replay: LossClosure | None
    ) -> None:
        self._guard, self._accelerator, self._replay = guard, accelerator, replay
        self._optimizers = optimizers
        self._stepped: set[int] = set()
        self._judging = False
        guard.patches.wrap(accelerator, "backward", self._backward)
        for index, optimizer in enumerate(self._optimizers):
            guard.patches.wrap(optimizer, "step", lambda *a, index=index, **k: self._step(index, *a, **k))

    def _backward(self, original: Callable[..., None], loss: Any, **kwargs: Any) -> None:
        if not self._judging:  # or it is the replay's
            self._guard.require_one_loss()
            self._guard.observe(loss)
        original(loss, **kwargs)

    def _step(self, index: int, original: Callable[..., None], closure: Any = None) -> None:
        if not self._accelerator.sync_gradients:
            return original(closure)
        if closure is not None:
            raise OptionError(
                "The guard needs the gradients before optimizer.step(), so it takes no closure."
            )
        self._judging = True
        try:
            allowed = self._guard.judge(replay=self._replay)
        finally:
            self._judging = False
        original() if allowed else steps.drop_update(self._optimizers[index])
        self._stepped.add(index)
        if len(self._stepped) == len(self._optimizers):
            self._stepped.clear()
            self._guard.settle()
        return None


def _follow_checkpoints(guard: TrainerGuard, accelerator: Any) -> None:
    """A file of its own: `register_for_checkpointing` would make every earlier checkpoint fail to load."""

    def save_state(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def save(_models: Any, _weights: Any, folder: str) -> None:
            accelerator.save(guard.state_dict(), os.path.join(folder, STATE_FILE))

        with accelerator.register_save_state_pre_hook(save):
            return original(*args, **kwargs)

    def load_state(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        folders: list[str] = []
        with accelerator.register_load_state_pre_hook(lambda _models, folder: folders.append(folder)):
            original(*args, **kwargs)
        guard.load_from(folders[0])

    guard.patches.wrap(accelerator, "save_state", save_state)
    guard.patches.wrap(accelerator, "load_state", load_state)
