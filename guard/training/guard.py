"""The object that `fp8guard.attach` returns."""

import contextlib
import numbers
import os
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

from fp8guard.errors import GuardError
from fp8guard.rules.catalog import SIGNALS
from fp8guard.rules.intervention import Intervention, NotApplicable
from fp8guard.rules.verdict import Verdict
from fp8guard.training.callbacks import LossClosure
from fp8guard.training.decision import Decision
from fp8guard.training.distributed.comm import RankLost
from fp8guard.training.late_steps import LateStep
from fp8guard.training.options import OptionError
from fp8guard.training.parts import Parts
from fp8guard.training.state.data_loader import Batches
from fp8guard.training.step import OpenStep
from fp8guard.training.waiting import OWN_UPDATE

T = TypeVar("T")
_RESERVED = frozenset({"cause", *(name for name, signal in SIGNALS.items() if not signal.user_may_log)})


class Guard:
    """Watches one training run. With several ranks, every rank makes the same calls in the same order.

    `fp8guard.attach` makes one.
    """

    def __init__(self, parts: Parts) -> None:
        self._attached: Parts | None = parts
        self._open: OpenStep | LateStep | None = None
        self._last_step: weakref.finalize[[], Guard] | None = None
        # A closed guard keeps only these, which hold neither the model nor the optimizer.
        self._run_dir, self._progress, self._events = parts.run_dir, parts.progress, parts.events
        self._fallbacks, self._figures, self._last_epoch = parts.fallbacks, parts.figures, 0

    @property
    def _parts(self) -> Parts:
        self._require_attached()
        assert self._attached is not None
        return self._attached

    def _require_attached(self) -> None:
        if self.closed:
            raise GuardError("This guard is closed. Call fp8guard.attach again for a new one.")

    @property
    def closed(self) -> bool:
        return self._attached is None or self._attached.lifecycle.closed

    @property
    def run_dir(self) -> Path:
        return self._run_dir

    @property
    def steps(self) -> int:
        """Steps finished so far, which is the number of the next. A rollback never turns it back."""
        return self._progress.step + self._progress.unjudged

    @property
    def epoch(self) -> int:
        """The pass over the loader that `batches` is in or begins next. `resume` restores it."""
        return self._last_epoch if self._attached is None else self._attached.cursor.epoch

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
        self._parts.collector.observe(loss, tokens)

    def log(self, **values: Any) -> None:
        """Give the next step signals of your own, such as `val_loss`."""
        if taken := sorted(_RESERVED & values.keys()):
            raise OptionError(f"The guard measures {taken[0]!r} itself. Log yours under another name.")
        for name, value in values.items():
            self._parts.collector.log(name, value)

    def expect_change(self, steps: int = 0, reason: str = "") -> None:
        """The data or the objective changes within the next `steps` steps, or with 0 at the next one.

        The loss that follows is accepted, with no trial and no alert.
        """
        if not isinstance(steps, numbers.Integral) or steps < 0:
            raise OptionError(f"steps must be a whole number from 0, not {steps!r}.")
        self._parts.commands.expect_change(int(steps), str(reason), "user")

    def step(self, loss: Any = None, replay: LossClosure | None = None) -> Decision:
        """After the backward pass: judge the step, then clip, update, schedule and zero the gradients.

        `replay` recomputes and returns this step's loss. It is called only to find an incident's cause, and
        to try a snapshot on the same batch.
        """
        late, current = self._parts.late, self._begin(loss, None, replay)
        if isinstance(current, LateStep):
            with late.queue.updating(current.queued) as allowed:
                self._parts.update.run(dropped=not allowed)
            late.launched(current)
            # The last step of a loop that never closes its guard belongs in the record too.
            self._last_step = self._last_step or weakref.finalize(self, late.settle_alone)
            return current.decision
        self._parts.update.run(dropped=current.step.dropped)
        return late.watched(self._finish(current))

    def decide(
        self, loss: Any = None, grad_norm: Any = None, *, replay: LossClosure | None = None
    ) -> Decision:
        """The first half of `step`: unscale, judge and clip. Update if `.updated`, then call `finish`."""
        self._parts.waiting.from_now_on(OWN_UPDATE)
        current = self._begin(loss, grad_norm, replay)
        assert isinstance(current, OpenStep)
        self._open = current
        return current.decision

    def _begin(self, loss: Any, grad_norm: Any, replay: LossClosure | None) -> OpenStep | LateStep:
        self._parts.state.integrity.require_whole()
        if self._open is not None:
            raise GuardError(f"Step {self.steps} was decided but not finished. Call guard.finish(decision).")
        if replay is not None and not callable(replay):
            raise OptionError(
                f"replay must be a function that returns the loss, not a {type(replay).__name__}."
            )
        return self._parts.late.begin(loss, grad_norm, replay)

    def finish(self, decision: Decision) -> Decision:
        """The second half of `step`, after your own update and schedule. May raise `TrainingStopped`.

        Returns the decision with any operator command added.
        """
        self._require_attached()
        if not isinstance(current := self._open, OpenStep) or decision is not current.decision:
            raise GuardError("guard.finish takes the decision that the last guard.decide returned, once.")
        self._open = None
        return self._finish(current)

    def _finish(self, current: OpenStep) -> Decision:
        step, decision = self._parts.runner.finish(current)
        self._parts.lifecycle.after_step(step)
        return decision

    def batches(self, loader: Iterable[T], epochs: int | None = None) -> Iterator[T]:
        """One pass over `loader`, or passes until the run has made `epochs` of them.

        If it has `state_dict` and `load_state_dict`, a rollback rewinds it and leaves out the offending
        batches, and `resume` continues it.
        """
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise OptionError(f"guard.batches takes a data loader, not a {type(loader).__name__}.")
        if epochs is not None and (not isinstance(epochs, numbers.Integral) or epochs < 0):
            raise OptionError(f"epochs must be a whole number, not {epochs!r}.")
        return Batches(self._parts.cursor, loader, epochs, self._require_attached)

    def snapshot(self) -> None:
        """Keep the present state for `rollback()`, in a buffer of its own."""
        self._require_whole_state()
        self._parts.snapshots.take_by_hand(self._progress.position)

    def rollback(self) -> None:
        """Restore the last `snapshot()`, or else the newest trusted state. It spends no budget."""
        self._require_between_steps()
        kept = self._parts.snapshots.by_hand
        verdict = Verdict("manual", ("rollback",), reason="called by hand")
        try:
            self._parts.executor.by_hand(Intervention(verdict, "rollback", "user", applied=True, target=kept))
        except NotApplicable:
            raise GuardError(
                "There is nothing to roll back to: call guard.snapshot() first, or train for longer."
            ) from None
        self._parts.checkpoints.end_step(self._progress.position)

    def resume(self, step: int | None = None) -> int:
        """Load the newest checkpoint that is not bad, or that of `step`.

        Returns the steps of data that it had consumed, or 0 if there is none.
        """
        if step is not None and (not isinstance(step, numbers.Integral) or step < 0):
            raise OptionError(f"step must be a whole number from 0, not {step!r}.")
        self._require_between_steps()
        return self._parts.resumer.resume(step)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the model's present weights alone, whole, to a `.safetensors` or `.pt` file."""
        self._require_whole_state()
        self._parts.checkpoints.export(Path(path).expanduser())

    @contextlib.contextmanager
    def bf16(self) -> Iterator[None]:
        """Run the whole model outside FP8, for an evaluation. The FP8 state is left as it was."""
        self._parts.late.settle_alone()  # inside, a switch to BF16 would be undone at the end
        with self._parts.fp8.outside_fp8(self._parts.fp8.layers):
            yield

    def state_dict(self) -> dict[str, Any]:
        """The guard's own state and the FP8 scales, for a checkpoint that you write yourself."""
        self._require_whole_state(together=False)
        position = self._progress.position
        if (last := self._parts.late.preview()) is not None:
            tokens, rate = last.signals.get("tokens", 0.0), last.signals.get("lr", 0.0)
            position = self._progress.after(updated=last.updated, tokens=tokens, rate=rate)
        return self._parts.guard_state.save_with_scales(position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._parts.late.settle_without_changes()  # a rollback would undo what the loop has just loaded
        self._require_between_steps()
        self._parts.resumer.load(state)

    def close(self) -> None:
        """Remove every hook and patch, which also returns BF16 layers to FP8. Safe to repeat.

        With `checkpoint_every`, a healthy run is saved first. May raise `TrainingStopped` for the last step.
        """
        self._close(sys.exc_info()[1])

    def __enter__(self) -> "Guard":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._close(error)

    def _close(self, error: BaseException | None, *, may_save: bool = True) -> None:
        if (parts := self._attached) is None:
            return
        if self._last_step is not None:
            self._last_step.detach()
        together = error is None and may_save
        try:
            with contextlib.suppress(RankLost if error is None else Exception):
                self._settle_last(parts, together=together)
        finally:
            self._shut(parts, error, may_save=may_save)

    def _shut(self, parts: Parts, error: BaseException | None, *, may_save: bool) -> None:
        may_save = may_save and parts.runner.intact and parts.state.integrity.whole
        try:
            parts.trials.cancel()
            parts.lifecycle.close(error, may_save=may_save)
        finally:
            self._attached, self._open, self._last_epoch = None, None, parts.cursor.epoch

    @staticmethod
    def _settle(parts: Parts, *, together: bool) -> None:
        """Judge the last step, if that is still to do. `together` says that all ranks make this call."""
        if not together:
            parts.late.settle_alone()
        elif (step := parts.late.settle()) is not None:
            parts.lifecycle.after_step(step)

    def _settle_last(self, parts: Parts, *, together: bool) -> None:
        self._settle(parts, together=together)
        if together and (step := parts.late.owed_stop()) is not None:
            parts.lifecycle.after_step(step)

    def _require_whole_state(self, *, together: bool = True) -> None:
        self._require_between_steps(together=together)
        self._parts.state.integrity.require_whole()

    def _require_between_steps(self, *, together: bool = True) -> None:
        self._parts.swap.put_back()
        if self._open is not None:
            raise GuardError("This cannot be done between guard.decide and guard.finish.")
        self._settle(self._parts, together=together)
