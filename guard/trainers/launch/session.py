"""What one launched process knows: the options, which guards are open, and whether there ever was one."""

import atexit
import collections
import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from fp8guard.trainers.trainer_guard import TrainerGuard
    from fp8guard.training.guard import Guard

_REMEDY = (
    "`fp8guard run` knows Hugging Face's Trainer, Lightning, Accelerate, torchtitan and Megatron. "
    "In a loop of your own, call fp8guard.attach"
)
# Loading a checkpoint may step an optimizer before training begins, to have it create its state.
_UNGUARDED_STEPS = 5


class Session:
    def __init__(self, options: dict[str, Any], replay: bool, script_pid: int, marker: str) -> None:
        """`marker` is the file by which the script's children tell it that they have trained."""
        self.options, self.replay = options, replay
        self._script_pid, self._marker = script_pid, Path(marker)
        self._guards: weakref.WeakSet[Guard] = weakref.WeakSet()
        self._scripts_own: weakref.WeakSet[Guard] = weakref.WeakSet()
        self._starting = self._beside = self._explained = self._yielded = False
        self.make_way: Callable[[], None] = lambda: None
        """Closes the guards that were built `beside` others, until their models train again."""
        self._stop_ours: Callable[[], None] | None = None
        self._open_ended = False
        self._steps: collections.Counter[int] = collections.Counter()
        self._step_hooks = contextlib.ExitStack()
        atexit.register(self._at_exit)
        os.register_at_fork(after_in_child=self._forget_guards)

    def _forget_guards(self) -> None:
        self._guards, self._scripts_own, self._stop_ours = weakref.WeakSet(), weakref.WeakSet(), None
        self.make_way = lambda: None

    @property
    def guarded(self) -> bool:
        """Whether a guard is open that the next trainer must leave alone."""
        return bool(self.run_dirs)

    @property
    def run_dirs(self) -> list[Path]:
        return [guard.run_dir for guard in self._guards if not guard.closed]

    @contextlib.contextmanager
    def starting(self, stop: Callable[[], None] | None = None, *, open_ended: bool = False) -> Iterator[None]:
        """A guard that is built inside is the launcher's. `stop` ends it, if closing it is not enough.

        Nothing marks the end of an `open_ended` loop, so its guard lasts until the next trainer begins.
        """
        if self._open_ended:
            self._stop()
        self.make_way()
        self._starting, self._stop_ours, self._open_ended = True, stop, open_ended
        try:
            yield
        finally:
            self._starting = False

    @contextlib.contextmanager
    def beside(self) -> Iterator[bool]:
        """For one more guard of the launcher's. Says whether to build it: not beside the script's own."""
        if self._open_ended:
            self._stop()
        was, self._beside = self._beside, True
        try:
            yield all(guard.closed for guard in self._scripts_own)
        finally:
            self._beside = was

    def build(self, original: Callable[..., "Guard"], *args: Any, **kwargs: Any) -> "Guard":
        """Every guard is built through here. The script's own takes the place of the launcher's."""
        self.found_trainer()
        if self._beside:
            return original(*args, **kwargs)
        if not self._starting:
            self._give_way()
        guard = original(*args, **kwargs)
        if not self._starting:
            self._scripts_own.add(guard)
        if not (self._starting and self._open_ended):
            self._guards.add(guard)
        if self._starting:
            self._stop_ours = self._stop_ours or guard.close
            cast("TrainerGuard", guard).patches.on_undo(self._forget_ours)
        return guard

    def _give_way(self) -> None:
        self._stop()
        self.make_way()
        if not self._yielded:
            self._yielded = True
            unused = f", and its options apply in place of {_flags(self.options)}" if self.options else ""
            _warn(f"the script attaches a guard itself, so `fp8guard run` adds none{unused}")

    def _forget_ours(self) -> None:
        """What would stop a guard holds its trainer, model and optimizer."""
        self._stop_ours = None

    def _stop(self) -> None:
        stop, self._stop_ours = self._stop_ours, None
        if stop is not None:
            stop()

    def found_trainer(self) -> None:
        self._explained = True
        self._step_hooks.close()
        if os.getpid() != self._script_pid:
            with contextlib.suppress(OSError):
                self._marker.touch()

    def watch_optimizers(self, module: Any) -> None:
        """A long job should not learn only at its end that nothing guards it."""

        def count(optimizer: Any, *_: Any) -> None:
            if self._explained or sys.modules["torch"].compiler.is_compiling():
                return
            self._steps[id(optimizer)] += 1
            if self._steps[id(optimizer)] == _UNGUARDED_STEPS:
                self._explained = True
                _warn(f"the script trains with no supported trainer, and is NOT guarded. {_REMEDY}")

        self._step_hooks.callback(module.register_optimizer_step_post_hook(count).remove)

    def _at_exit(self) -> None:
        if os.getpid() != self._script_pid:
            return
        if not (self._explained or self._marker.exists() or hasattr(sys, "last_value")):
            _warn(f"the script started no supported trainer, so nothing was guarded. {_REMEDY}")
        self._marker.unlink(missing_ok=True)


def _flags(options: dict[str, Any]) -> str:
    return ", ".join(f"--{name.replace('_', '-')}" for name in options)


def _warn(message: str) -> None:
    from fp8guard.training.console import Console

    if os.environ.get("RANK", "0") == "0":
        Console(is_rank0=True).warn(message)
