"""One action that a rule or a person has asked for, on its way to being carried out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fp8guard.rules.catalog import DROPPING
from fp8guard.rules.verdict import Verdict


@dataclass(frozen=True)
class Intervention:
    verdict: Verdict
    action: str
    source: str = "rule"  # or `operator`, or `user`
    applied: bool = False  # False if it is only recorded
    layers: tuple[str, ...] = ()  # those acted on
    target: Any = None  # what the action has worked out for itself, such as the state to return to
    summary: str = ""  # for the console, where the action's name does not say enough
    fields: Mapping[str, Any] = field(default_factory=dict)  # for the journal
    instead_of: str | None = None  # why an earlier action could not be taken
    repeat: bool = False  # of a recent alert, so it is only journalled
    budget: str | None = None  # the action whose budget it spends, if that is not its own. "" spends none.

    @property
    def needs_trial(self) -> bool:
        return self.action == "rollback" and bool(self.verdict.rollback.trial)

    @property
    def drops_update(self) -> bool:
        """If it is applied. A rollback that would first need a trial may well come to nothing."""
        return self.action in DROPPING and not self.needs_trial

    @property
    def would_drop(self) -> bool:
        """Whether an enforcing guard drops the update for it. A rule that only observes never does."""
        return self.drops_update and not self.verdict.observes


class NotApplicable(Exception):
    """The action would have no effect. Its rule escalates, or else takes the `fallback`."""

    def __init__(self, why: str, *, fallback: str = "alert", may_stop: bool = True) -> None:
        super().__init__(why)
        self.fallback, self.may_stop = fallback, may_stop
