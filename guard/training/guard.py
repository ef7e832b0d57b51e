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
from fp8guard.rules import TENSOR_SIGNALS, RollbackOptions
from fp8guard.training import bookkeeping, restarts
from fp8guard.training.batches import Batches
from fp8guard.training.decision import Decision
from fp8guard.training.options import OptionError
from fp8guard.training.parts import Parts
from fp8guard.training.reruns import Replay
from fp8guard.training.rollbacks import Destination
from fp8guard.training.state import Snapshot
from fp8guard.training.stepper import OpenStep, Stepper

T = TypeVar("T")
_MEASURED = frozenset({"step", "loss", "grad_norm", "nonfinite", "corrupt_state", "cause", *TENSOR_SIGNALS})


class Guard:
    """Watches one training run. With several ranks, every rank makes the same calls in the same order."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._stepper = Stepper(parts)
        self._by_hand: Snapshot | None = None

    @property
    def run_dir(self) -> Path:
        return self._parts.run_dir

    @property
    def steps(self) -> int:
        """Steps finished so far, which is the number of the next. A rollback never turns it back."""
        return self._parts.rollbacks.progress.step

    @property
    def epoch(self) -> int:
        """The pass over the loader that `batches` is in or begins next. `resume` restores it."""
        return self._parts.feed.epoch

    @property
    def bf16_layers(self) -> list[str]:
        """The layers that the guard now runs outside FP8."""
        return list(self._parts.remedies.probation.stays)

    def observe(self, loss: Any, tokens: Any = None) -> None:
        """Count one micro-batch. The step's loss is their mean, weighted by `tokens` if all give it."""
        self._require_attached()
        self._parts.meter.observe(loss, tokens)

    def log(self, **values: Any) -> None:
        """Give the next step signals of your own, such as `val_loss`."""
        self._require_attached()
        if taken := sorted(_MEASURED & values.keys()):
            raise OptionError(f"The guard measures {taken[0]!r} itself. Log yours under another name.")
        for name, value in values.items():
            self._parts.meter.log(name, value)

    def step(self, loss: Any = None, replay: Replay | None = None) -> Decision:
        """After the backward pass: judge the step, then clip, update, schedule and zero the gradients.

        `replay` recomputes and returns this step's loss. It is called only to find an incident's cause.
        """
        current = self._decide(loss, None, replay)
        try:
            if not current.dropped:
                self._parts.optimization.update()
        finally:
            self._parts.rate.restore()
            self._stepper.open = None
        self._parts.optimization.advance()
        return self._stepper.finish(current)

    def decide(self, loss: Any = None, grad_norm: Any = None, *, replay: Replay | None = None) -> Decision:
        """The first half of `step`: unscale, judge and clip. Update if `.updated`, then call `finish`."""
        return self._decide(loss, grad_norm, replay).decision

    def _decide(self, loss: Any, grad_norm: Any, replay: Replay | None) -> OpenStep:
        self._require_attached()
        if self._stepper.open is not None:
            raise GuardError(f"Step {self.steps} was decided but not finished. Call guard.finish(decision).")
        if replay is not None and not callable(replay):
            raise OptionError(
                f"replay must be a function that returns the loss, not a {type(replay).__name__}."
            )
        return self._stepper.decide(loss, grad_norm, replay)

    def finish(self, decision: Decision) -> Decision:
        """The second half of `step`, after your own update and schedule. May raise `TrainingStopped`.

        Returns the decision with any operator command added.
        """
        self._require_attached()
        current = self._stepper.open
        if current is None or decision is not current.decision:
            raise GuardError("guard.finish takes the decision that the last guard.decide returned, once.")
        self._parts.rate.restore()
        if current.dropped:
            self._parts.optimization.zero_gradients()
        return self._stepper.finish(current)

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
        return Batches(self._parts.feed, loader, epochs, self._require_attached)

    def snapshot(self) -> None:
        """Keep the present state for `rollback()`, in a buffer of its own."""
        self._require_between_steps()
        self._by_hand = self._by_hand or Snapshot()
        self._parts.state.capture(self._by_hand, self._parts.rollbacks.progress)
        self._by_hand.host.guard_sources()

    def rollback(self) -> None:
        """Restore the last `snapshot()`, or else the newest trusted state. It spends no budget."""
        self._require_between_steps()
        parts = self._parts
        if self._by_hand is not None:
            destination: Destination | None = Destination(self._by_hand, trusted=False)
        else:
            destination = parts.rollbacks.find(RollbackOptions(), by_rule=False)
        if destination is None:
            raise GuardError(
                "There is nothing to roll back to: call guard.snapshot() first, or train for longer."
            )
        parts.rollbacks.count_cost(destination, by_rule=False)
        message = f"called by hand -> {destination}"
        parts.announcer.act(
            "manual", "rollback", (), message, applied=True, source="user", **destination.losses
        )
        parts.rollbacks.go(destination, by_rule=False)
        parts.engine.rolled_back()
        parts.meter.forget()
        parts.reruns.randomness.begin_step(reruns_used=False)
        parts.checkpoints.end_step(parts.rollbacks.progress)

    def resume(self) -> int:
        """Load the newest trusted checkpoint. Returns the steps of data it had consumed, or 0 if none."""
        self._require_between_steps()
        consumed = restarts.resume(self._parts)
        self._by_hand = None if consumed else self._by_hand
        return consumed

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the model's present weights alone, whole, to a `.safetensors` or `.pt` file."""
        from fp8guard.training.checkpoints.export import export_live

        self._require_between_steps()
        parts = self._parts
        export_live(parts.state, parts.ranks, parts.checkpoints.shelf.path, Path(path).expanduser())

    @contextlib.contextmanager
    def bf16(self) -> Iterator[None]:
        """Run the whole model outside FP8, for an evaluation. The FP8 state is left as it was."""
        self._require_attached()
        with self._parts.watch.outside_fp8(self._parts.watch.layers):
            yield

    def state_dict(self) -> dict[str, Any]:
        """The guard's own state and the FP8 scales, for a checkpoint that you write yourself."""
        self._require_between_steps()
        return bookkeeping.save(self._parts, with_fp8=True)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._require_between_steps()
        bookkeeping.check(state)
        bookkeeping.load(self._parts, state)
        self._by_hand = None

    def close(self) -> None:
        """Remove every hook and patch, which also returns BF16 layers to FP8. Safe to repeat.

        With `checkpoint_every`, a healthy run is saved first.
        """
        # In a `finally` or `except` block, the other ranks may be anywhere and the state half changed.
        self._stepper.close(failed=False, in_unison=sys.exc_info()[0] is None)

    def __enter__(self) -> "Guard":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._stepper.close(failed=kind is not None, in_unison=kind is None)

    def _require_attached(self) -> None:
        if self._stepper.closed:
            raise GuardError("This guard is closed. Call fp8guard.attach again for a new one.")

    def _require_between_steps(self) -> None:
        self._require_attached()
        if self._stepper.open is not None:
            raise GuardError("This cannot be done between guard.decide and guard.finish.")
