"""Put a live run's verdicts to the resolver, and answer its questions. The same on every rank."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fp8guard.hooks.protocol import Numerics
from fp8guard.rules.engine import Engine
from fp8guard.rules.intervention import Intervention
from fp8guard.rules.resolver import Job
from fp8guard.rules.verdict import Verdict
from fp8guard.training.actions.action import Action
from fp8guard.training.callbacks import LossClosure, Step
from fp8guard.training.decide.judge import Judgement
from fp8guard.training.decide.trial.trials import Trials
from fp8guard.training.mode import Mode

# Given the rules' verdicts and the run signals: the verdicts that count, and what is done in any case.
Review = Callable[[Sequence[Verdict], Mapping[str, float]], tuple[list[Verdict], list[Intervention]]]


@dataclass(frozen=True)
class Planner:
    engine: Engine
    actions: Mapping[str, Action]
    mode: Mode
    trials: Trials
    review: Review
    warn: Callable[[str], None]

    def plan(self, judged: Judgement, numerics: Numerics, replay: LossClosure | None) -> Step:
        """Collective."""
        verdicts, certain = self.review(judged.verdicts, judged.run)
        plan = self.engine.resolve(judged.step, verdicts, _LiveJob(self, judged, replay)) + certain
        # A trial that has just ended knows better than the reruns of one batch.
        causes = [each.fields["cause"] for each in plan if "cause" in each.fields]
        cause = causes[0] if causes else judged.finding.cause if judged.finding else None
        troubled = judged.troubled or self.trials.is_open
        return Step(judged.step, judged.run, judged.votes, numerics, verdicts, plan, cause, troubled)


class _LiveJob(Job):
    def __init__(self, planner: Planner, judged: Judgement, replay: LossClosure | None) -> None:
        self._planner, self._judged, self._replay = planner, judged, replay
        self.nonfinite, self.empty_batch = bool(judged.run["nonfinite"]), bool(judged.run["empty_batch"])

    def applies(self, verdict: Verdict) -> bool:
        return self._planner.mode.applies(verdict)

    def is_done(self, proposal: Intervention) -> bool:
        return self._planner.actions[proposal.action].is_done(proposal)

    def plan(self, proposal: Intervention) -> Intervention | None:
        return self._planner.actions[proposal.action].plan(proposal, self._replay)

    def hold_trial(self, held: Sequence[Intervention], plan: Sequence[Intervention]) -> list[Intervention]:
        released = self._planner.trials.hold(held, plan, self._judged, self._replay)
        self.on_trial = self._planner.trials.is_open
        return released

    def warn(self, message: str) -> None:
        self._planner.warn(message)
