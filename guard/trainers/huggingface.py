"""Guard Hugging Face's Trainer."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from fp8guard.errors import GuardError
from fp8guard.trainers import _accelerate_shared as shared
from fp8guard.trainers import _hub, settings
from fp8guard.trainers.averages import Averages, in_callbacks, with_averages
from fp8guard.trainers.micro_batches import MicroBatches, count_tokens
from fp8guard.trainers.patches import Patches, silenced
from fp8guard.trainers.side_effects import Generation, fresh, undone
from fp8guard.trainers.trainer_guard import STATE_FILE, TrainerGuard, read_state
from fp8guard.training.checkpoint.choice import Choice, choose, is_spelt_out
from fp8guard.training.options import OptionError
from fp8guard.training.waiting import TRAINER

_WRITER = "huggingface"


def attach(trainer: Any, *, replay: bool = True, **options: Any) -> "Attachment":
    """Guard every `trainer.train()` from now on. The options are those of `fp8guard.attach`.

    `replay=False` keeps the guard from calling `training_step` again to find an incident's cause.
    """
    if not isinstance(trainer, Trainer):
        raise OptionError(f"attach takes a transformers.Trainer, not a {type(trainer).__name__}.")
    if not isinstance(replay, bool):
        raise OptionError(f"replay must be True or False, not {replay!r}.")
    if is_attached(trainer):
        raise GuardError("This trainer is guarded already. Call close() on what attach returned first.")
    shared.require_supported(trainer.accelerator)
    if trainer.args.optim.endswith("_layerwise") and trainer.optimizer is None:
        raise GuardError(
            "A layer-wise optimizer updates each weight inside the backward pass, where the guard cannot "
            "stop it. Leave `_layerwise` out of optim=."
        )
    options = settings.checked(options)
    settings.clipped_once(options, trainer.args.max_grad_norm, "max_grad_norm")
    return Attachment(trainer, options, replay=replay)


def is_attached(trainer: Any) -> bool:
    return any(isinstance(callback, Attachment) for callback in trainer.callback_handler.callbacks)


def _averages(trainer: Any) -> dict[str, Any]:
    """A synced reference model is part of the loss, so a snapshot is tried together with its own."""

    def find() -> dict[str, Any]:
        return in_callbacks(trainer.callback_handler.callbacks)

    synced = set(map(id, find().values())) - {id(trainer.model), id(trainer.model_wrapped)}
    teachers = {n: m for n, m in vars(trainer).items() if isinstance(m, torch.nn.Module) and id(m) in synced}
    return {"averages": Averages([trainer.model], find, teachers.values()), **teachers}


class Attachment(TrainerCallback):  # type: ignore[misc]
    """The optimizer exists only during `train()`, so each call gets a guard of its own."""

    def __init__(self, trainer: Any, options: dict[str, Any], *, replay: bool) -> None:
        self._options, self._replay = options, replay
        self._window = MicroBatches(summed=True)
        self._guard: TrainerGuard | None = None
        self._running = False
        self._call: dict[str, Any] = {}
        patches = Patches()
        self._choice = Choice(None)
        patches.wrap(trainer, "train", self.choose)
        patches.wrap(trainer, "_inner_training_loop", self._train)
        trainer.add_callback(self)
        # The trainer holds both. A script may keep the attachment after it has dropped the trainer.
        self._patches, self._find_trainer = weakref.ref(patches), weakref.ref(trainer)

    @property
    def _trainer(self) -> Any:
        return self._find_trainer()

    @property
    def guard(self) -> TrainerGuard:
        """The guard of the `train()` under way, or of the last one."""
        if self._guard is None:
            raise GuardError("The guard starts with trainer.train().")
        return self._guard

    def close(self) -> None:
        """Leave the trainer as it was before `attach`. Safe to repeat."""
        self._stop()
        if (patches := self._patches()) is None:
            return
        patches.undo()
        # A new list, since the trainer may be in the middle of this one.
        handler = self._trainer.callback_handler
        handler.callbacks = [callback for callback in handler.callbacks if callback is not self]

    def _placed(self, trial: Any) -> dict[str, Any]:
        args = self._trainer.args
        return settings.placed(
            settings.clipped_once(self._options, args.max_grad_norm, "max_grad_norm"),
            _hub.default_run_dir(self._trainer._get_output_dir(trial)),
            args.run_name if args.run_name != args.output_dir else None,  # its default, before transformers 5
        )

    def choose(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Encloses `train`. The trainer loads its weights before any callback hears of the training."""
        call = dict(zip(("resume_from_checkpoint", "trial"), args, strict=False)) | kwargs
        if call.get("trial") is not None:  # a search chooses its own checkpoints
            return original(*args, **kwargs)
        given, folder = call.get("resume_from_checkpoint") or None, self._trainer.args.output_dir
        last = get_last_checkpoint(folder) if os.path.isdir(folder) else None
        path = last if given is True else given
        is_last = path is not None and last is not None and os.path.realpath(path) == os.path.realpath(last)
        named = path is not None and given is not True and (not is_last or is_spelt_out(path))
        self._choice = choice = choose(self._placed(None), _WRITER, path, named=named)
        if choice.path != (path and os.fspath(path)):
            args, kwargs = (
                ((choice.path, *args[1:]), kwargs)
                if args
                else ((), kwargs | {"resume_from_checkpoint": choice.path})
            )
        try:
            return original(*args, **kwargs)
        finally:
            self._choice = Choice(None)

    def _train(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._call = kwargs
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            if self._running:
                self.guard.fail(error)
            raise
        finally:
            self._call = {}
            self._stop()

    def _stop(self) -> None:
        running, self._running = self._running, False
        self._window.clear()
        if running:
            self.guard.close()

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        trainer = self._trainer
        options = self._placed(self._call.get("trial"))
        if options["run_dir"] is not None:
            _hub.refuse_to_push(trainer, options["run_dir"])
        options["scheduler"] = trainer.lr_scheduler
        options = with_averages(options, **_averages(trainer))
        guard = shared.start(
            trainer.accelerator, trainer.model_wrapped, [trainer.optimizer], options, waits=TRAINER
        )
        self._guard, self._running = guard, True
        own, clipped = shared.weights([trainer.optimizer]), [(guard, [trainer.optimizer], options)]
        shared.follow_clipping(  # a callback may train another model
            guard.patches, trainer.accelerator, lambda some: [] if own.isdisjoint(map(id, some)) else clipped
        )
        generation = Generation(
            trainer, (m for m in vars(trainer).values() if isinstance(m, torch.nn.Module))
        )
        # Trainers that generate their own batches do it there, and count the calls.
        generation.seen |= type(trainer)._prepare_inputs is not Trainer._prepare_inputs
        guard.patches.wrap(trainer, "training_step", functools.partial(self._training_step, generation))
        guard.patches.wrap(trainer.optimizer, "step", self._optimizer_step)
        guard.patches.wrap(trainer, "log", self._log)
        guard.patches.wrap(trainer, "_save_checkpoint", self._save_checkpoint)
        guard.patches.wrap(trainer, "_save_rng_state", self._save)
        guard.patches.wrap(trainer, "_load_best_model", self._load_best_model)
        if hasattr(trainer, "_get_grad_norm"):  # with expert parallelism it clips without the accelerator
            guard.patches.wrap(trainer, "_get_grad_norm", self._get_grad_norm)
        guard.patches.wrap(trainer, "_maybe_log_save_evaluate", self._after_step)
        guard.checkpoints.follow(
            _WRITER, save=self._save_now, load=None if args.save_only_model else self._load_now
        )
        checkpoint = self._call.get("resume_from_checkpoint")
        if checkpoint := checkpoint and os.fspath(checkpoint):
            guard.load_from(checkpoint)
        choice = self._choice if self._choice.path == checkpoint else Choice(checkpoint)
        guard.checkpoints.resumed(choice, trainer.state.global_step)

    def _training_step(
        self,
        generation: Generation,
        original: Callable[..., Any],
        model: Any,
        inputs: Any,
        *args: Any,
        **kw: Any,
    ) -> Any:
        self._replay &= not generation.seen
        kept, tokens = fresh(inputs) if self._replay else None, count_tokens(inputs)
        if tokens is not None and (
            parallel := getattr(self._trainer.accelerator, "parallelism_config", None)
        ):
            tokens = tokens / parallel.non_data_parallel_size  # those ranks are given the same batch

        def rerun() -> Any:
            trainer = self._trainer
            with generation.watched(rerun=True), undone(trainer, model), silenced(trainer, "log"):
                return original(model, fresh(kept), *args, **kw)

        self._window.begin(inputs, tokens, rerun if self._replay else None)
        # A step that generates is more than a pass, and must do so on the run's own weights.
        whole = contextlib.nullcontext() if generation.seen else self.guard.training_pass()
        with generation.watched(), whole:
            loss = original(model, inputs, *args, **kw)
        self._replay &= not generation.seen
        self._window.add(loss)  # before the trainer's logging filter hides a NaN
        return loss

    def _get_grad_norm(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.guard.unclipped_norm = original(*args, **kwargs)
        return self.guard.unclipped_norm

    def _optimizer_step(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        window = self._window
        allowed = window.judge(self.guard, rerun=self._replay)
        window.clear()
        original(*args, **kwargs) if allowed else shared.drop_update(self._trainer.optimizer)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._running:
            self.guard.settle()

    def on_evaluate(self, *_: Any, metrics: dict[str, float] | None = None, **__: Any) -> None:
        """Called for each evaluation set. With several, the metrics begin with `eval_NAME`."""
        for name, value in (metrics or {}).items() if self._running else ():
            prefix = name.removesuffix("_loss")
            if name == "eval_loss" or (name.startswith("eval_") and f"{prefix}_runtime" in (metrics or {})):
                self.guard.log_validation(value)

    def _log(self, original: Callable[..., None], logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        original(logs | self.guard.figures() if "loss" in logs else logs, *args, **kwargs)

    def _save_checkpoint(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A callback ahead of this one may save before the step has ended, as Trainer's does on SIGTERM."""
        guard, trainer = self.guard, self._trainer
        guard.settle()
        step = trainer.state.global_step
        folder = os.path.join(
            trainer._get_output_dir(self._call.get("trial")), f"{PREFIX_CHECKPOINT_DIR}-{step}"
        )

        def save_state(write: Callable[[str], None], json_path: str) -> None:
            """It is the last file. A push and the rotation follow, and can take minutes."""
            write(json_path)
            guard.checkpoints.written(os.path.dirname(json_path))

        (patches := Patches()).wrap(trainer.state, "save_to_json", save_state)
        try:
            with guard.checkpoints.saving(folder, step), guard.checkpoints.sparing():
                result = original(*args, **kwargs)
                trainer.accelerator.wait_for_everyone()  # no rank goes on to load what is still being written
        finally:
            patches.undo()
        return result

    def _after_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self._running:
            self.guard.between_steps()
        return result

    def _save_now(self) -> None:
        trainer = self._trainer
        trainer._save_checkpoint(trainer.model_wrapped, self._call.get("trial"))
        trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)

    def _load_now(self, checkpoint: str) -> dict[str, Any] | None:
        trainer = self._trainer
        trainer._load_from_checkpoint(
            checkpoint, *([trainer.model_wrapped] if trainer.is_fsdp_enabled else [])
        )
        trainer._load_optimizer_and_scheduler(checkpoint)
        return read_state(checkpoint)

    def _save(self, original: Callable[[str], None], output_dir: str) -> None:
        """With the state that a resume needs, and before the checkpoint is complete or pushed."""
        original(output_dir)
        if self._trainer.args.should_save:
            torch.save(self.guard.state_dict(), os.path.join(output_dir, STATE_FILE))
        self._trainer.accelerator.wait_for_everyone()  # each rank writes files of its own

    def _load_best_model(self, original: Callable[[], None]) -> None:
        self._stop()  # or the guard's last checkpoint would pair those weights with this optimizer
        original()
