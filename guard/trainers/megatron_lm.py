"""Guard Megatron-LM's `pretrain()`, which builds the model and the optimizer itself."""

import importlib
from collections.abc import Callable
from typing import Any

from fp8guard.trainers import settings
from fp8guard.trainers._megatron_loop import Arguments, Loop
from fp8guard.trainers.side_effects import undone


def install(*, replay: bool = True, **options: Any) -> "Pretraining":
    """Guard every `pretrain()` from now on, on every rank. The options are those of `megatron.attach`."""
    return Pretraining(options, replay=replay)


class Pretraining(Loop):
    def __init__(self, options: dict[str, Any], *, replay: bool) -> None:
        training = importlib.import_module("megatron.training.training")
        super().__init__(
            options, replay, training, importlib.import_module("megatron.training.checkpointing")
        )
        self._intercept(training, "train", self._train)
        self._intercept(training, "evaluate", self._evaluate)
        self._intercept(training, "load_checkpoint", self._choose)
        self._intercept(training, "save_checkpoint", self._save)

    @property
    def _config(self) -> Any:
        return self._training.get_args()

    def _placed(self) -> dict[str, Any]:
        args = self._config
        run_dir = settings.run_dir_under(args.save or args.tensorboard_dir)
        return settings.placed(self._options, run_dir, getattr(args, "wandb_exp_name", None))

    def _setting(self, name: str) -> Any:
        return getattr(self._config, name, None)

    def _iteration(self, given: Arguments) -> int:
        return int(given.get("iteration", self._config.iteration))

    def _write(self, figures: Callable[[], dict[str, float]], iteration: int) -> None:
        if iteration % self._config.tensorboard_log_interval == 0:
            if writer := self._training.get_tensorboard_writer():
                for name, value in figures().items():
                    writer.add_scalar(name, value, iteration)
            if wandb := self._training.get_wandb_writer():
                wandb.log(figures(), iteration)

    def _save_now(self, given: Arguments) -> None:
        self._training.save_checkpoint_and_time(**given)
        self._training.maybe_finalize_async_save(blocking=True)

    def _loader(self, given: Arguments) -> tuple[Any, Callable[[], object] | None]:
        args, context = self._config, given.get("checkpointing_context")

        def load() -> None:
            with undone(args):  # it sets the counts of consumed samples
                vars(args).update(finetune=False, no_load_optim=False, no_load_rng=True)
                self._checkpointing.load_checkpoint(
                    given["model"], given["optimizer"], None, checkpointing_context=context
                )

        return context, None if args.no_save_optim else load
