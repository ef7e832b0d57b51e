"""Audit a model that a guard watches, with that guard's hooks and on its ranks."""

import weakref
from collections.abc import Sequence

import torch

from fp8guard.auditing import Plan
from fp8guard.auditing.procedure import Auditor
from fp8guard.errors import GuardError
from fp8guard.hooks.names import unwrapped
from fp8guard.record.inbox import Command
from fp8guard.rules.intervention import NotApplicable
from fp8guard.training.callbacks import LossClosure
from fp8guard.training.console import logger
from fp8guard.training.distributed.comm import RankLost
from fp8guard.training.events import EventLog
from fp8guard.training.rerun import generators
from fp8guard.training.rerun.generators import StepRandomness

# A second set of hooks on the same layers would disturb the first. A dropped guard leaves this by itself.
_OPEN: weakref.WeakSet["LiveAudits"] = weakref.WeakSet()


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
        events: EventLog,
    ) -> None:
        self._model, self._auditor, self._randomness = model, auditor, randomness
        self._events = events
        self._results: dict[str, Plan | str] = {}
        _OPEN.add(self)

    def watches(self, model: torch.nn.Module) -> bool:
        ours, theirs = unwrapped(self._model), unwrapped(model)
        return ours is theirs or (type(ours) is type(theirs) is torch.nn.ModuleList and [*ours] == [*theirs])

    def overlaps(self, modules: set[torch.nn.Module]) -> bool:
        return not modules.isdisjoint(self._model.modules())

    def audit(self, closures: Sequence[LossClosure], budget: float) -> Plan:
        return self._recorded(self._run(closures, budget))

    def _run(self, closures: Sequence[LossClosure], budget: float) -> Plan:
        with generators.kept(), self._randomness.replayed():
            return self._auditor.audit(closures, budget)

    def _recorded(self, plan: Plan) -> Plan:
        self._events.note("audit", f"audit: {plan.summary}", plan=plan.to_dict())
        return plan

    def run_commands(self, commands: Sequence[Command], replay: LossClosure | None) -> None:
        for command in commands:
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
            return str(error) if isinstance(error, GuardError) else f"{type(error).__name__}: {error}"

    def answer(self, command: Command) -> str:
        result = self._results.pop(command.id)
        if isinstance(result, str):
            raise NotApplicable(result)
        return self._recorded(result).summary

    def close(self) -> None:
        _OPEN.remove(self)
