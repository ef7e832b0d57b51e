"""All that is known about one step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fp8guard.training.actions.action import Intervention
from fp8guard.training.consensus.reduce import SharedMetrics
from fp8guard.training.decide.judge import Judgement
from fp8guard.training.decision import Decision
from fp8guard.training.measure.collector import LocalMetrics


@dataclass(frozen=True)
class StepResult:
    step: int
    local: LocalMetrics
    shared: SharedMetrics
    judgement: Judgement
    plan: Sequence[Intervention]

    @property
    def dropped(self) -> bool:
        """Whether the guard drops the update."""
        return any(each.applied and each.drops_update for each in self.plan)

    @property
    def would_drop(self) -> bool:
        """Whether it would, if it enforced its rules."""
        return any(each.would_drop for each in self.plan)

    @property
    def updated(self) -> bool:
        return not self.dropped and not self.shared.flags["scaler_skips"]

    @property
    def troubled(self) -> bool:
        return self.judgement.troubled or self.would_drop

    @property
    def cause(self) -> str | None:
        return self.judgement.finding.cause if self.judgement.finding else None

    def signals(self, *, lr_factor: float) -> dict[str, float]:
        """A copy of the run signals, with the cut that the update really got."""
        return {**self.judgement.run, **({} if self.dropped else {"lr_factor": lr_factor})}

    def decision(self, signals: Mapping[str, float]) -> Decision:
        plan = [each for each in self.plan if not each.repeat]
        waiting = ["rollback"] * self.judgement.asked_for_trial
        proposed = tuple(dict.fromkeys([*(each.action for each in plan), *waiting]))
        actions = tuple(dict.fromkeys(each.action for each in plan if each.applied))
        return Decision(self.step, self.updated, actions, proposed, self.cause, signals)

    def journal_fields(self, batch: int) -> dict[str, Any]:
        """What each of the step's journal lines says about the step."""
        origin, corruption = self.shared.origin, self.shared.corruption
        fields: dict[str, Any] = {
            "first_bad_layer": (corruption and corruption.layer) or (origin and origin.layer)
        }
        if (finding := self.judgement.finding) is not None:
            fields |= {"cause": finding.cause, "evidence": finding.evidence}
            fields |= {"cause_layers": list(finding.layers) or None}
            fields |= {"batch": batch if finding.cause == "data" else None}
        return fields | dict(self.judgement.trial.fields)
