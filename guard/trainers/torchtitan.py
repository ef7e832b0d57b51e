"""Guard torchtitan's Trainer, or the `Optim` of a loop of your own."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torchtitan.components.optim import Optim

from fp8guard.errors import GuardError
from fp8guard.trainers import settings
from fp8guard.trainers._torchtitan_checkpoints import TitanCheckpoints
from fp8guard.trainers.averages import InPlace, with_averages
from fp8guard.trainers.side_effects import fresh, undone
from fp8guard.trainers.trainer_guard import TrainerGuard, UpdateDropped, attach_guard
from fp8guard.training.callbacks import LossClosure
from fp8guard.training.options import OptionError

# On a GPU the assertion ends all use of the device, so that step could never be read or recorded.
_ASSERTS = "torchtitan ends the job at a NaN, before a later step could judge it"


def attach(trainer: Any, *, replay: bool = True, **options: Any) -> TrainerGuard:
    """Guard a built Trainer, or an `Optim`, on every rank. The options are those of `fp8guard.attach`.

    `replay=False` keeps the guard from running a step's passes again to find an incident's cause.
    """
    engine = getattr(trainer, "engine", None)
    optim = getattr(engine, "optim", trainer)
    if not isinstance(optim, Optim):
        raise OptionError(
            f"attach takes a torchtitan Trainer or Optim, not a {type(trainer).__name__}. For an "
            "OptimizersContainer alone, use fp8guard.attach(model_parts, optimizers)."
        )
    settings.check_replay(replay)
    if optim.config.enable_cuda_graph and optim._run_update != optim._update:
        raise GuardError(
            "The optimizer's step runs from a CUDA graph, where the guard cannot drop an update. "
            "Set optim.enable_cuda_graph=False."
        )
    options = settings.clipped_once(settings.checked(options), optim.config.max_norm, "max_norm")
    if engine is not None:
        options = settings.placed(options, settings.run_dir_under(engine.output_dir), _run_name(engine))
        if engine._forward_backward_cuda_graph_enabled:
            options["cuda_graphs"], replay = True, False
    options["scheduler"] = optim.lr_schedulers
    if optim.ema is not None:
        options = with_averages(options, ema=InPlace(optim.ema))
    guard = attach_guard(list(optim.optimizers.model_parts), optim.optimizers, options, waits=_ASSERTS)
    steps = _Steps(guard, optim)
    if engine is not None:
        steps.follow(engine, replay=replay)
        if hasattr(getattr(engine, "checkpointer", None), "_load_checkpoint"):
            TitanCheckpoints(guard, trainer, {**options, "run_dir": guard.run_dir})
        _follow_trainer(guard, trainer)
    return guard


def _run_name(engine: Any) -> str | None:
    """A dump folder of the user's own names the run. Every job's default one is `outputs`."""
    return engine.model_cls.__name__ if os.path.basename(engine.output_dir) == "outputs" else None


class _Steps:
    """`Optim` clips, asserts that all is finite, and updates. The verdict has to come before the assert."""

    def __init__(self, guard: TrainerGuard, optim: Any) -> None:
        self._guard, self._optim = guard, optim
        mesh = optim.parallelism_context.get_optional_mesh("loss")
        self._shares = 1 if mesh is None else mesh.size()
        self._loss: torch.Tensor | None = None
        self._tokens: torch.Tensor | None = None
        self._replay: LossClosure | None = None
        guard.patches.wrap(optim, "step", self._step)
        guard.patches.wrap(optim, "_run_update", self._update)
        guard.patches.wrap(optim.gradient_clipper, "clip_grad_norm_", self._clip)

    def _own(self, loss: torch.Tensor) -> torch.Tensor | None:
        """The ranks' losses add up to the step's, and the guard takes their mean. Other stages hold -1."""
        return loss.detach() * self._shares if self._optim.pp_has_last_stage else None

    def follow(self, engine: Any, *, replay: bool) -> None:
        context = engine.parallelism_context
        # Preprocessing counts tokens, and would do so again.
        replay = replay and not engine.config.training.preprocess_microbatch_groups_lazily

        def count(original: Callable[..., Any], **kwargs: Any) -> Any:
            before = engine.ntokens_seen
            result = original(**kwargs)
            labelled = torch.as_tensor(kwargs["global_loss_token_counts"]).any()
            self._tokens = labelled * ((engine.ntokens_seen - before) / (context.tp * context.pp))
            return result

        def keep(original: Callable[..., Any], *args: Any) -> Any:
            kept = fresh(args)

            def rerun() -> torch.Tensor | None:
                with undone(engine):
                    return self._own(original(*fresh(kept)).loss)

            self._replay = rerun
            return original(*args)

        def declare(original: Callable[..., Any], *args: Any) -> Any:
            with self._guard.training_pass():
                return original(*args)

        self._guard.patches.wrap(engine, "forward_backward", count)
        self._guard.patches.wrap(engine, "_run_forward_backward", declare)
        if replay:
            self._guard.patches.wrap(engine, "_run_forward_backward", keep)

    def _step(self, original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        norm = original(*args, **kwargs)
        self._guard.settle()
        return norm

    def _update(self, original: Callable[..., Any], loss: torch.Tensor) -> Any:
        self._loss = self._own(loss)
        try:
            return original(loss)
        except UpdateDropped as dropped:
            return dropped.args[0]
        finally:
            self._replay = None

    def _clip(self, original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        norm = self._guard.unclipped_norm = original(*args, **kwargs)
        if not self._guard.judge(self._loss, self._tokens, self._replay):
            raise UpdateDropped(norm)
        return norm


def _follow_trainer(guard: TrainerGuard, trainer: Any) -> None:
    def train(original: Callable[[], None]) -> None:
        try:
            original()
        except BaseException as error:
            guard.fail(error)
            raise

    def close(original: Callable[[], None]) -> None:
        guard.close()
        original()

    def log(original: Callable[..., None], *args: Any, extra_metrics: Any = None, **kwargs: Any) -> None:
        original(*args, extra_metrics={**(extra_metrics or {}), **guard.figures()}, **kwargs)

    def log_validation(original: Callable[..., None], loss: float, *args: Any, **kwargs: Any) -> None:
        if trainer.engine.pp_has_last_stage:
            guard.log(val_loss=loss)
        original(loss, *args, **kwargs)

    guard.patches.wrap(trainer, "train", train)
    guard.patches.wrap(trainer, "close", close)
    guard.patches.wrap(trainer.metrics_processor, "log", log)
    guard.patches.wrap(trainer.metrics_processor, "log_validation", log_validation)
