"""A guard whose `decide` and `finish` are called from inside a trainer."""

import atexit
import contextlib
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from fp8guard.errors import GuardError
from fp8guard.record.ending import uncaught_error
from fp8guard.rules.catalog import DROPPING
from fp8guard.trainers.patches import Patches
from fp8guard.training.builder import build
from fp8guard.training.callbacks import LossClosure
from fp8guard.training.decision import Decision
from fp8guard.training.guard import Guard
from fp8guard.training.late_steps import LateStep
from fp8guard.training.options import Options, listed
from fp8guard.training.parts import Parts

STATE_FILE = "fp8guard.pt"


class UpdateDropped(Exception):
    """Leaves a trainer's update at the point of decision. The integration that raises it catches it."""


def read_state(checkpoint: str | Path) -> dict[str, Any] | None:
    """The guard's part of a trainer's checkpoint folder."""
    with contextlib.suppress(Exception):  # a damaged file can make torch.load raise anything
        state: dict[str, Any] = torch.load(
            Path(checkpoint, STATE_FILE), map_location="cpu", weights_only=True
        )
        return state
    return None


def attach_guard(
    model: Any,
    optimizer: Any,
    options: Mapping[str, Any],
    *,
    waits: str | None = None,
    waits_to_act: str | None = None,
) -> "TrainerGuard":
    """The last two are reasons not to judge this trainer's steps late: at all, or when enforcing."""
    parsed = Options.parse(options)
    scaled = isinstance(parsed.scaler, torch.amp.GradScaler) and parsed.scaler.is_enabled()
    if scaled and len(listed(optimizer)) > 1:
        raise GuardError(
            "The guard cannot follow FP16 loss scaling over several optimizers, since the trainer "
            "updates the scale between their steps. Use BF16, or one optimizer."
        )
    return build(TrainerGuard, model, optimizer, parsed, waits=waits, waits_to_act=waits_to_act)


class TrainerGuard(Guard):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.patches = Patches()
        self.checkpoints = parts.trainer
        self.pending: Decision | None = None
        """The decision on the step under way, from `judge` until `settle`."""
        self.unclipped_norm: Any = None
        """The trainer's own figure, or `measure`'s. Without one, nothing has clipped the gradients."""
        self._validation: list[float] = []
        self._allowed, self._update = True, contextlib.ExitStack()
        self._others_are_gone = False
        _OPEN.add(self)
        # Handlers run newest first, and this one needs the record and the process group still open.
        atexit.unregister(_close_at_exit)
        atexit.register(_close_at_exit)

    def training_pass(self) -> contextlib.AbstractContextManager[None]:
        """Enclose each forward and backward pass. During a trial it runs on the snapshot's weights."""
        return self._parts.swap.training_pass()

    def warn(self, message: str) -> None:
        self._events.note("warning", f"warning: {message}")

    def log_validation(self, loss: Any) -> None:
        """One evaluation set's loss. The next step's `val_loss` is the mean over the sets."""
        self._validation.append(float(loss))
        self.log(val_loss=sum(self._validation) / len(self._validation))

    @torch.no_grad()
    def measure(self) -> None:
        """Take the norm now, before clipping that will not report it."""
        if self.unclipped_norm is not None:
            return
        optimization = self._parts.optimization
        optimization.unscale()
        by_mesh: dict[Any, list[torch.Tensor]] = {}
        for parameter in optimization.parameters:
            if (grad := parameter.grad) is not None:
                dense = grad.coalesce().values() if grad.is_sparse else grad
                by_mesh.setdefault(getattr(grad, "device_mesh", None), []).append(dense)
        norms = [torch.nn.utils.get_total_norm(grads) for grads in by_mesh.values()]
        if whole := [norm.full_tensor() if hasattr(norm, "full_tensor") else norm for norm in norms]:
            self.unclipped_norm = torch.nn.utils.get_total_norm(whole)

    def judge(self, loss: Any = None, tokens: Any = None, replay: LossClosure | None = None) -> bool:
        """Whether the trainer's update may run. One verdict serves all the optimizers of a step.

        An update that only a loss scaler would skip does run, so that the trainer handles it as ever. So does
        that of a step which is judged late, which the device holds back if need be.
        """
        if self.pending is None:
            if tokens is not None:
                self.log(tokens=tokens)  # not `observe`: the trainer has weighted the ranks' losses
            norm, self.unclipped_norm, self._validation = self.unclipped_norm, None, []
            self._open = current = self._begin(loss, norm, replay)
            self.pending = current.decision
            if isinstance(current, LateStep):
                self._allowed = self._update.enter_context(self._parts.late.queue.updating(current.queued))
            else:
                self._allowed = DROPPING.isdisjoint(current.decision.actions)
        if self._allowed:
            return True
        for optimizer in self._parts.optimization.optimizers:
            optimizer._opt_called = True  # or the scheduler warns of a wrong order after a first skip
        return False

    def require_one_loss(self) -> None:
        """Call before each backward pass."""
        if self.pending is not None:
            raise GuardError(
                "A backward pass ran between the optimizer steps of one batch, as in a GAN. This integration "
                "judges one loss a step. Give each model a guard of its own with fp8guard.attach."
            )

    def settle(self) -> None:
        """Finish the judged step, if there is one. May raise `TrainingStopped`."""
        decision, self.pending = self.pending, None
        if decision is None:
            return
        with self._closed_on_error():
            if isinstance(current := self._open, LateStep):
                self._open = None
                self._update.close()
                self._parts.late.launched(current)
            else:
                self.finish(decision)

    def catch_up(self, *, together: bool = True, midway: bool = False) -> None:
        """Before the weights are read or replaced: judge a late step now.

        `together` says that all ranks make this call, and `midway` that the next step's passes have begun. A
        `stop` is left to the next step or to the end, where the trainer can first save a sound state.
        """
        self.settle()
        if self.closed:
            return
        late = self._parts.late
        with self._closed_on_error():
            if not together:
                late.settle_alone()
            elif midway:
                late.settle_without_changes()
            else:
                late.settle({"stop"})

    @property
    def has_unjudged_step(self) -> bool:
        return bool(self._progress.unjudged)

    def wait_from_now_on(self, why: str) -> None:
        """Judge no more steps late. All ranks make this call before the same step."""
        self._parts.waiting.from_now_on(why)

    def zero_gradients(self) -> None:
        """As after a step that is dropped, which keeps the tensors that a CUDA graph writes to."""
        self._parts.optimization.zero_gradients()

    def after_last_step(self) -> None:
        """Collective. No step follows, for now or for good, that could do what this one asks for."""
        self.settle()
        with self._closed_on_error():
            self._settle_last(self._parts, together=True)
        self.between_steps()

    def between_steps(self) -> None:
        """Call after each step, where the trainer could save. It may be asked to, and then be stopped."""
        self.settle()
        with self._closed_on_error():
            self._parts.lifecycle.between_steps()

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise

    def end_training(self) -> None:
        """Have the trainer save the final weights now, where its save needs patches that `close` removes."""
        self.after_last_step()
        self.checkpoints.saves_at_end = False
        self._parts.lifecycle.end_training()

    def load_from(self, checkpoint: str | Path) -> None:
        """The trainer has resumed from this folder. The run goes on even without the guard's part."""
        if (state := read_state(checkpoint)) is not None:
            self.load_state_dict(state)
        else:
            path = Path(checkpoint, STATE_FILE)
            problem = "cannot be read" if path.exists() else "is missing"
            self.warn(f"{path} {problem}, so the guard's budgets, baselines and BF16 layers start afresh")

    def fail(self, error: BaseException) -> None:
        self._close(error)

    def _close(self, error: BaseException | None, *, may_save: bool = True) -> None:
        _OPEN.discard(self)
        self._update.close()
        try:
            self.patches.undo()  # this may close other guards, and one of them may raise a `stop`
        finally:
            super()._close(error, may_save=may_save and not self._others_are_gone)


_OPEN: weakref.WeakSet[TrainerGuard] = weakref.WeakSet()


def _close_at_exit() -> None:
    """The loop is the user's, and ended without closing. Other ranks may be gone by now."""
    with contextlib.ExitStack() as closing:
        for guard in list(_OPEN):  # all hear of it first, since closing one may close another
            guard._others_are_gone = guard.closed or guard._parts.ranks.size > 1
            closing.callback(guard._close, uncaught_error())
