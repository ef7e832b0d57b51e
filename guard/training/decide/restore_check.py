"""Check each rollback by its result. This is the net under copies of the weights that nobody has listed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from fp8guard.hooks.storage import flat
from fp8guard.training.callbacks import Callback, Restore, Step
from fp8guard.training.decide.loss_level import LossLevel
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.events import EventLog
from fp8guard.training.flags import Flag
from fp8guard.training.state.training_state import TrainingState

_BAD_STEPS = 4
_SOUND_STEPS = 2  # the first update may bring the damage back from a copy of the weights


@dataclass
class _Pending:
    origin: int  # the step that was restored
    lost: int  # updates
    bar: float  # a loss above this is nearer to the damaged one than to that state's
    at_fault: bool  # nothing but the rollback can explain bad passes
    proven: bool  # the snapshot has done well on this data, so bad passes on its weights mean other data
    bad: int = 0

    def is_bad(self, run: Mapping[str, float]) -> bool:
        return bool(run["nonfinite"] or run["corrupt_state"]) or run.get("loss", 0.0) > self.bar


class RestoreCheck(Callback):
    """Collective, and the same on every rank."""

    def __init__(self, level: LossLevel, state: TrainingState, ranks: Ranks, events: EventLog) -> None:
        self._level, self._state, self._ranks, self._events = level, state, ranks, events
        self._last: Step | None = None
        self._pending: _Pending | None = None
        self._sound = 0
        self._abandoned = self._restored = torch.zeros(0)
        self.failure: str | None = None
        """Why rollbacks are no longer used in this job."""

    @torch.no_grad()
    def _fingerprint(self) -> torch.Tensor:
        parts = flat(self._state.parameters()).values()
        sums = [part.sum(dtype=torch.float32) for part in parts if part.element_size() > 1]
        return torch.tensor([each.item() for each in sums]).nan_to_num(1e30).double()

    def before_rollback(self) -> None:
        self._state.complete_update()
        self._abandoned = self._fingerprint()

    def _abandoned_weights_are_back(self) -> bool:
        """An update or two from the restored weights cannot come so near to them."""
        now = self._fingerprint()
        own = [float((now - then).square().sum()) for then in (self._abandoned, self._restored)]
        to_abandoned, to_restored = map(sum, zip(*self._ranks.all_gather_object(own), strict=True))
        return bool(100 * to_abandoned < to_restored)

    def on_rollback(self, restore: Restore | None) -> None:
        self._sound = 0
        if restore is None or self._last is None:
            self._pending = None
            return
        self._restored = self._fingerprint()
        run, level = self._last.run, restore.position.loss
        loss = run.get("loss", -math.inf)
        raised = level is not None and math.isfinite(loss) and self._level.is_raised(loss, level)
        self._pending = self._pending or _Pending(
            restore.position.step,
            lost=restore.cause.fields["steps_lost"],
            bar=(loss + level) / 2 if raised and level is not None else math.inf,
            at_fault=bool(run["corrupt_state"]) or not (raised or run["nonfinite"]),
            proven=restore.cause.fields.get("cause") == "weights",
        )

    def post_exchange(self, run: Mapping[str, float]) -> None:
        pending = self._pending
        # As many updates as were lost may simply have repeated them.
        suspect = pending and not pending.bad and pending.is_bad(run) and pending.lost != self._sound
        if suspect and self._abandoned_weights_are_back():
            self._fail("the weights that it replaced are back")

    def post_decision(self, step: Step) -> None:
        run, pending = step.run, self._pending
        if step.votes.any(Flag.ON_SNAPSHOT) or run["empty_batch"]:
            return
        self._last = step
        if pending is None:
            return
        if not pending.is_bad(run):
            self._sound += 1
            self._pending = None if self._sound >= _SOUND_STEPS else pending
            return
        pending.bad += 1
        if pending.bad < _BAD_STEPS:
            return
        result = f"the loss is {run.get('loss', math.nan):.4g} after it"
        # Past a sound pass on the restored weights, a bad one is more likely the data.
        if pending.at_fault and (not self._sound or run["corrupt_state"]):
            self._fail(result)
        elif not (pending.proven or self._sound):
            self._events.alert(
                "rollback-ineffective",
                f"the rollback to step {pending.origin} did not help: {result}. Either the data is the "
                "cause, or it did not take, because the passes use a copy of the weights that is not in "
                "state=",
            )
        self._pending = None

    def _fail(self, evidence: str) -> None:
        pending, self._pending = self._pending, None
        if pending is not None and self.failure is None:
            self.failure = f"the one to step {pending.origin} did not take"
            self._events.alert(
                "rollback-failed",
                f"the rollback to step {pending.origin} did not take: {evidence}, so the guard no longer "
                "rolls this job back. Something that it does not restore holds the damage, such as a second "
                "copy of the weights. Pass that in state=, and restart from a checkpoint from before "
                "the damage",
            )
