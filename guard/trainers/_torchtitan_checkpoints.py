"""torchtitan's checkpoints: the guard's state in them, their record, and which one a job begins from."""

import io
import itertools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException

from fp8guard.errors import TrainingStopped
from fp8guard.trainers.patches import attributes, returning
from fp8guard.trainers.trainer_guard import TrainerGuard
from fp8guard.training.checkpoint.choice import choose
from fp8guard.training.console import logger

_WRITER, _KEY = "torchtitan", "fp8guard"
_NATIVE = {"from_hf": False, "from_quantized": False}


class _State:
    """One opaque value, because DCP loads only the keys that it is shown. It keeps one rank's value a key."""

    def __init__(self, key: str, state: Callable[[], dict[str, Any] | None]) -> None:
        self._key, self._state = key, state
        self.loaded: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, bytes]:
        torch.save(self._state(), buffer := io.BytesIO())
        return {self._key: buffer.getvalue()}

    def load_state_dict(self, state: dict[str, bytes]) -> None:
        self.loaded = torch.load(io.BytesIO(state[self._key]), weights_only=True)


class TitanCheckpoints:
    def __init__(self, guard: TrainerGuard, trainer: Any, options: dict[str, Any]) -> None:
        self._guard, self._options, self._engine = guard, options, trainer.engine
        self._manager = manager = trainer.engine.checkpointer
        mesh = self._engine.parallelism_context.get_optional_mesh("pp")
        self._stage = f"stage{0 if mesh is None else mesh.get_local_rank()}"
        self._load_states = manager._load_checkpoint
        self._writing: tuple[str, Any] | None = None  # an asynchronous save's path and future
        self._postponed = self._forced = False
        manager.states[_KEY] = _State(self._stage, guard.state_dict)
        guard.patches.on_undo(lambda: manager.states.pop(_KEY))
        guard.patches.on_undo(self._note_if_written)
        guard.patches.wrap(manager, "load", self._choose)
        guard.patches.wrap(manager, "_load_checkpoint", self._load)
        guard.patches.wrap(manager, "_save", self._save)
        guard.patches.wrap(manager, "_is_purge_exempt", self._is_exempt)
        guard.patches.wrap(self._engine, "save_checkpoint", self._after_step)
        guard.patches.wrap(trainer, "train", self._train)
        guard.checkpoints.follow(
            _WRITER, save=None if manager.load_only else self._save_now, load=self._load_now
        )

    def _choose(self, load: Callable[..., bool], step: int = -1) -> bool:
        manager = self._manager
        found = manager._find_load_step() if step == -1 else step
        path = None if found == -1 else manager._create_checkpoint_id(found)
        choice = choose(self._options, _WRITER, path, named=step != -1)
        if choice.path == path:
            loaded = load(step=step)
        else:
            chosen = -1 if choice.step is None else choice.step
            with returning(manager, _find_load_step=chosen, _create_checkpoint_id=choice.path):
                loaded = load(step=-1)
        self._guard.checkpoints.resumed(choice, self._engine.num_completed_steps)
        return loaded

    def _load(self, load: Callable[..., None], states: dict[str, Any], path: str, **kwargs: Any) -> None:
        load({name: state for name, state in states.items() if name != _KEY}, path, **kwargs)
        if _KEY in states:
            if (state := self._read(path)) is None:
                self._guard.warn(f"{path} holds no state of the guard, which starts afresh")
            else:
                self._guard.load_state_dict(state)

    def _read(self, path: str) -> dict[str, Any] | None:
        """In a call of its own, since each kind of storage has its own way to lack a key."""
        state = _State(self._stage, lambda: None)
        try:
            self._load_states({_KEY: state}, path, **_NATIVE)
        except (Exception, CheckpointException) as error:
            logger.debug("the guard's state did not load", exc_info=error)
        return state.loaded

    @torch.no_grad()
    def _load_now(self, path: str) -> dict[str, Any] | None:
        states = {name: self._manager.states[name] for name in ("model", "optimizer")}
        try:
            self._load_states(states, path, **_NATIVE)
        except CheckpointException as error:  # which is no Exception, and would end a mere trial
            raise OSError(str(error)) from error
        return self._read(path)

    def _save(self, save: Callable[..., bool], step: int, last_step: bool = False) -> bool:
        manager = self._manager
        if not (self._forced or self._postponed or manager._should_save(step, last_step)):
            self._note_if_written()
            return save(step, last_step)
        self._wait()
        path = manager._create_checkpoint_id(step)
        free = self._writable(path)
        self._postponed = free != path and not (last_step or self._forced)
        if self._postponed:  # to the next step, whose folder torchtitan will find and rotate as usual
            return False
        if free != path:
            self._guard.warn(
                f"{path} is bad and cannot be overwritten, so this step is saved as {free}. "
                "To use it without the guard, move it into the bad one's place"
            )
        self._guard.checkpoints.begin(free, step)
        elsewhere = {} if free == path else {"_create_checkpoint_id": free}
        with returning(manager, _should_save=True, **elsewhere):
            saved = save(step, last_step)
        self._writing = free, manager.save_future
        self._note_if_written()
        return saved

    def _writable(self, path: str) -> str:
        """Collective. When a step comes again, DCP overwrites its folder and torch_checkpointing raises."""
        bad = (each.path for each in self._guard.checkpoints.known if each.verdict == "bad")
        if not hasattr(self._manager, "_manager_config") or os.path.realpath(path) not in bad:
            return path
        names = itertools.chain([path], (f"{path}.{number}" for number in itertools.count(2)))
        free = [next(name for name in names if not os.path.exists(name))]
        torch.distributed.broadcast_object_list(free, src=0)
        return free[0]

    def _note_if_written(self) -> None:
        if self._writing is not None:
            path, future = self._writing
            if future is None or (future.done() and future.exception() is None):
                self._writing = None
                self._guard.checkpoints.finish(path)

    def _wait(self) -> None:
        self._manager.maybe_wait_for_saving()
        self._note_if_written()

    def _save_now(self) -> None:
        with attributes(self, _forced=True):
            self._manager.save(self._engine.num_completed_steps)
        self._manager.maybe_wait_for_staging()
        self._wait()

    def _is_exempt(self, is_exempt: Callable[[int], bool], step: int) -> bool:
        path = type(self._manager)._create_checkpoint_id(self._manager, step)  # which a save may have patched
        return is_exempt(step) or path not in self._guard.checkpoints.removable([path])

    def _after_step(self, save_checkpoint: Callable[..., bool], **kwargs: Any) -> bool:
        saved = save_checkpoint(**kwargs)
        try:
            self._guard.between_steps()
        except TrainingStopped:
            self._wait()  # a periodic save of this very step may be all that holds the progress
            raise
        return saved

    def _train(self, train: Callable[[], None]) -> None:
        train()
        if not self._guard.closed:
            self._guard.checkpoints.save_now(only_if_it_saves=True)  # it does not, if the data has run out
            self._wait()
