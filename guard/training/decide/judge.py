"""From the facts that all ranks share to the verdicts of the rules, and an incident's cause."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fp8guard.hooks.protocol import Array
from fp8guard.rules.catalog import ACTION_SPECS, CHECK_SIGNALS, DIAGNOSED, FINDING_SIGNALS, PASSIVE, SIGNALS
from fp8guard.rules.engine import Engine
from fp8guard.rules.intervention import Intervention
from fp8guard.rules.verdict import Frame, Verdict
from fp8guard.training.callbacks import Callback, LossClosure, Step
from fp8guard.training.consensus.reduce import Consensus, SharedMetrics
from fp8guard.training.decide.diagnosis import Diagnosis, Finding
from fp8guard.training.decide.incident import IncidentFacts
from fp8guard.training.decide.loss_level import LossLevel
from fp8guard.training.decide.signals import DerivedSignals
from fp8guard.training.flags import Flag, Votes
from fp8guard.training.measure.collector import LocalMetrics
from fp8guard.training.mode import Mode
from fp8guard.training.rerun.weight_swap import WeightSwap
from fp8guard.training.state.fallbacks import LayerPrecisions


@dataclass(frozen=True)
class Judgement:
    """The same on every rank."""

    step: int
    run: Mapping[str, float]
    votes: Votes
    verdicts: Sequence[Verdict] = ()
    finding: Finding | None = None
    troubled: bool = True  # a rule that would drop the update held, whether or not it fired


class Judge(Callback):
    """No rule reads a step that ran on a snapshot, whose signals say nothing about the present weights."""

    def __init__(
        self,
        engine: Engine,
        consensus: Consensus,
        mode: Mode,
        derived: DerivedSignals,
        facts: IncidentFacts,
        diagnosis: Diagnosis,
        level: LossLevel,
        fallbacks: LayerPrecisions,
        swap: WeightSwap,
    ) -> None:
        self._engine, self._consensus, self._mode, self._derived = engine, consensus, mode, derived
        self._facts, self._diagnosis, self._level = facts, diagnosis, level
        self._fallbacks, self._swap = fallbacks, swap

    def judge_tensors(
        self, step: int, local: LocalMetrics, postponed: Sequence[Verdict]
    ) -> tuple[list[Verdict], bool]:
        """This rank's own verdicts, and whether a rule that would drop the update has held."""
        owed = (*postponed, *self._consensus.unshared_verdicts) if self._mode.enforcing else ()
        self._engine.begin_step({verdict.rule for verdict in owed if not PASSIVE.issuperset(verdict.actions)})
        found = [] if self._swap.used else self._match_tensors(step, local.run, local, mixed=False)
        # From here on the ranks must agree, so this rank's trouble counts only through their vote.
        troubled, self._engine.troubled = self._engine.troubled, False
        return found, troubled

    def _match_tensors(
        self, step: int, run: Mapping[str, float], local: LocalMetrics, *, mixed: bool
    ) -> list[Verdict]:
        verdicts = self._engine.match_tensors(Frame(step, run, local.numerics.signals), mixed=mixed)
        return [_with_evidence(verdict, local) for verdict in verdicts]

    def judge_run(
        self, step: int, local: LocalMetrics, shared: SharedMetrics, replay: LossClosure | None
    ) -> Judgement:
        """Collective."""
        run, votes = (
            {**self._derived.of(step, shared), **shared.run},
            shared.votes,
        )  # what the user logged counts
        if votes.any(Flag.CHANGE_EXPECTED):
            self._level.restart()
        if votes.any(Flag.ON_SNAPSHOT):
            return Judgement(step, run, votes)
        verdicts, troubled = list(shared.verdicts), votes.any(Flag.TROUBLED)
        if self._engine.rules.has_mixed_rules:
            own = self._match_tensors(step, run, local, mixed=True)
            mixed, troubled = self._consensus.share(own, troubled=troubled or self._engine.troubled)
            verdicts += mixed
        verdicts += [self._attribute(verdict, shared) for verdict in self._engine.match_run(Frame(step, run))]
        troubled |= self._engine.troubled or bool(run["nonfinite"] or run["corrupt_state"])
        # The journal names a cause before its symptoms.
        verdicts.sort(
            key=lambda v: not any(SIGNALS[n].is_cause and run[n] for n in v.signals if n in SIGNALS)
        )
        finding = None
        if replay is not None and (acting := [v for v in verdicts if self._is_incident(v, run)]):
            finding, remedies = self._diagnose(step, replay, run, local.numerics.signals, acting)
            verdicts += remedies
        return Judgement(step, run, votes, verdicts, finding, troubled)

    def _attribute(self, verdict: Verdict, shared: SharedMetrics) -> Verdict:
        """Add to a run rule's verdict what is known about the signals that decided it."""
        reason, layers, names = verdict.reason, verdict.layers, verdict.signals
        known = {**self._derived.evidence(), **shared.evidence}
        for name in filter(known.__contains__, names):
            text, layers = known[name].text, known[name].layers or layers
            reason = text if name in FINDING_SIGNALS else reason + f" ({text})" * bool(text)
        hints = (SIGNALS[name].hint for name in names if name in SIGNALS and shared.run.get(name))
        reason += "".join(f": {hint}" for hint in hints if hint)
        return dataclasses.replace(verdict, rank=shared.rank_behind(names), reason=reason, layers=layers)

    def _is_incident(self, verdict: Verdict, run: Mapping[str, float]) -> bool:
        """Whether it is worth the reruns that find its cause."""
        if verdict.observes or run["empty_batch"]:  # a cause would let other rules act, or is known
            return False
        if not CHECK_SIGNALS.isdisjoint(verdict.signals):  # it knows its layer, and the loss shows nothing
            return False
        if not (actions := DIAGNOSED.intersection(verdict.actions)):
            return "loss" in verdict.signals and self._level.is_raised(run.get("loss", 0.0))
        # A rule that keeps asking for a switch already made is no incident.
        repeats = not verdict.tensors and self._fallbacks.of(applied=self._mode.enforcing).active
        return any(not (repeats and ACTION_SPECS[action].lasts) for action in actions)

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
        proposals = [Intervention(verdict, action) for verdict in verdicts for action in verdict.actions]
        stale = request.misscaled or any(ACTION_SPECS[each.action].mends_scales for each in proposals)
        known = {**run, "stale_scale": stale, "update_dropped": any(each.drops_update for each in proposals)}
        remedies = self._engine.match_cause(Frame(step, known, cause=finding.cause))
        return finding, [dataclasses.replace(v, layers=finding.layers, rank=rank) for v in remedies]

    def post_update(self, step: Step) -> None:
        self._engine.end_step(step.plan)


def _with_evidence(verdict: Verdict, local: LocalMetrics) -> Verdict:
    """A check's verdict says what was measured on its worst tensor, in place of the rule's comparison."""
    for name in verdict.signals:
        if name in CHECK_SIGNALS and name in local.numerics.signals:
            value = local.numerics.signals[name][verdict.tensors[0]]
            return dataclasses.replace(verdict, reason=SIGNALS[name].evidence.format(value))
    return verdict
