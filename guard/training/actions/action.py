"""What every action has in common. A new one is a subclass and a row in the catalogue."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fp8guard.rules.catalog import DROPPING
from fp8guard.rules.verdict import Verdict
from fp8guard.training.rerun.runner import LossClosure


@dataclass(frozen=True)
class Intervention:
    verdict: Verdict
    action: str
    source: str  # `rule`, `operator` or `user`
    applied: bool
    layers: tuple[str, ...] = ()  # those acted on
    target: Any = None  # what the action has worked out for itself, such as the state to return to
    summary: str = ""  # for the console, where the action's name does not say enough
    fields: Mapping[str, Any] = field(default_factory=dict)  # for the journal
    instead_of: str | None = None  # why an earlier action could not be taken
    repeat: bool = False  # of a recent alert, so it is only journalled

    @property
    def drops_update(self) -> bool:
        """If it is applied. A rollback that would first need a trial may well come to nothing."""
        return self.action in DROPPING and not self.verdict.needs_trial

    @property
    def would_drop(self) -> bool:
        """Whether an enforcing guard drops the update for it. A rule that only observes never does."""
        return self.drops_update and not self.verdict.observes


class NotApplicable(Exception):
    """This action would have no effect."""


class Action:
    """As it stands, this serves the actions that only need announcing. Every method is collective."""

    def plan(self, wish: Intervention, replay: LossClosure | None) -> Intervention | None:
        """Fill in what will be done, and change nothing. None if it is done already. Raises NotApplicable."""
        return wish

    def prepare(self, each: Intervention) -> Intervention:
        """Fill in what depends on the rest of the plan. The intervention is announced next."""
        return each

    def before_update(self, plan: Sequence[Intervention]) -> None:
        """Carry out this action's interventions, if they must come before the update."""

    def after_update(self, plan: Sequence[Intervention]) -> None:
        """Carry them out otherwise."""
