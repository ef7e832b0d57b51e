"""Count the rollbacks that a trial has proved right, for the rules that cut the rate."""

from collections.abc import Mapping
from typing import Any

from fp8guard.training.callbacks import Callback, Restore, Step


class Divergences(Callback):
    def __init__(self) -> None:
        self._count = 0
        self._unreported: float | None = None  # the rate before the latest

    def signals(self) -> dict[str, float]:
        """Only on the first step that runs on the restored weights."""
        return (
            {} if self._unreported is None else {"divergences": self._count, "diverged_lr": self._unreported}
        )

    def post_update(self, step: Step) -> None:
        self._unreported = None

    def on_rollback(self, restore: Restore | None) -> None:
        if restore is not None and (rate := restore.cause.fields.get("diverged_lr")) is not None:
            self._count, self._unreported = self._count + 1, rate

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "unreported": self._unreported}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        self._count, self._unreported = (state["count"], state["unreported"]) if state else (0, None)
