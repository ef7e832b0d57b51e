"""Keep every action within its budget, so that no loop of remedies is endless."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from fp8guard.rules.ruleset import Budget
from fp8guard.rules.verdict import Verdict


class Budgets:
    def __init__(self, budgets: Iterable[Budget]) -> None:
        self._budgets = {budget.action: budget for budget in budgets}
        self._taken: dict[str, deque[int]] = {action: deque() for action in self._budgets}

    def charge(self, step: int, verdict: Verdict) -> Verdict:
        """The verdict with each spent action replaced by its next step."""
        actions, notes = [], []
        for action in verdict.actions:
            while (budget := self._budgets.get(action)) and not self._spend(budget, step):
                notes.append(f"{action} budget spent ({budget.limit} within {budget.within} steps)")
                action = budget.then
            actions.append(action)
        if not notes:
            return verdict
        reason = "; ".join(filter(None, (verdict.reason, *dict.fromkeys(notes))))
        return replace(verdict, actions=tuple(dict.fromkeys(actions)), escalated=True, reason=reason)

    def _spend(self, budget: Budget, step: int) -> bool:
        taken = self._taken[budget.action]
        while taken and taken[-1] > step:  # the run resumed from an earlier step
            taken.pop()
        while taken and step - taken[0] >= budget.within:
            taken.popleft()
        if taken and taken[-1] == step:
            return True
        if len(taken) >= budget.limit:
            return False
        taken.append(step)
        return True

    def refund(self, step: int, action: str) -> None:
        if (taken := self._taken.get(action)) and taken[-1] == step:
            taken.pop()

    def state(self) -> dict[str, list[int]]:
        return {action: list(steps) for action, steps in self._taken.items()}

    def load(self, state: Mapping[str, Sequence[int]]) -> None:
        self._taken = {action: deque(state.get(action, ())) for action in self._budgets}
