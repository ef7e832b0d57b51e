"""Turn verdicts into interventions that will really have an effect. The same on every rank."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from fp8guard.rules import Engine, Verdict
from fp8guard.training.actions.action import Action, Intervention, NotApplicable
from fp8guard.training.actions.precision import Precision
from fp8guard.training.judgement.rerun import LossClosure
from fp8guard.training.mode import Mode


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

    def from_rules(
        self, step: int, verdicts: Sequence[Verdict], replay: LossClosure | None
    ) -> list[Intervention]:
        applied = self._mode.enforcing
        wanted = [
            kept for v in verdicts if (kept := self._precision.without_repeats(v, applied=applied)).actions
        ]
        plan = [
            intervention
            for verdict in self._engine.charge(step, wanted)
            for intervention in self._resolve(verdict, applied, replay)
        ]
        rolled_back_by = {each.verdict.rule for each in plan if each.action == "rollback"}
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

    def _resolve(self, verdict: Verdict, applied: bool, replay: LossClosure | None) -> Iterator[Intervention]:
        queue: list[tuple[str, str | None]] = [(action, None) for action in verdict.actions]
        tried: set[str] = set()
        while queue:
            action, instead_of = queue.pop(0)
            if action in tried:
                continue
            tried.add(action)
            try:
                wish = Intervention(verdict, action, "rule", applied, instead_of=instead_of)
                if found := self._actions[action].plan(wish, replay):
                    yield found
            except NotApplicable as why:
                after = [each for each in verdict.next_actions if each not in tried]
                if not after and action != "rollback":
                    self._warn(f"rule {verdict.rule} alerts in place of {action}: {why}")
                last_resort = "stop" if action == "rollback" else "alert"
                queue += [(each, f"cannot {action}: {why}") for each in after or [last_resort]]
