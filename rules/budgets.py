"""Keep every action within its budget, so that no loop of remedies is endless."""

from collections.abc import Iterable, Mapping, Sequence

from fp8guard.rules.ruleset import Budget


class Budgets:
    def __init__(self, budgets: Iterable[Budget]) -> None:
        self._budgets = {budget.action: budget for budget in budgets}
        self._taken: dict[str, list[int]] = {action: [] for action in self._budgets}

    def spent(self, step: int, action: str) -> Budget | None:
        """The action's budget, if it allows no more at this step."""
        if (budget := self._budgets.get(action)) is None:
            return None
        earlier = sum(0 < step - taken < budget.within for taken in self._taken[action])
        return budget if earlier >= budget.limit else None

    def replacements(self, step: int) -> dict[str, str]:
        """What stands in for each action whose budget is spent at this step."""
        found: dict[str, str] = {}
        for action in (action for action, taken in self._taken.items() if taken):
            passed, last = set(), action
            while last not in passed and (spent := self.spent(step, last)):
                passed.add(last)
                last = found[action] = spent.then
        return found

    def charge(self, step: int, action: str) -> None:
        """A step counts once, however many rules take the action on it."""
        if (budget := self._budgets.get(action)) is not None:
            # Later steps are there if the run has resumed from an earlier one.
            self._taken[action] = [*(s for s in self._taken[action] if 0 < step - s < budget.within), step]

    def of(self, action: str) -> Budget:
        return self._budgets[action]

    def state(self) -> dict[str, list[int]]:
        return {action: list(steps) for action, steps in self._taken.items()}

    def load(self, state: Mapping[str, Sequence[int]]) -> None:
        self._taken = {action: list(state.get(action, ())) for action in self._budgets}
