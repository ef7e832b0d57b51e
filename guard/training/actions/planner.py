"""Turn verdicts into interventions that will really have an effect. The same on every rank."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from fp8guard.rules.engine import Engine
from fp8guard.rules.verdict import Verdict
from fp8guard.training.actions.action import Action, Intervention, NotApplicable
from fp8guard.training.actions.precision import Precision
from fp8guard.training.actions.rollback import NoTarget
from fp8guard.training.actions.rollback_target import RollbackTarget
from fp8guard.training.decide.judge import Judgement
from fp8guard.training.mode import Mode
from fp8guard.training.rerun.runner import LossClosure


class Planner:
    def __init__(
        self,
        actions: Mapping[str, Action],
        engine: Engine,
        mode: Mode,
        precision: Precision,
        warn: Callable[[str], None],
    ) -> None:
        self._actions, self._engine, self._mode = actions, engine, mode
        self._precision, self._warn = precision, warn

    def from_rules(self, step: int, judgement: Judgement, replay: LossClosure | None) -> list[Intervention]:
        verdicts = [
            self._precision.without_repeats(v, applied=self._mode.applies(v)) for v in judgement.verdicts
        ]
        verdicts = [verdict for verdict in verdicts if verdict.actions]
        if not judgement.trial.on_snapshot:  # a trial's own skips are no remedy, and are bounded by the trial
            verdicts = self._engine.charge(step, verdicts)
        plan = [each for verdict in verdicts for each in self._resolve(step, verdict, judgement, replay)]
        rolled_back_by = {each.verdict.rule for each in plan if each.action == "rollback" and each.would_drop}
        if not rolled_back_by:
            return plan
        # Tensor signals that other rules saw describe the state that is about to be thrown away.
        return [
            each
            for each in plan
            if each.verdict.rule in rolled_back_by or not each.verdict.tensors or not each.layers
        ]

    def by_hand(self, wish: Intervention) -> Intervention:
        """Raises NotApplicable: a command that cannot be obeyed is refused, never escalated."""
        if (found := self._actions[wish.action].plan(wish, None)) is None:
            raise NotApplicable("no layer that matches is in the other precision")
        return found

    def _resolve(
        self, step: int, verdict: Verdict, judgement: Judgement, replay: LossClosure | None
    ) -> Iterator[Intervention]:
        queue: list[tuple[str, str | None]] = [(action, None) for action in verdict.actions]
        tried: set[str] = set()
        while queue:
            action, instead_of = queue.pop(0)
            if action in tried:
                continue
            tried.add(action)
            winner = judgement.trial.winner if action == "rollback" else None
            target = winner and RollbackTarget(winner)
            wish = Intervention(verdict, action, "rule", self._mode.applies(verdict), target=target)
            try:
                if found := self._actions[action].plan(replace(wish, instead_of=instead_of), replay):
                    yield found
            except NotApplicable as why:
                after = [each for each in verdict.next_actions if each not in tried]
                if isinstance(why, NoTarget):
                    after = self._without_target(step, after, why, bad=bool(judgement.run["nonfinite"]))
                elif not after:
                    self._warn(f"rule {verdict.rule} alerts in place of {action}: {why}")
                queue += [(each, f"cannot {action}: {why}") for each in after or ["alert"]]

    def _without_target(self, step: int, after: list[str], why: NoTarget, *, bad: bool) -> list[str]:
        """Having nowhere to go back to stops a run only if its state is corrupt."""
        if why.corrupt:
            return after or ["stop"]
        if not bad:  # only impossible values may use up the budget, which ends in a stop
            self._engine.refund(step, "rollback")
        return [action for action in after if action != "stop"] or ["skip" if bad else "alert"]
