"""The `lr` action."""

import dataclasses
from collections.abc import Sequence

from fp8guard.training.actions.action import Action, Intervention
from fp8guard.training.judgement.rerun import LossClosure
from fp8guard.training.optim.learning_rate import Cut, LearningRate
from fp8guard.training.progress import Progress


class LowerRate(Action):
    def __init__(self, rate: LearningRate, progress: Progress) -> None:
        self._rate, self._progress = rate, progress

    def plan(self, wish: Intervention, replay: LossClosure | None) -> Intervention:
        lr = wish.verdict.lr
        how = f"x{lr.factor:g}" if lr.ceiling is None else f"at most {lr.ceiling:.3g}"
        return dataclasses.replace(wish, summary=f"lr {how} for {lr.steps} steps")

    def before_update(self, plan: Sequence[Intervention]) -> None:
        for each in plan:
            if each.applied:
                lr = each.verdict.lr
                self._rate.cut(Cut(self._progress.step, lr.factor, lr.ceiling, lr.steps, lr.ramp))
