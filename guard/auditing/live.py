"""Audit a model that a guard watches, with that guard's hooks and on its ranks."""

from collections.abc import Sequence

import torch

from fp8guard.auditing import Plan
from fp8guard.auditing.procedure import Auditor
from fp8guard.errors import GuardError
from fp8guard.hooks.names import unwrapped
from fp8guard.record.inbox import Command
from fp8guard.training.actions.action import NotApplicable
from fp8guard.training.console import logger
from fp8guard.training.control import ControlMessages
from fp8guard.training.distributed.comm import RankLost
from fp8guard.training.events import EventLog
from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.rerun.runner import LossClosure, RerunFailed, Reruns, StepRandomness

# A second set of hooks on the same layers would disturb the first.
_OPEN: list["LiveAudits"] = []


def audits_of(model: torch.nn.Module) -> "LiveAudits | None":
    """Those of the guard that is attached to this model, if one is."""
    modules = set(model.modules())
    for each in _OPEN:
        if each.watches(model):
            return each
        if each.overlaps(modules):
            raise GuardError(
                "A guard watches a part or a wrapper of this model. Audit the model that you attached."
            )
    return None


class LiveAudits:
    def __init__(
        self,
        model: torch.nn.Module,
        auditor: Auditor,
        randomness: StepRandomness,
        reruns: Reruns,
        optimization: Optimization,
        events: EventLog,
    ) -> None:
        self._model, self._auditor, self._randomness = model, auditor, randomness
        self._reruns, self._optimization, self._events = reruns, optimization, events
        self._results: dict[str, Plan | str] = {}
        _OPEN.append(self)

    def watches(self, model: torch.nn.Module) -> bool:
        ours, theirs = unwrapped(self._model), unwrapped(model)
        return ours is theirs or (type(ours) is type(theirs) is torch.nn.ModuleList and [*ours] == [*theirs])

    def overlaps(self, modules: set[torch.nn.Module]) -> bool:
        return not modules.isdisjoint(self._model.modules())

    def audit(self, closures: Sequence[LossClosure], budget: float) -> Plan:
        try:
            return self._recorded(self._run(closures, budget))
        except RerunFailed as why:
            raise GuardError(f"Cannot audit, since {why}.") from why

    def _run(self, closures: Sequence[LossClosure], budget: float) -> Plan:
        scaler = self._optimization.scaler
        with self._reruns.scratch_gradients(), self._randomness.again():
            return self._auditor.audit(closures, budget, 1.0 if scaler is None else scaler.get_scale())

    def _recorded(self, plan: Plan) -> Plan:
        self._events.note("audit", f"audit: {plan.summary}", plan=plan.to_dict())
        return plan

    def run_commands(self, messages: ControlMessages | None, replay: LossClosure | None) -> None:
        """Before the update, while `replay` still repeats the step. The answers wait for `answer`."""
        for command in messages.commands if messages else ():
            if command.name == "audit":
                self._results[command.id] = self._attempt(command, replay)

    def _attempt(self, command: Command, replay: LossClosure | None) -> Plan | str:
        if replay is None:
            return "this step has no `replay`. Pass replay= to guard.step on every rank"
        try:
            return self._run([replay], command.budget)
        except RankLost:
            raise
        except Exception as error:  # such as running out of memory, which must not end the run
            logger.debug("the audit failed", exc_info=True)
            return (
                str(error)
                if isinstance(error, GuardError | RerunFailed)
                else f"{type(error).__name__}: {error}"
            )

    def answer(self, command: Command) -> str:
        result = self._results.pop(command.id)
        if isinstance(result, str):
            raise NotApplicable(result)
        return self._recorded(result).summary

    def close(self) -> None:
        _OPEN.remove(self)
