"""Put a live run's verdicts to the resolver, and answer its questions. The same on every rank."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fp8guard.hooks.protocol import Numerics
from fp8guard.rules.catalog import DROPPING
from fp8guard.rules.engine import Engine
from fp8guard.rules.intervention import Intervention
from fp8guard.rules.resolver import Job
from fp8guard.rules.verdict import Verdict
from fp8guard.training.actions.action import Action
from fp8guard.training.callbacks import Callback, LossClosure, Restore, Step
from fp8guard.training.decide.judge import Judgement
from fp8guard.training.decide.trial.trials import Trials
from fp8guard.training.mode import Mode

# Given the rules' verdicts and the run signals: the verdicts that count, and what is done in any case.
Review = Callable[[Sequence[Verdict], Mapping[str, float]], tuple[list[Verdict], list[Intervention]]]


@dataclass(frozen=True)
class Late:
    """What limits the plan of a step that is judged after its update."""

    held: bool
    postpones: Collection[str]  # actions


@dataclass(frozen=True)
class Planner(Callback):
    engine: Engine
    actions: Mapping[str, Action]
    mode: Mode
    trials: Trials
    review: Review
    warn: Callable[[str], None]
    postponed: list[Verdict] = field(default_factory=list)
    """What a step that was judged late has asked for, and the next one is to do."""

    def plan(
        self, judged: Judgement, numerics: Numerics, replay: LossClosure | None, late: Late | None
    ) -> Step:
        """Collective."""
        if self.postponed:
            again = {(verdict.rule, action) for verdict in judged.verdicts for action in verdict.actions}
            owed = [each for each in self.postponed if (each.rule, each.actions[0]) not in again]
            judged = replace(judged, verdicts=[*owed, *judged.verdicts])
            self.postponed.clear()
        verdicts, certain = self.review(judged.verdicts, judged.run)
        plan = self.engine.resolve(judged.step, verdicts, _LiveJob(self, judged, replay, late)) + certain
        if late is not None and late.held and not any(each.applied and each.drops_update for each in plan):
            dropping = (each for each in (*self.postponed, *judged.verdicts) if DROPPING & {*each.actions})
            verdict = next(dropping, Verdict("held-back", (), reason="the device held the update back"))
            plan.append(Intervention(verdict, "skip", applied=True, budget=""))
        # A trial that has just ended knows better than the reruns of one batch.
        causes = [each.fields["cause"] for each in plan if "cause" in each.fields]
        cause = causes[0] if causes else judged.finding.cause if judged.finding else None
        troubled = judged.troubled or self.trials.is_open
        step = Step(judged.step, judged.run, judged.votes, numerics, verdicts, plan, cause, troubled)
        if late is None:
            return step
        return replace(
            step, late=True, held=late.held, postponed=[each.actions[0] for each in self.postponed]
        )

    def on_rollback(self, restore: Restore | None) -> None:
        """The state that a postponed rollback was to leave is gone."""
        self.postponed[:] = [each for each in self.postponed if each.actions != ("rollback",)]


class _LiveJob(Job):
    def __init__(
        self, planner: Planner, judged: Judgement, replay: LossClosure | None, late: Late | None
    ) -> None:
        self._planner, self._judged, self._replay, self._late = planner, judged, replay, late
        self.nonfinite, self.empty_batch = bool(judged.run["nonfinite"]), bool(judged.run["empty_batch"])

    def applies(self, verdict: Verdict) -> bool:
        return self._planner.mode.applies(verdict)

    def is_done(self, proposal: Intervention) -> bool:
        return self._planner.actions[proposal.action].is_done(proposal)

    def plan(self, proposal: Intervention) -> Intervention | None:
        if (late := self._late) is not None and proposal.applied:
            if proposal.action in late.postpones or proposal.needs_trial:
                self._planner.postponed.append(replace(proposal.verdict, actions=(proposal.action,)))
                return None
            if proposal.action == "skip" and not late.held:
                return replace(proposal, action="alert", instead_of="cannot skip: the update has landed")
        return self._planner.actions[proposal.action].plan(proposal, self._replay)

    def hold_trial(self, held: Sequence[Intervention], plan: Sequence[Intervention]) -> list[Intervention]:
        released = self._planner.trials.hold(held, plan, self._judged, self._replay)
        self.on_trial = self._planner.trials.is_open
        return released

    def warn(self, message: str) -> None:
        self._planner.warn(message)
