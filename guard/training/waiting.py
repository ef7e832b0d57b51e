"""Whether the host waits for a step before its update, or judges it while the next one runs.

All ranks reach the same answer: what only one of them knows counts once they have voted on it.
"""

from dataclasses import dataclass, field

import torch

from fp8guard.hooks import protocol
from fp8guard.rules.catalog import PASSIVE
from fp8guard.rules.engine import Engine
from fp8guard.rules.gate import Gate
from fp8guard.training.callbacks import Callback, Restore, Step
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.events import EventLog
from fp8guard.training.flags import Flag, Flags
from fp8guard.training.mode import Mode
from fp8guard.training.optim.grad_norm import Gradients
from fp8guard.training.optim.held_update import Holding
from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.state.trust import SETTLED

OWN_UPDATE = "the loop calls guard.decide, and needs the answer at once"
REPLAY = "it is given replay, and a rerun needs the step's batch and weights"
TRAINER = "the trainer waits for the GPU on every step anyway"
TURNED_OFF = "judge_late is off"
_FIRST_STEPS = 2  # which make the optimizer's state and the first snapshot
_READABLE = protocol.ON_DEVICE | {"loss", "grad_norm", "nonfinite", "corrupt_state"}


def gpu_of(parameters: list[torch.Tensor]) -> torch.device | None:
    devices = {parameter.device for parameter in parameters}
    return devices.pop() if len(devices) == 1 and not parameters[0].is_cpu else None


@dataclass(kw_only=True, eq=False)
class Waiting(Callback):
    engine: Engine
    gate: Gate
    optimization: Optimization
    holding: Holding
    gradients: Gradients
    ranks: Ranks
    mode: Mode
    events: EventLog
    always: str | None
    """Why this loop has to wait, whatever the job is like."""
    if_enforcing: str | None = None
    """The same for a loop that has to wait only for a guard that acts."""
    device: torch.device | None = None
    reason: str | None = None
    """Why it waits on every step at present."""
    _job: str | None = None
    _steps: int = _FIRST_STEPS  # that are still to wait
    _reads: int = 0
    _said: set[str | None] = field(default_factory=set)

    def introduce(self) -> str:
        """Collective, at attach. Returns a clause for the first message."""
        self._inspect_job()
        self.reason = self._reason(0)[0]
        self._said.add(self.reason)
        self.events.publish(waits=self.reason)
        return self._describe()

    def from_now_on(self, why: str) -> None:
        """Wait on every step. An earlier reason stands."""
        self.always = self.always or why

    def _describe(self) -> str:
        if self.reason is None:
            return "judging each step while the next one runs"
        return f"judging each step before its update, because {self.reason}"

    def _inspect_job(self) -> None:
        """Collective."""
        self.device = gpu_of(self.optimization.parameters)
        self._job = self.ranks.first_problem(self._own_objection())

    def _own_objection(self) -> str | None:
        if self.device is None and all(parameter.is_cpu for parameter in self.optimization.parameters):
            return "the model is on the CPU"
        if self.device is None or self.optimization.parameters[0].device != self.device:
            return "the model is not on one GPU"
        if self.optimization.scaler is not None:
            return "its loss scaler needs to know of an overflow"
        if self.ranks.device not in (None, self.device):
            return "its process group does not communicate on the GPU"
        return (self.if_enforcing or self.holding.objection()) if self.mode.enforcing else None

    def _reason(self, step: int) -> tuple[str | None, bool]:
        """The reason to wait on every step, and whether this one has to."""
        why = self.always or self._job
        if why is None and self.gradients.clips_by_exchange:
            why = "clipping needs the other ranks' gradient norms"
        if why is None and self.ranks.size > 1 and self.engine.rules.has_mixed_rules:
            why = "a rule reads both tensor signals and signals of all ranks"
        if why is None and self.mode.enforcing:
            readable = _READABLE - {"grad_norm"} if self.gradients.split else _READABLE
            if objection := self.gate.objection(step, readable):
                return objection[0] if objection[1] else None, True
        return why, why is not None

    def decide(
        self, step: int, flags: Flags, callbacks: Callback, *, owed: bool, read: bool
    ) -> tuple[bool, Flags]:
        """Whether this step waits, and these `flags` with what the other ranks must hear about that.

        `owed` says that the last step has left an action to this one, and `read` that its decision was read.
        A loop that always reads it waits anyway, and on several ranks it would see only a preview of each.
        """
        alone, self._reads = self.ranks.size == 1, self._reads + 1 if read else 0
        if alone and flags[Flag.HAS_REPLAY]:
            self.from_now_on(REPLAY)
        reason, waits = self._reason(step)
        if reason != self.reason:
            news, self.reason = None in (reason, self.reason), reason
            self.events.publish(waits=reason)
            if news:
                self.events.note("waiting", f"step {step}: {self._describe()}", quiet=reason in self._said)
                self._said.add(reason)
        if waits:
            return True, flags
        changed = self._own_objection() is not None
        wanted = changed or any(flags.values()) or callbacks.wants_wait() or (self._reads > 1 and not alone)
        flags = {**flags, Flag.WANTS_WAIT: wanted and not alone, Flag.JOB_CHANGED: changed}
        if owed or self._steps > 0 or (wanted and alone) or callbacks.needs_wait():
            return True, flags
        return False, {**flags, Flag.HAS_MESSAGES: False}

    def on_rollback(self, restore: Restore | None) -> None:
        self._steps = _FIRST_STEPS if restore is None else SETTLED

    def on_step_end(self, step: Step) -> None:
        votes, self._steps = step.votes, self._steps - 1
        if votes.any(Flag.HAS_REPLAY):
            self.from_now_on(REPLAY)
        if self.always is None and (votes.any(Flag.HAS_MESSAGES) or votes.any(Flag.JOB_CHANGED)):
            self._inspect_job()  # a command may have changed the mode
        acted = any(each.applied and each.action not in PASSIVE for each in (*step.plan, *step.commanded))
        if acted or (self.mode.enforcing and not step.healthy):
            self._steps = SETTLED
        elif votes.any(Flag.WANTS_WAIT):
            self._steps = max(self._steps, 1)
