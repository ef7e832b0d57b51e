"""Name an incident's cause by rerunning its batch under changed conditions, within the budget of reruns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fp8guard.incidents.incident import name_layers
from fp8guard.training.callbacks import LossClosure
from fp8guard.training.decide.incident import IncidentFacts, RerunRequest
from fp8guard.training.decide.loss_level import LossLevel
from fp8guard.training.decide.trial.comparison import LATEST, Comparison
from fp8guard.training.progress import Progress
from fp8guard.training.rerun.budget import BudgetSpent, RerunBudget
from fp8guard.training.rerun.runner import RerunFailed
from fp8guard.training.rerun.step_reruns import Outcome, StepReruns
from fp8guard.training.state.training_state import Snapshot


@dataclass(frozen=True)
class Finding:
    cause: str
    evidence: str
    layers: tuple[str, ...] = ()  # for `precision`: a smallest set that must leave FP8
    snapshot: Snapshot | None = None  # the one that the batch was also run on
    losses: tuple[float, float] | None = None  # on the present weights and on that snapshot


class Diagnosis:
    def __init__(
        self,
        reruns: StepReruns,
        facts: IncidentFacts,
        level: LossLevel,
        progress: Progress,
        warn: Callable[[str], None],
        seconds: float,
    ) -> None:
        self._facts, self._budget = facts, RerunBudget(progress, seconds)
        self._reruns, self._level, self._warn = reruns, level, warn

    def _timed(self, replay: LossClosure, **how: Any) -> Outcome:
        try:
            return self._reruns.run(replay, **how)
        finally:
            self._budget.charge(self._reruns.runner.last_seconds)

    def _run(self, incident: RerunRequest, outside: Sequence[str] = (), *, as_used: bool = True) -> Outcome:
        self._budget.require(1)
        return self._timed(incident.replay, outside=outside, suspects=incident.own_tensors, as_used=as_used)

    def find_cause(self, incident: RerunRequest) -> Finding:
        try:
            self._budget.require(1)  # before the gradients are copied for nothing
            with self._reruns.runner.without_trace():
                return self._examine(incident)
        except BudgetSpent:
            return Finding("unknown", "the budget of reruns is spent")
        except RerunFailed as error:
            self._warn(f"replay failed, so incidents have no cause ({error})")
            return Finding("unknown", f"replay failed: {error}")

    def _examine(self, incident: RerunRequest) -> Finding:
        healthy = self._level.is_healthy
        # A rule may fire on a step that went well, because the scales for the next one are wrong.
        as_used = not healthy(incident.seen)
        if not as_used and not incident.has_tensors:
            return Finding("unknown", f"the step shows no damage to reproduce ({incident.seen})")
        again = self._run(incident, as_used=as_used)
        if as_used and self._level.cures(incident.seen, again):
            if again.drew_others:
                return Finding(
                    "unknown", f"a rerun gave {again}, but with other Python or NumPy random numbers"
                )
            return Finding("transient", f"the same computation gave {incident.seen}, and now {again}")
        if healthy(again):
            return Finding("unknown", f"the step shows no damage to reproduce ({incident.seen})")
        evidence = f"rerun{'' if as_used else ' with the next scales'}: {again}"
        if incident.fp8_layers:
            in_fp8, again = again, self._run(incident, incident.fp8_layers)
            evidence += f"; outside FP8: {again}"
            if self._level.cures(in_fp8, again) and not incident.corrupt:
                layers = self._fewest_layers(incident, as_used)
                evidence += f"; {name_layers(layers, 3)} in BF16 is enough"
                return Finding("precision", evidence, tuple(layers))
        if incident.snapshot is None:
            return Finding("unknown", f"{evidence}; there is no trusted snapshot to compare with")
        with self._reruns.weights_of(incident.snapshot):
            earlier = self._run(incident, incident.fp8_layers)
        evidence += f"; on the weights of step {incident.snapshot.position.step}: {earlier}"
        losses = math.nan if incident.corrupt else again.score, earlier.score
        comparison = Comparison.of(self._level, losses[0], incident.snapshot.position.loss)
        if comparison.snapshot_wins(*losses, LATEST):
            cause = "weights"
        else:
            # Precision is not ruled out while a layer cannot leave FP8.
            open_question = healthy(again) or self._level.cures(again, earlier) or again.stayed_in_fp8
            cause = "unknown" if open_question else "data"
        return Finding(cause, evidence, snapshot=incident.snapshot, losses=losses)

    def compare_weights(
        self, replay: LossClosure, snapshot: Snapshot, known: Finding | None
    ) -> tuple[float, float] | None:
        """One batch's loss on the present weights and on the snapshot's. None if it cannot be rerun.

        Both run outside FP8, since the present scales need not fit the snapshot.
        """
        if known is not None and known.snapshot is snapshot:
            return known.losses
        layers = self._facts.fp8_layers()
        try:
            self._budget.require(2)
            with self._reruns.runner.without_trace():
                present = self._timed(replay, outside=layers)
                with self._reruns.weights_of(snapshot):
                    return present.score, self._timed(replay, outside=layers).score
        except BudgetSpent:
            return None
        except RerunFailed as error:
            self._warn(f"replay failed, so a trial needs batches of its own ({error})")
            return None

    def _fewest_layers(self, incident: RerunRequest, as_used: bool) -> list[str]:
        """Bisect for one needed layer at a time. With the suspects first, most searches are short."""
        suspects = [layer for layer in incident.suspect_layers if layer in incident.fp8_layers]
        candidates = list(dict.fromkeys((*suspects, *incident.fp8_layers)))
        needed: list[str] = []

        def cures(count: int) -> bool:
            return self._level.is_healthy(self._run(incident, needed + candidates[:count], as_used=as_used))

        try:
            if suspects and len(suspects) < len(candidates) and cures(len(suspects)):
                candidates = suspects
            while candidates and not (needed and cures(0)):
                low, high = 0, len(candidates)  # the first `high` cure it, the first `low` do not
                while high - low > 1:
                    middle = (low + high) // 2
                    low, high = (low, middle) if cures(middle) else (middle, high)
                needed.append(candidates[high - 1])
                candidates = candidates[: high - 1]
        except BudgetSpent:
            return needed + candidates  # known to cure it, though perhaps not the fewest
        return needed

    def objection(self, replay: LossClosure, layers: Sequence[str]) -> str | None:
        """A model can come to rely on clipping, so that leaving FP8 is itself a spike."""
        # A search for the layers may have spent the incident's share, and its result must still be vetted.
        if not self._budget.has_time(2):
            return None
        try:
            with self._reruns.runner.without_trace():
                before, after = self._timed(replay).loss, self._timed(replay, outside=layers).loss
        except RerunFailed as error:
            self._warn(f"replay failed, so FP8 and BF16 cannot be compared ({error})")
            return None
        if not math.isfinite(before) or not self._level.is_raised(after, before):
            return None
        return f"this batch's loss would go from {before:.4g} to {after:.4g}"
