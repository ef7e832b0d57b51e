"""From the facts that all ranks share to the verdicts of the rules, and an incident's cause."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fp8guard.hooks.protocol import Array
from fp8guard.rules import Engine, Frame, Verdict
from fp8guard.rules.catalog import DIAGNOSED, SIGNALS
from fp8guard.training.consensus.reduce import SharedMetrics
from fp8guard.training.judgement.baseline import Baseline
from fp8guard.training.judgement.blindness import BlindnessAlerts
from fp8guard.training.judgement.cause import Diagnosis, Finding
from fp8guard.training.judgement.incident import IncidentFacts
from fp8guard.training.judgement.rerun import LossClosure
from fp8guard.training.judgement.signals import DerivedSignals
from fp8guard.training.metrics.collector import LocalMetrics
from fp8guard.training.mode import Mode
from fp8guard.training.state.fallbacks import Bf16Fallbacks


@dataclass(frozen=True)
class Judgement:
    """The same on every rank."""

    run: Mapping[str, float]
    verdicts: Sequence[Verdict]
    finding: Finding | None
    troubled: bool  # a rule that would drop the update held, whether or not it fired


class Judge:
    def __init__(
        self,
        engine: Engine,
        mode: Mode,
        derived: DerivedSignals,
        facts: IncidentFacts,
        diagnosis: Diagnosis,
        baseline: Baseline,
        fallbacks: Bf16Fallbacks,
        blindness: BlindnessAlerts,
    ) -> None:
        self._engine, self._mode, self._derived, self._facts = engine, mode, derived, facts
        self._diagnosis, self._baseline = diagnosis, baseline
        self._fallbacks, self._blindness = fallbacks, blindness

    def judge_tensors(self, step: int, local: LocalMetrics) -> tuple[list[Verdict], bool]:
        """This rank's own verdicts, and whether it is troubled."""
        self._engine.begin_step()
        verdicts = self._engine.match_tensors(Frame(step, local.run, local.numerics.signals))
        return verdicts, self._engine.troubled

    def judge_run(
        self, step: int, local: LocalMetrics, shared: SharedMetrics, replay: LossClosure | None
    ) -> Judgement:
        """Collective."""
        run = {**self._derived.of(step, shared.run, replay), **shared.run}  # what the user logged counts
        on_the_run = self._engine.match_run(Frame(step, run))
        troubled = self._engine.troubled or bool(
            shared.flags["troubled"] or run["nonfinite"] or run["corrupt_state"]
        )
        verdicts = [*shared.verdicts, *(self._attribute(verdict, shared) for verdict in on_the_run)]
        if shared.corruption:  # the rest are its symptoms, so the journal names it first
            verdicts.sort(key=lambda verdict: "corrupt_state" not in verdict.signals)
        finding = None
        if replay is not None and (acting := [verdict for verdict in verdicts if self._is_incident(verdict)]):
            finding, remedies = self._diagnose(step, replay, run, local.numerics.signals, acting)
            verdicts += remedies
        self._blindness.follow(run, verdicts)
        return Judgement(run, verdicts, finding, troubled)

    def _attribute(self, verdict: Verdict, shared: SharedMetrics) -> Verdict:
        """Add to a run rule's verdict what is known about the signals that decided it."""
        reason, layers, names = verdict.reason, verdict.layers, verdict.signals
        if "corrupt_state" in names and shared.corruption:
            reason += f" ({shared.corruption.text})"
        elif "nonfinite" in names and shared.origin:
            reason += f" ({shared.origin.text})"
        hints = (SIGNALS[name].hint for name in names if name in SIGNALS and shared.run.get(name))
        reason += "".join(f": {hint}" for hint in hints if hint)
        if "bf16_age" in names and (switch := self._fallbacks.last_switch) is not None:
            layers = switch[1]
        return dataclasses.replace(verdict, rank=shared.rank_behind(names), reason=reason, layers=layers)

    def _is_incident(self, verdict: Verdict) -> bool:
        actions = DIAGNOSED.intersection(verdict.actions)
        # A rule that keeps asking for a switch already made is no incident.
        repeats = not verdict.tensors and self._fallbacks.of(applied=self._mode.enforcing).active
        return bool(actions - {"bf16"} if repeats else actions)

    def _diagnose(
        self,
        step: int,
        replay: LossClosure,
        run: Mapping[str, float],
        signals: Mapping[str, Array],
        verdicts: Sequence[Verdict],
    ) -> tuple[Finding, list[Verdict]]:
        """The cause, and the verdicts of the rules that read it."""
        request, rank = self._facts.request(replay, run, signals, verdicts), verdicts[0].rank
        finding = self._diagnosis.find_cause(request)
        if finding.cause == "transient":
            evidence = f"{finding.evidence}; {self._facts.hardware(rank)}"
            finding = dataclasses.replace(finding, evidence=evidence)
        stale = request.misscaled or any("rescale" in verdict.actions for verdict in verdicts)
        remedies = self._engine.match_cause(Frame(step, {**run, "stale_scale": stale}, cause=finding.cause))
        return finding, [dataclasses.replace(v, layers=finding.layers, rank=rank) for v in remedies]

    def commit(self, judgement: Judgement, *, would_drop: bool) -> None:
        """Let the step's values into the baselines."""
        self._engine.commit(would_drop)
        if not (judgement.troubled or would_drop):
            self._baseline.add(judgement.run)
