"""From the facts that all ranks share to the verdicts of the rules, and an incident's cause."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fp8guard.hooks.protocol import Array
from fp8guard.rules.catalog import CHECK_SIGNALS, DIAGNOSED, DROPPING, SIGNALS
from fp8guard.rules.engine import Engine
from fp8guard.rules.verdict import Frame, Verdict
from fp8guard.training.consensus.reduce import Consensus, SharedMetrics
from fp8guard.training.decide.baseline import Baseline
from fp8guard.training.decide.blindness import BlindnessAlerts
from fp8guard.training.decide.diagnosis import Diagnosis, Finding
from fp8guard.training.decide.incident import IncidentFacts
from fp8guard.training.decide.signals import DerivedSignals
from fp8guard.training.decide.trials import Trials, TrialStep
from fp8guard.training.measure.collector import LocalMetrics
from fp8guard.training.mode import Mode
from fp8guard.training.rerun.runner import LossClosure, Outcome
from fp8guard.training.state.fallbacks import LayerPrecisions


@dataclass(frozen=True)
class Judgement:
    """The same on every rank."""

    run: Mapping[str, float]
    verdicts: Sequence[Verdict]
    finding: Finding | None
    troubled: bool  # a rule that would drop the update held, whether or not it fired
    trial: TrialStep
    asked_for_trial: bool = False


class Judge:
    def __init__(
        self,
        engine: Engine,
        consensus: Consensus,
        mode: Mode,
        derived: DerivedSignals,
        facts: IncidentFacts,
        diagnosis: Diagnosis,
        baseline: Baseline,
        fallbacks: LayerPrecisions,
        trials: Trials,
        blindness: BlindnessAlerts,
    ) -> None:
        self._engine, self._mode, self._derived, self._facts = engine, mode, derived, facts
        self._diagnosis, self._baseline, self._trials = diagnosis, baseline, trials
        self._consensus, self._fallbacks, self._blindness = consensus, fallbacks, blindness

    def judge_tensors(self, step: int, local: LocalMetrics) -> tuple[list[Verdict], dict[str, bool]]:
        """This rank's own verdicts, and the flags that the others must hear of."""
        self._engine.begin_step()
        verdicts = []
        if not self._trials.on_snapshot:  # or the signals say nothing about the present weights
            verdicts = self._engine.match_tensors(Frame(step, local.run, local.numerics.signals), mixed=False)
        return [_with_evidence(verdict, local) for verdict in verdicts], {
            "troubled": self._engine.troubled,
            "ran_on_snapshot": self._trials.on_snapshot and self._trials.end_passes(),
            "change_expected": self._baseline.change_expected,
        }

    def judge_run(
        self, step: int, local: LocalMetrics, shared: SharedMetrics, replay: LossClosure | None
    ) -> Judgement:
        """Collective."""
        run = {**self._derived.of(step, shared.run, replay), **shared.run}  # what the user logged counts
        trial = None
        if self._trials.on_snapshot:
            whole = shared.flags["ran_on_snapshot"] == shared.size and not shared.flags["change_expected"]
            trial = self._trials.judge_snapshot(run.get("loss") if whole else None)
        if shared.flags["change_expected"]:
            self._trials.expect_change()
        if trial is not None:
            return Judgement(run, trial.verdicts, trial.finding, troubled=True, trial=trial)
        verdicts, troubled = list(shared.verdicts), bool(shared.flags["troubled"])
        if self._engine.rules.has_mixed_rules:
            own = self._engine.match_tensors(Frame(step, run, local.numerics.signals), mixed=True)
            mixed, troubled = self._consensus.share(
                [_with_evidence(verdict, local) for verdict in own],
                troubled=troubled or self._engine.troubled,
            )
            verdicts += mixed
        verdicts += [self._attribute(verdict, shared) for verdict in self._engine.match_run(Frame(step, run))]
        troubled |= self._engine.troubled or bool(run["nonfinite"] or run["corrupt_state"])
        if shared.corruption:  # the rest are its symptoms, so the journal names it first
            verdicts.sort(key=lambda verdict: "corrupt_state" not in verdict.signals)
        finding = None
        if replay is not None and (acting := [v for v in verdicts if self._is_incident(v, run)]):
            finding, remedies = self._diagnose(step, replay, run, local.numerics.signals, acting)
            verdicts += remedies
        self._blindness.follow(run, verdicts)
        verdicts, asking = self._hold_back(verdicts)
        trial = self._trials.judge(run, asking, finding, replay)
        if trial.finding is not None and (finding is None or trial.winner is not None):
            finding = finding if finding and finding.cause == trial.finding.cause else trial.finding
        verdicts += trial.verdicts
        return Judgement(run, verdicts, finding, troubled or trial.running, trial, bool(asking))

    def _hold_back(self, verdicts: Sequence[Verdict]) -> tuple[list[Verdict], list[Verdict]]:
        """Those that stand as they are, and those that wait for a trial."""
        enforced = [verdict for verdict in verdicts if self._mode.applies(verdict)]
        asking = [verdict for verdict in enforced if verdict.needs_trial]
        standing = [verdict for verdict in verdicts if verdict not in asking]
        if any("rollback" in verdict.actions and not verdict.needs_trial for verdict in enforced):
            self._trials.cancel()  # an impossible value needs no proof, and is no divergence
            return standing, []
        return standing, asking

    def _attribute(self, verdict: Verdict, shared: SharedMetrics) -> Verdict:
        """Add to a run rule's verdict what is known about the signals that decided it."""
        reason, layers, names = verdict.reason, verdict.layers, verdict.signals
        if "corrupt_state" in names and shared.corruption:
            reason += f" ({shared.corruption.text})"
        elif "nonfinite" in names and shared.origin:
            reason += f" ({shared.origin.text})"
        elif "replica_mismatch" in names and shared.mismatch:
            reason, layers = shared.mismatch.text, (shared.mismatch.layer,)
        hints = (SIGNALS[name].hint for name in names if name in SIGNALS and shared.run.get(name))
        reason += "".join(f": {hint}" for hint in hints if hint)
        if "bf16_age" in names and (switch := self._fallbacks.last_switch) is not None:
            layers = switch[1]
        return dataclasses.replace(verdict, rank=shared.rank_behind(names), reason=reason, layers=layers)

    def _is_incident(self, verdict: Verdict, run: Mapping[str, float]) -> bool:
        if verdict.observes:  # a cause would let other rules act
            return False
        if not CHECK_SIGNALS.isdisjoint(verdict.signals):  # it knows its layer, and the loss shows nothing
            return False
        if not (actions := DIAGNOSED.intersection(verdict.actions)):
            return "loss" in verdict.signals and not self._baseline.accepts(
                Outcome(run.get("loss", 0), 0, False)
            )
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
        dropped = any(not v.needs_trial and not DROPPING.isdisjoint(v.actions) for v in verdicts)
        known = {**run, "stale_scale": stale, "update_dropped": dropped}
        remedies = self._engine.match_cause(Frame(step, known, cause=finding.cause))
        return finding, [dataclasses.replace(v, layers=finding.layers, rank=rank) for v in remedies]

    def commit(self, judgement: Judgement, *, would_drop: bool) -> None:
        """Let the step's values into the baselines."""
        self._engine.commit(would_drop)
        if not (judgement.troubled or would_drop):
            self._baseline.add(judgement.run)
        self._trials.after_commit()
        for verdict in judgement.verdicts:
            if verdict.needs_trial:  # only observed
                self._engine.assume_trial_lost(verdict.rule)


def _with_evidence(verdict: Verdict, local: LocalMetrics) -> Verdict:
    """A check's verdict says what was measured on its worst tensor, in place of the rule's comparison."""
    for name in verdict.signals:
        if name in CHECK_SIGNALS and name in local.numerics.signals:
            value = local.numerics.signals[name][verdict.tensors[0]]
            return dataclasses.replace(verdict, reason=SIGNALS[name].evidence.format(value))
    return verdict
