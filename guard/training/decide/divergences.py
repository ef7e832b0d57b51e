"""Count the rollbacks that a trial has proved right, for the rules that cut the rate."""

from collections.abc import Mapping
from typing import Any


class Divergences:
    def __init__(self) -> None:
        self._count = 0
        self._won: float | None = None  # the rate before a trial that this step has won
        self._unreported: float | None = None

    def expect(self, rate: float) -> None:
        """A trial is won. It counts once the rollback has really happened."""
        self._won = rate

    def rolled_back(self) -> None:
        if self._won is not None:
            self._count, self._unreported, self._won = self._count + 1, self._won, None

    def signals(self) -> dict[str, float]:
        """Once, on the first step that runs on the restored weights."""
        rate, self._unreported, self._won = self._unreported, None, None
        return {} if rate is None else {"divergences": self._count, "diverged_lr": rate}

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "unreported": self._unreported}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        self._count, self._unreported = (state["count"], state["unreported"]) if state else (0, None)
        self._won = None
