"""Guard a Lightning Trainer."""

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from fp8guard.errors import GuardError
from fp8guard.trainers import settings
from fp8guard.trainers._lightning_checkpoints import LightningCheckpoints
from fp8guard.trainers.averages import Averages, in_callbacks, with_averages
from fp8guard.trainers.micro_batches import MicroBatches, count_tokens
from fp8guard.trainers.patches import silenced
from fp8guard.trainers.side_effects import Generation, fresh, undone
from fp8guard.trainers.trainer_guard import TrainerGuard, UpdateDropped, attach_guard
from fp8guard.training.options import OptionError
from fp8guard.training.waiting import REPLAY

_VALIDATION_LOSSES = ("val_loss", "val/loss", "valid_loss", "validation_loss")
_MANUAL = "the module steps its optimizers itself"
_OWN_BACKWARD = (
    "The guard cannot follow a strategy that runs the backward pass outside Lightning, as NeMo's "
    "MegatronStrategy does. Train with Megatron-LM or Megatron Core, or without the guard."
)


def _bases() -> list[type]:
    """Lightning comes under two names, and each one's Trainer takes only its own callbacks."""
    names = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    only_old = not importlib.util.find_spec("lightning") and importlib.util.find_spec("pytorch_lightning")
    names = names or ["pytorch_lightning" if only_old else "lightning.pytorch"]
    return [importlib.import_module(name).Callback for name in names]


def _output_dir(trainer: Any) -> str:
    """The folder of this version of the experiment, as ModelCheckpoint chooses it."""
    folder = trainer.default_root_dir
    if (logger := trainer.logger) is not None and trainer.is_global_zero:
        version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
        folder = os.path.join(logger.save_dir or folder, str(logger.name), version)
    return str(trainer.strategy.broadcast(folder))


def _run_name(trainer: Any, folder: str) -> str | None:
    """The folder alone is `version_0` in every experiment."""
    if (logger := trainer.logger) is None:
        return None
    named = logger.name not in (None, "", "lightning_logs")
    experiment = logger.name if named else type(trainer.lightning_module).__name__
    return f"{experiment}-{os.path.basename(folder)}".rstrip("-")


class GuardCallback(*_bases()):  # type: ignore[misc]
    """Guards every `trainer.fit`. The options are those of `fp8guard.attach`.

    `replay=False` keeps the guard from calling `training_step` again to find an incident's cause.
    """

    def __init__(self, *, replay: bool = True, **options: Any) -> None:
        if not isinstance(replay, bool):
            raise OptionError(f"replay must be True or False, not {replay!r}.")
        self._options, self._replay = settings.checked(options), replay
        self._guard: TrainerGuard | None = None
        self._fit: _Fit | None = None
        self._checkpoints: LightningCheckpoints | None = None
        self._state: dict[str, Any] = {}  # from a checkpoint before a fit, and for one after it

    @property
    def guard(self) -> TrainerGuard:
        """The guard of the `fit` under way, or of the last one."""
        if self._guard is None:
            raise GuardError("The guard starts with trainer.fit.")
        return self._guard

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if "deepspeed" in type(trainer.strategy).__name__.lower():
            raise GuardError(
                "The guard cannot stop an update under DeepSpeed, which keeps the gradients to itself. "
                "Use the DDP or model-parallel strategy."
            )
        if type(trainer.strategy).__name__ == "FSDPStrategy":
            raise GuardError(
                "The guard does not support FSDP1, which strategy='fsdp' uses. "
                "Use ModelParallelStrategy, which runs FSDP2."
            )
        if any(kind.__name__ == "MegatronStrategy" for kind in type(trainer.strategy).__mro__):
            raise GuardError(_OWN_BACKWARD)
        self._state = {}
        self._follow_checkpoints(trainer)

    def _follow_checkpoints(self, trainer: Any) -> None:
        self._checkpoints = LightningCheckpoints(trainer, lambda: self._placed(trainer), self.state_key)

    def _placed(self, trainer: Any) -> dict[str, Any]:
        folder = _output_dir(trainer)
        given = settings.clipped_once(self._options, trainer.gradient_clip_val, "gradient_clip_val")
        return settings.placed(given, settings.run_dir_under(folder), _run_name(trainer, folder))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        options = {
            **self._placed(trainer),
            "scheduler": [config.scheduler for config in trainer.lr_scheduler_configs],
            "scaler": getattr(trainer.precision_plugin, "scaler", None),
        }
        averages = Averages([pl_module], lambda: in_callbacks(trainer.callbacks))
        options = with_averages(options, averages=averages)
        waits = _MANUAL if not pl_module.automatic_optimization else REPLAY if self._replay else None
        self._guard = attach_guard(pl_module, list(trainer.optimizers), options, waits=waits)
        self._guard.patches.wrap(trainer.fit_loop, "on_run_end", self._on_run_end)
        # Callbacks go on to measure the weights, to average them, or to end the run over what they find.
        self._guard.patches.wrap(trainer.fit_loop.epoch_loop.val_loop, "run", self._caught_up)
        self._guard.patches.wrap(trainer.fit_loop, "on_advance_end", self._caught_up)
        self._fit = _Fit(self._guard, trainer, options["scaler"], replay=self._replay)
        if self._state:
            self._guard.load_state_dict(self._state)
        elif trainer.ckpt_path:
            self._guard.warn(f"{trainer.ckpt_path} holds no state of the guard, which starts afresh")
        if self._checkpoints is not None:
            self._checkpoints.follow(self._guard, self._catch_up)

    def _catch_up(self) -> None:
        if self._fit is not None:
            self.guard.catch_up(midway=self._fit.midway)

    def _caught_up(self, original: Callable[[], Any]) -> Any:
        if self._fit is not None and not self._fit.midway and self.guard.pending is None:
            self.guard.after_last_step()
        return original()

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if trainer.fit_loop._skip_backward:  # training is over, and SWA is measuring its batch norms
            self.stop()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._fit is not None and self._fit.to_judge:
            self.guard.measure()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        if self._fit is None:
            return
        self.guard.between_steps()
        if trainer._logger_connector.should_update_logs:
            pl_module.log_dict(self.guard.figures(), on_step=True, on_epoch=False, batch_size=1)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        metrics = trainer.callback_metrics if self._fit is not None else {}
        for name in _VALIDATION_LOSSES:
            each_set = [value for key, value in metrics.items() if key.startswith(f"{name}/dataloader_idx_")]
            if losses := [metrics[name]] if name in metrics else each_set:
                self.guard.log(val_loss=sum(losses) / len(losses))
                return

    def _on_run_end(self, original: Callable[[], None]) -> None:
        """Ahead of the callbacks that put an average into the model, which the guard must not save."""
        if self._fit is not None:
            self.guard.after_last_step()
        self.stop()
        original()

    def stop(self) -> None:
        """Leave the rest of this `fit` unguarded."""
        if self._fit is not None:
            self._state, self._fit = self.state_dict(), None
            self.guard.close()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.log = self.log_dict = None  # Lightning has bound these to the module, and will again
        checkpoints, self._checkpoints = self._checkpoints, None
        if checkpoints is not None and not trainer.interrupted:
            checkpoints.patches.undo()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")
        if self._fit is not None:
            self._fit = None
            with contextlib.suppress(GuardError):  # it came in the middle of a step, or from the guard
                self._state = self.guard.state_dict()
            self.guard.fail(exception)

    def state_dict(self) -> dict[str, Any]:
        if self._fit is None:
            return self._state
        self.guard.settle()  # a callback ahead of this one may be saving at the end of the batch
        return self.guard.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "_guard": None,
            "_fit": None,
            "_checkpoints": None,
        }  # spawning strategies pickle the trainer


class _Fit:
    """What callbacks cannot do: see the unscaled loss, rerun a batch and keep an optimizer from stepping."""

    def __init__(self, guard: TrainerGuard, trainer: Any, scaler: Any, *, replay: bool) -> None:
        self._guard, self._trainer, self._scaler = guard, trainer, scaler
        self._automatic = trainer.lightning_module.automatic_optimization
        self._replay = replay and self._automatic  # a manual step would update the weights again
        self._window = MicroBatches(summed=False)
        self._generation = Generation(trainer.lightning_module, [trainer.lightning_module])
        self._in_step = self._ran_backward = self._returned_loss = False
        # Callbacks run around the backward pass and the update, also inside a manual step. So the training
        # pass is left for each of those.
        self._pass = contextlib.ExitStack()
        guard.patches.wrap(trainer.precision_plugin, "backward", self._backward_pass)
        guard.patches.wrap(trainer.strategy, "training_step", self._training_step)
        guard.patches.wrap(trainer.strategy, "backward", self._backward)
        guard.patches.wrap(trainer.strategy, "optimizer_step", self._optimizer_step)
        guard.patches.wrap(trainer.precision_plugin, "_after_closure", self._after_clipping)
        if not self._automatic and scaler is None:  # measuring would unscale the gradients too early
            guard.patches.wrap(trainer.precision_plugin, "clip_gradients", self._clip_by_hand)

    @property
    def midway(self) -> bool:
        """Whether the passes of a step have begun. The same on every rank."""
        return self._window.begun

    @property
    def to_judge(self) -> bool:
        """With a loss scaler, Lightning leaves out the update if the last `training_step` returned None."""
        left_out = self._scaler is not None and self._automatic and not self._ran_backward
        return self._guard.pending is None and not left_out and (bool(self._window.losses) or self._by_hand)

    @property
    def _by_hand(self) -> bool:
        """A manual step may call `loss.backward()` itself. Its gradients can still be judged."""
        return not self._automatic and any(p.grad is not None for p in self._trainer.model.parameters())

    def _training_step(self, original: Callable[..., Any], batch: Any, *args: Any) -> Any:
        self._returned_loss = False
        if self._guard.pending is not None:  # it is a line search, as in L-BFGS
            return original(batch, *args)
        repeatable = self._replay and not self._generation.seen and not isinstance(batch, Iterator)
        kept, self._ran_backward = fresh(batch) if repeatable else None, False
        rerun = (lambda: self._rerun(original, fresh(kept), *args)) if repeatable else None
        self._window.begin(batch, count_tokens(batch), rerun)
        with self._generation.watched(), self._pass:
            self._pass.enter_context(self._guard.training_pass())
            self._in_step = True
            try:
                output = original(batch, *args)
            finally:
                self._in_step = False
        self._returned_loss = self._automatic and output is not None
        return output

    def _rerun(self, training_step: Callable[..., Any], *args: Any) -> torch.Tensor | None:
        module = self._trainer.lightning_module
        with self._generation.watched(rerun=True), undone(module, module), silenced(module, "log"):
            output = training_step(*args)
        loss: torch.Tensor | None = output["loss"] if isinstance(output, Mapping) else output
        if loss is not None:
            share = loss / self._trainer.accumulate_grad_batches
            module.backward(share if self._scaler is None else self._scaler.scale(share))
        return loss

    def _backward(self, original: Callable[..., Any], loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._automatic:
            self._guard.require_one_loss()
        if self._guard.pending is None:
            self._window.add(loss.detach() * self._trainer.accumulate_grad_batches)
            self._ran_backward = True
        self._pass.close()
        result = original(loss, *args, **kwargs)
        if self._in_step:  # another forward pass may follow
            self._pass.enter_context(self._guard.training_pass())
        return result

    def _backward_pass(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self._guard.training_pass():
            original(*args, **kwargs)

    def _clip_by_hand(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self.to_judge:
            self._guard.measure()
        original(*args, **kwargs)

    def _after_clipping(self, original: Callable[..., None], *args: Any) -> None:
        if self._returned_loss and not self._ran_backward:
            raise GuardError(_OWN_BACKWARD)
        original(*args)
        window = self._window
        judged = self.to_judge or self._guard.pending is not None
        allowed = not judged or window.judge(self._guard, rerun=not self._generation.seen)
        window.clear()
        # This runs inside optimizer.step(closure). Fused optimizers count a step even without gradients.
        if not allowed:
            raise UpdateDropped

    def _optimizer_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._pass.close()
        try:
            return original(*args, **kwargs)
        except UpdateDropped:
            if self._scaler is not None:
                self._scaler.update()
            return None
