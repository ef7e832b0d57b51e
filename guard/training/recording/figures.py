"""The headline figures of a run, for a logger."""

from collections.abc import Mapping

from fp8guard.training.callbacks import Step
from fp8guard.training.state.fallbacks import LayerPrecisions

_COUNTS = ("flagged_steps", "skipped_steps", "rollbacks", "nonfinite_steps")


class Figures:
    """The same on every rank. The counts are part of the guard's state, so they go on after a resume."""

    def __init__(self, fallbacks: LayerPrecisions) -> None:
        self._fallbacks = fallbacks
        self._counts = dict.fromkeys(_COUNTS, 0)
        self._latest = {"fp8_layers": 0.0, "applied_lr": 0.0, "lr_factor": 1.0}

    def count(self, step: Step) -> None:
        counts = self._counts
        factor = step.run["lr_factor"]
        # A trainer logs its schedule's rate, since a cut is in the optimizer only during the update.
        self._latest = {
            "fp8_layers": step.run.get("fp8_layers", 0.0),
            "applied_lr": step.run.get("lr", 0.0) * factor,
            "lr_factor": factor,
        }
        counts["nonfinite_steps"] += bool(step.run.get("nonfinite"))
        if step.verdicts or step.plan or step.commanded:
            counts["flagged_steps"] += bool(step.proposed)
            counts["rollbacks"] += "rollback" in step.actions
            counts["skipped_steps"] += step.dropped

    def values(self) -> dict[str, float]:
        now = {**self._latest, "bf16_layers": len(self._fallbacks.real.active)}
        return {name: float(value) for name, value in (self._counts | now).items()}

    def state_dict(self) -> dict[str, int]:
        return dict(self._counts)

    def load_state_dict(self, state: Mapping[str, int] | None) -> None:
        self._counts = {name: (state or {}).get(name, 0) for name in _COUNTS}
