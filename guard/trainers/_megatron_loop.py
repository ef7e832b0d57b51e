"""What Megatron-LM's and Megatron-Bridge's `pretrain()` share. They load before `train`, and save in it."""

import abc
import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from megatron.core.rerun_state_machine import RerunStateMachine

from fp8guard.errors import GuardError, TrainingStopped
from fp8guard.trainers import megatron, settings
from fp8guard.trainers._megatron_folders import Folders, is_local
from fp8guard.trainers._megatron_rotation import Rotation
from fp8guard.trainers._megatron_state import LAYOUT, StageStates
from fp8guard.trainers.patches import Patches, attributes, silenced
from fp8guard.trainers.trainer_guard import TrainerGuard
from fp8guard.training.checkpoint.choice import Choice, choose

_WRITER = "megatron"
Arguments = dict[str, Any]
# A second `install` finds only the first one's wrapper, which hides the signature.
_SIGNATURES: dict[tuple[Any, str], inspect.Signature] = {}


class Loop(abc.ABC):
    """Each call of the trainer's `train` gets a guard."""

    _choosing: ClassVar[bool] = False  # a script's own `install` encloses that of `fp8guard run`

    def __init__(self, options: dict[str, Any], replay: bool, training: Any, checkpointing: Any) -> None:
        settings.check_replay(replay)
        self._options, self._replay = settings.checked(options), replay
        self._training, self._checkpointing = training, checkpointing
        self._guard: TrainerGuard | None = None
        self._running = False
        self._choice: Choice | None = None
        self._last: dict[str, Any] | None = None  # this rank's state, as training ended
        self._between: Arguments = {}  # the loop's arguments, where it last could have saved
        self._stopped: TrainingStopped | None = None
        self._patches, self._states = Patches(), StageStates()
        self._rotation = Rotation(self._patches, checkpointing)
        self._patches.wrap(checkpointing, "generate_state_dict", self._states.add)
        self._patches.wrap(checkpointing, "_load_base_checkpoint", self._states.note)
        self._intercept(training, "training_log", self._log)
        self._intercept(training, "checkpoint_and_decide_exit", self._after_step)

    def _intercept(
        self, module: Any, name: str, wrapper: Callable[[Callable[[], Any], Arguments], Any]
    ) -> None:
        """The wrapper gets the call, ready to be made, and its arguments by name."""
        signature = _SIGNATURES.setdefault((module, name), inspect.signature(getattr(module, name)))

        def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            self._note(given)
            return wrapper(functools.partial(original, *args, **kwargs), given)

        self._patches.wrap(module, name, call)

    @property
    def guard(self) -> TrainerGuard:
        """The guard of the training under way, or of the last one."""
        if self._guard is None:
            raise GuardError("The guard starts with pretrain().")
        return self._guard

    def close(self) -> None:
        """Leave the trainer as it was before `install`. Safe to repeat."""
        self._patches.undo()
        if self._running:
            self._running = False
            self.guard.close()

    def _note(self, given: Arguments) -> None:  # noqa: B027
        """Sees the arguments of every intercepted call."""

    @property
    @abc.abstractmethod
    def _config(self) -> Any:
        """What holds `save`, `load` and the other settings of checkpoints."""

    @abc.abstractmethod
    def _placed(self) -> dict[str, Any]:
        """The options, with the trainer's folder and name for the run."""

    @abc.abstractmethod
    def _setting(self, name: str) -> Any:
        """One of the model's parallel layout."""

    @abc.abstractmethod
    def _iteration(self, given: Arguments) -> int: ...

    @abc.abstractmethod
    def _write(self, figures: Callable[[], dict[str, float]], iteration: int) -> None:
        """To the trainer's loggers, if they are due."""

    @abc.abstractmethod
    def _save_now(self, given: Arguments) -> None:
        """With the arguments of `checkpoint_and_decide_exit`. The save is complete on return."""

    @abc.abstractmethod
    def _loader(self, given: Arguments) -> tuple[Any, Callable[[], object] | None]:
        """From the arguments of `train`: its checkpointing context, and a load of weights and optimizer."""

    def _counters(self) -> Sequence[Any]:
        return ()

    def _layout(self) -> dict[str, str]:
        return {name: str(self._setting(name)) for name in LAYOUT}

    def _choose(self, load: Callable[[], Any], given: Arguments) -> Any:
        """Encloses `load_checkpoint`."""
        if self._running or Loop._choosing or given.get("load_arg", "load") != "load":
            return load()
        options, folders = self._placed(), Folders(self._config, given.get("checkpointing_context"))
        named, latest = folders.named(), folders.latest()
        path = None if self._config.finetune else named or latest
        self._choice = choice = choose(options, _WRITER, path, named=named is not None)
        # Megatron-LM would let a newer non-persistent checkpoint override the one that is named.
        overridden = path is not None and named and self._config.non_persistent_ckpt_type
        with contextlib.ExitStack() as stack:
            stack.enter_context(attributes(Loop, _choosing=True))
            if choice.path != path or (overridden and options.get("mode") != "observe"):
                stack.enter_context(folders.loading(choice.path, self._checkpointing))
            return load()

    def start(self, given: Arguments) -> TrainerGuard | None:
        options, choice, self._choice = self._placed(), self._choice, None
        if choice is None and (choice := choose(options, _WRITER, None)).path is not None:
            raise GuardError(f"The trainer loads no checkpoint. To begin from {choice.path}, give it `load`.")
        model, scheduler = given["model"], given.get("opt_param_scheduler") or given.get("scheduler")
        guard = megatron.attach_to(
            model, given["optimizer"], scheduler, options, replay=self._replay, counters=self._counters()
        )
        context, load = self._loader(given)
        # A trainer's load may give a tensor new memory, whose address a graph or FSDP would not follow.
        in_place = hasattr(model[0], "bucket_groups") and not megatron.uses_graphs(model)
        guard.checkpoints.follow(
            _WRITER,
            save=(lambda: self._save_now(self._between)) if self._config.save else None,
            load=functools.partial(self._load_now, context, load) if load and in_place else None,
        )
        if iteration := self._iteration(given):
            if isinstance(state := self._states.take(self._layout()), str):
                guard.warn(f"{state}, so the guard starts afresh")
            else:
                guard.load_state_dict(state)
        guard.checkpoints.resumed(choice, iteration)
        return guard

    def _load_now(self, context: Any, load: Callable[[], object], path: str) -> dict[str, Any] | None:
        with (
            Folders(self._config, context).loading(path, self._checkpointing),
            silenced(self._checkpointing, "update_num_microbatches"),
            silenced(RerunStateMachine, "load_state_dict"),
        ):
            load()
        return None if isinstance(state := self._states.take(self._layout()), str) else state

    def _train(self, train: Callable[[], Any], given: Arguments) -> Any:
        self._last = self._rotation.checkpoints = None
        if (guard := self.start(given)) is None:
            return train()
        self._guard, self._running, self._rotation.checkpoints = guard, True, guard.checkpoints
        guard.patches.on_undo(lambda: setattr(self, "_running", False))
        try:
            result = train()
            self._last = guard.state_dict() if self._running else None
            return result
        except SystemExit:
            if self._stopped is not None:
                raise self._stopped from None
            raise
        finally:
            guard.close()
            self._between, self._stopped = {}, None

    def _after_step(self, decide_exit: Callable[[], bool], given: Arguments) -> bool:
        exits = decide_exit()
        if self._running:
            self._between = given
            try:
                self.guard.between_steps()
            except TrainingStopped as stopped:  # the trainer first ends its saves, workers and loggers
                self._stopped, exits = stopped, True
        return exits

    def _log(self, log: Callable[[], Any], given: Arguments) -> Any:
        if self._running:
            self.guard.settle()  # QK clipping leaves out a layer that has noted no logits
            self._write(self.guard.figures, self._iteration(given))
        return log()

    def _evaluate(self, evaluate: Callable[[], Any], _given: Arguments) -> Any:
        result = evaluate()
        if self._running and (losses := result[0]):  # the last stage has them
            self.guard.log_validation(losses.get("lm loss", next(iter(losses.values()))))
        return result

    def _save(self, save: Callable[[], Any], given: Arguments) -> Any:
        if (state := self.guard.state_dict() if self._running else self._last) is None:
            return save()
        config, checkpoints, iteration = self._config, self.guard.checkpoints, self._iteration(given)
        folders = Folders(config, given.get("checkpointing_context"))
        path = folders.for_save(iteration, non_persistent=given.get("non_persistent_ckpt", False))
        before = functools.partial(self._rotation.before_tracker_moves, config, path)

        def schedule(original: Callable[..., None], *args: Any) -> None:
            args[-1].finalize_fns.insert(0, before)
            args[-1].add_finalize_fn(functools.partial(checkpoints.finish, path))
            original(*args)

        checkpoints.begin(path, iteration)
        if is_local(path):
            self._rotation.before_local_save(folders.local_manager)
        self._states.begin_save(state, self._layout(), config.ckpt_format)
        with contextlib.ExitStack() as stack:
            stack.callback(self._states.end_save)
            if config.async_save:
                stack.callback((patches := Patches()).undo)
                patches.wrap(self._checkpointing, "schedule_async_save", schedule)
                return save()
            before()
            result = save()
        checkpoints.finish(path)
        return result
