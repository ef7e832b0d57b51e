"""The object that `fp8guard.attach` returns."""

import contextlib
import numbers
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

from fp8guard.errors import GuardError
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.rules.catalog import SIGNALS
from fp8guard.rules.verdict import Verdict
from fp8guard.training.actions.action import Intervention, NotApplicable
from fp8guard.training.actions.rollback_target import RollbackTarget
from fp8guard.training.checkpoint.manager import CheckpointManager
from fp8guard.training.commands import Commands
from fp8guard.training.decide.trials import Trials
from fp8guard.training.decision import Decision
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.events import EventLog
from fp8guard.training.guard_state import GuardState
from fp8guard.training.lifecycle import Shutdown
from fp8guard.training.measure.collector import Collector
from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.optim.update import Update
from fp8guard.training.options import OptionError
from fp8guard.training.progress import Progress
from fp8guard.training.recording.figures import Figures
from fp8guard.training.rerun.runner import LossClosure
from fp8guard.training.resume import Resumer
from fp8guard.training.state.data_loader import Batches, DataCursor
from fp8guard.training.state.fallbacks import LayerPrecisions
from fp8guard.training.state.integrity import Integrity
from fp8guard.training.state.snapshots import Snapshots
from fp8guard.training.step import OpenStep, StepRunner

T = TypeVar("T")
_RESERVED = frozenset({"cause", *(name for name, signal in SIGNALS.items() if not signal.user_may_log)})


class Guard:
    """Watches one training run. With several ranks, every rank makes the same calls in the same order.

    `fp8guard.attach` makes one.
    """

    def __init__(
        self,
        *,
        run_dir: Path,
        progress: Progress,
        cursor: DataCursor,
        fallbacks: LayerPrecisions,
        fp8: Fp8Layers,
        collector: Collector,
        runner: StepRunner,
        update: Update,
        optimization: Optimization,
        commands: Commands,
        trials: Trials,
        integrity: Integrity,
        snapshots: Snapshots,
        checkpoints: CheckpointManager,
        guard_state: GuardState,
        resumer: Resumer,
        figures: Figures,
        shutdown: Shutdown,
        ranks: Ranks,
        events: EventLog,
    ) -> None:
        self._run_dir, self._progress, self._cursor, self._fallbacks = run_dir, progress, cursor, fallbacks
        self._fp8, self._collector, self._runner, self._update = fp8, collector, runner, update
        self._optimization, self._commands, self._snapshots = optimization, commands, snapshots
        self._checkpoints, self._guard_state, self._resumer = checkpoints, guard_state, resumer
        self._trials, self._shutdown, self._ranks, self._events = trials, shutdown, ranks, events
        self._integrity, self._figures = integrity, figures
        self._open: OpenStep | None = None

    @property
    def run_dir(self) -> Path:
        return self._run_dir

    @property
    def steps(self) -> int:
        """Steps finished so far, which is the number of the next. A rollback never turns it back."""
        return self._progress.step

    @property
    def epoch(self) -> int:
        """The pass over the loader that `batches` is in or begins next. `resume` restores it."""
        return self._cursor.epoch

    @property
    def bf16_layers(self) -> list[str]:
        """The layers that the guard now runs outside FP8."""
        return list(self._fallbacks.real.active)

    def figures(self) -> dict[str, float]:
        """The headline figures, for a logger. They are the same on every rank."""
        return {f"fp8guard/{name}": value for name, value in self._figures.values().items()}

    @property
    def recipes(self) -> dict[str, str]:
        """The layers that the guard has moved to a safer recipe, each with its name, such as "mxfp8"."""
        return {layer: stay.precision for layer, stay in self._fallbacks.recipes.real.active.items()}

    def observe(self, loss: Any, tokens: Any = None) -> None:
        """Count one micro-batch. The step's loss is their mean, weighted by `tokens` if all give it."""
        self._require_attached()
        self._collector.observe(loss, tokens)

    def log(self, **values: Any) -> None:
        """Give the next step signals of your own, such as `val_loss`."""
        self._require_attached()
        if taken := sorted(_RESERVED & values.keys()):
            raise OptionError(f"The guard measures {taken[0]!r} itself. Log yours under another name.")
        for name, value in values.items():
            self._collector.log(name, value)

    def expect_change(self, steps: int = 0, reason: str = "") -> None:
        """The data or the objective changes within the next `steps` steps, or with 0 at the next one.

        The loss that follows is accepted, with no trial and no alert.
        """
        self._require_attached()
        if not isinstance(steps, numbers.Integral) or steps < 0:
            raise OptionError(f"steps must be a whole number from 0, not {steps!r}.")
        self._commands.expect_change(int(steps), str(reason), "user")

    def step(self, loss: Any = None, replay: LossClosure | None = None) -> Decision:
        """After the backward pass: judge the step, then clip, update, schedule and zero the gradients.

        `replay` recomputes and returns this step's loss. It is called only to find an incident's cause, and
        to try a snapshot on the same batch.
        """
        current = self._decide(loss, None, replay)
        self._update.run(dropped=current.result.dropped)
        return self._runner.finish(current)

    def decide(
        self, loss: Any = None, grad_norm: Any = None, *, replay: LossClosure | None = None
    ) -> Decision:
        """The first half of `step`: unscale, judge and clip. Update if `.updated`, then call `finish`."""
        self._open = self._decide(loss, grad_norm, replay)
        return self._open.decision

    def _decide(self, loss: Any, grad_norm: Any, replay: LossClosure | None) -> OpenStep:
        self._require_attached()
        self._integrity.require_whole()
        if self._open is not None:
            raise GuardError(f"Step {self.steps} was decided but not finished. Call guard.finish(decision).")
        if replay is not None and not callable(replay):
            raise OptionError(
                f"replay must be a function that returns the loss, not a {type(replay).__name__}."
            )
        return self._runner.decide(loss, grad_norm, replay)

    def finish(self, decision: Decision) -> Decision:
        """The second half of `step`, after your own update and schedule. May raise `TrainingStopped`.

        Returns the decision with any operator command added.
        """
        self._require_attached()
        current = self._open
        if current is None or decision is not current.decision:
            raise GuardError("guard.finish takes the decision that the last guard.decide returned, once.")
        self._open = None
        return self._runner.finish(current)

    def batches(self, loader: Iterable[T], epochs: int | None = None) -> Iterator[T]:
        """One pass over `loader`, or passes until the run has made `epochs` of them.

        If it has `state_dict` and `load_state_dict`, a rollback rewinds it and leaves out the offending
        batches, and `resume` continues it.
        """
        self._require_attached()
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise OptionError(f"guard.batches takes a data loader, not a {type(loader).__name__}.")
        if epochs is not None and (not isinstance(epochs, numbers.Integral) or epochs < 0):
            raise OptionError(f"epochs must be a whole number, not {epochs!r}.")
        return Batches(self._cursor, loader, epochs, self._require_attached)

    def snapshot(self) -> None:
        """Keep the present state for `rollback()`, in a buffer of its own."""
        self._require_whole_state()
        self._snapshots.take_by_hand(self._progress.position)

    def rollback(self) -> None:
        """Restore the last `snapshot()`, or else the newest trusted state. It spends no budget."""
        self._require_between_steps()
        kept = self._snapshots.by_hand
        target = None if kept is None else RollbackTarget(kept, trusted=False)
        verdict = Verdict("manual", ("rollback",), reason="called by hand")
        try:
            self._commands.carry_out(Intervention(verdict, "rollback", "user", applied=True, target=target))
        except NotApplicable:
            raise GuardError(
                "There is nothing to roll back to: call guard.snapshot() first, or train for longer."
            ) from None
        self._checkpoints.end_step(self._progress.position)

    def resume(self) -> int:
        """Load the newest trusted checkpoint. Returns the steps of data it had consumed, or 0 if none."""
        self._require_between_steps()
        return self._resumer.resume()

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the model's present weights alone, whole, to a `.safetensors` or `.pt` file."""
        self._require_whole_state()
        self._checkpoints.export(Path(path).expanduser())

    @contextlib.contextmanager
    def bf16(self) -> Iterator[None]:
        """Run the whole model outside FP8, for an evaluation. The FP8 state is left as it was."""
        self._require_attached()
        with self._fp8.outside_fp8(self._fp8.layers):
            yield

    def state_dict(self) -> dict[str, Any]:
        """The guard's own state and the FP8 scales, for a checkpoint that you write yourself."""
        self._require_whole_state()
        return self._guard_state.save_with_scales()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._require_between_steps()
        self._resumer.load(state)

    def close(self) -> None:
        """Remove every hook and patch, which also returns BF16 layers to FP8. Safe to repeat.

        With `checkpoint_every`, a healthy run is saved first.
        """
        # In a `finally` or `except` block, the other ranks may be anywhere and the state half changed.
        error = sys.exc_info()[1]
        self._shutdown.close(failed=_is_failure(error), may_save=error is None and self._is_intact)

    def __enter__(self) -> "Guard":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._shutdown.close(failed=kind is not None, may_save=kind is None and self._is_intact)

    @property
    def _is_intact(self) -> bool:
        return self._runner.intact and self._integrity.whole

    def _require_attached(self) -> None:
        if self._shutdown.closed:
            raise GuardError("This guard is closed. Call fp8guard.attach again for a new one.")

    def _require_whole_state(self) -> None:
        self._require_between_steps()
        self._integrity.require_whole()

    def _require_between_steps(self) -> None:
        self._require_attached()
        if self._open is not None:
            raise GuardError("This cannot be done between guard.decide and guard.finish.")
        self._trials.show_present_weights()


def _is_failure(error: BaseException | None) -> bool:
    """Loops also end by Ctrl-C, by running out of data and by `sys.exit(0)`."""
    if isinstance(error, SystemExit):
        return bool(error.code)
    return isinstance(error, Exception) and not isinstance(error, StopIteration)
