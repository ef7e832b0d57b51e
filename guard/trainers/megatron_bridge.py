"""Guard Megatron-Bridge's `pretrain()` and `finetune()`, which build the model and the optimizer."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

from fp8guard.trainers import settings
from fp8guard.trainers._megatron_loop import Arguments, Loop
from fp8guard.trainers.patches import attributes
from fp8guard.trainers.side_effects import undone


def install(*, replay: bool = True, **options: Any) -> "Training":
    """Guard every `pretrain()` and `finetune()` from now on, on every rank.

    The options are those of `megatron.attach`.
    """
    return Training(options, replay=replay)


class Training(Loop):
    def __init__(self, options: dict[str, Any], *, replay: bool) -> None:
        pretrain, train, evaluation, checkpointing = (
            importlib.import_module(f"megatron.bridge.training.{name}")
            for name in ("pretrain", "train", "eval", "checkpointing")
        )
        self._state: Any = None  # its GlobalState
        super().__init__(options, replay, train, checkpointing)
        self._intercept(pretrain, "train", self._train)
        self._intercept(evaluation, "evaluate", self._evaluate)
        self._intercept(checkpointing, "load_checkpoint", self._choose)
        self._intercept(checkpointing, "save_checkpoint", self._save)

    def _note(self, given: Arguments) -> None:
        self._state = given.get("global_state") or given["state"]

    @property
    def _config(self) -> Any:
        return self._state.cfg.checkpoint

    def _placed(self) -> dict[str, Any]:
        logger = self._state.cfg.logger
        run_dir = settings.run_dir_under(self._config.save or logger.tensorboard_dir)
        return settings.placed(self._options, run_dir, logger.wandb_exp_name)

    def _setting(self, name: str) -> Any:
        # Its checkpoints and Megatron-LM's can be exchanged, and these two fields have other names here.
        name = name.replace("decoder_", "num_layers_in_").replace("_pipeline_num_layers", "_pipeline_stage")
        return getattr(self._state.cfg.model, name, None)

    def _iteration(self, given: Arguments) -> int:
        return int(self._state.train_state.step)

    def _counters(self) -> Sequence[Any]:
        return [self._state]

    def _write(self, figures: Callable[[], dict[str, float]], iteration: int) -> None:
        state = self._state
        if iteration % state.cfg.logger.tensorboard_log_interval == 0:
            if writer := state.tensorboard_logger:
                for name, value in figures().items():
                    writer.add_scalar(name, value, iteration)
            if wandb := state.wandb_logger:
                wandb.log(figures(), iteration)
            if mlflow := state.mlflow_logger:
                mlflow.log_metrics(figures(), step=iteration)

    def _save_now(self, given: Arguments) -> None:
        self._training.save_checkpoint_and_time(**given)
        given["checkpoint_manager"].finalize_async_saves(state=self._state, blocking=True)

    def _loader(self, given: Arguments) -> tuple[Any, Callable[[], object] | None]:
        state, manager = self._state, given["checkpoint_manager"]
        context = getattr(manager, "checkpointing_context", None)

        def load() -> None:
            # It would replace the step count, and the counts of consumed samples.
            with undone(state), attributes(self._config, finetune=False, load_optim=True, load_rng=False):
                self._checkpointing.load_checkpoint(
                    state, given["model"], given["optimizer"], None, checkpointing_context=context
                )

        return context, load if self._config.save_optim else None
