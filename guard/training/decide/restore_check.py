"""Check each rollback by its result. This is the net under copies of the weights that nobody has listed."""

import math
from dataclasses import dataclass

from fp8guard.training.callbacks import Callback, Restore, Step
from fp8guard.training.decide.loss_level import LossLevel
from fp8guard.training.events import EventLog
from fp8guard.training.flags import Flag

_BAD_STEPS = 4


@dataclass
class _Pending:
    origin: int  # the step that was restored
    bar: float  # a loss above this is nearer to the damaged one than to that state's
    at_fault: bool  # nothing but the rollback can explain bad passes
    sound_needed: int
    bad: int = 0


class RestoreCheck(Callback):
    """The same on every rank."""

    def __init__(self, level: LossLevel, events: EventLog) -> None:
        self._level, self._events = level, events
        self._last: Step | None = None
        self._pending: _Pending | None = None
        self._sound = 0
        self.failure: str | None = None
        """Why rollbacks are no longer used in this job."""

    def on_rollback(self, restore: Restore | None) -> None:
        self._sound = 0
        if restore is None:
            self._pending = None
        if restore is None or self._last is None or self._pending is not None:
            return
        run, level = self._last.run, restore.position.loss
        loss, corrupt = run.get("loss", -math.inf), bool(run["corrupt_state"])
        raised = level is not None and math.isfinite(loss) and self._level.is_raised(loss, level)
        proven = corrupt or restore.cause.fields.get("cause") == "weights"
        self._pending = _Pending(
            restore.position.step,
            bar=(loss + level) / 2 if raised and level is not None else math.inf,
            at_fault=proven or not (raised or run["nonfinite"]),
            sound_needed=2 if corrupt else 1,  # the first update may bring it back from the optimizer's copy
        )

    def post_update(self, step: Step) -> None:
        run, pending = step.run, self._pending
        if step.votes.any(Flag.ON_SNAPSHOT) or run["empty_batch"]:
            return
        self._last = step
        if pending is None:
            return
        if not (run["nonfinite"] or run["corrupt_state"] or run.get("loss", 0.0) > pending.bar):
            self._sound += 1
            self._pending = None if self._sound >= pending.sound_needed else pending
            return
        pending.bad += 1
        if pending.bad == _BAD_STEPS:
            self._pending = None
            self._report(pending, run.get("loss", math.nan))

    def _report(self, pending: _Pending, loss: float) -> None:
        message = f"the rollback to step {pending.origin} did not take: the loss is {loss:.4g} after it"
        if not pending.at_fault:
            self._events.alert("rollback-failed", f"{message}. The weights may not have been the cause")
        elif self.failure is None:
            self.failure = f"the one to step {pending.origin} did not take"
            self._events.alert(
                "rollback-failed",
                f"{message}, so the guard no longer rolls this job back. Something that it does not restore "
                "holds the damage, such as a second copy of the weights. Pass that in state=, and "
                "restart from a checkpoint",
            )
