"""The headline figures of a run, for a logger."""

from collections.abc import Mapping

from fp8guard.training.recording.result import StepResult
from fp8guard.training.state.fallbacks import LayerPrecisions

_COUNTS = ("flagged_steps", "skipped_steps", "rollbacks", "nonfinite_steps")


class Figures:
    """The same on every rank. The counts are part of the guard's state, so they go on after a resume."""

    def __init__(self, fallbacks: LayerPrecisions) -> None:
        self._fallbacks = fallbacks
        self._counts = dict.fromkeys(_COUNTS, 0)
        self._fp8_layers = 0.0

    def count(self, result: StepResult) -> None:
        counts, run = self._counts, result.judgement.run
        self._fp8_layers = run.get("fp8_layers", 0.0)
        counts["nonfinite_steps"] += bool(run.get("nonfinite"))
        if result.plan or result.judgement.asked_for_trial:
            decision = result.decision(run)
            counts["flagged_steps"] += bool(decision.proposed)
            counts["rollbacks"] += "rollback" in decision.actions
            # An operator's command is carried out after the update.
            ruled = (each for each in result.plan if each.source == "rule")
            counts["skipped_steps"] += any(each.applied and each.drops_update for each in ruled)

    def values(self) -> dict[str, float]:
        now = {"fp8_layers": self._fp8_layers, "bf16_layers": len(self._fallbacks.real.active)}
        return {name: float(value) for name, value in (self._counts | now).items()}

    def state_dict(self) -> dict[str, int]:
        return dict(self._counts)

    def load_state_dict(self, state: Mapping[str, int] | None) -> None:
        self._counts = {name: (state or {}).get(name, 0) for name in _COUNTS}
