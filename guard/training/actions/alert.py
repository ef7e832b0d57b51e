"""The `alert` action."""

import dataclasses

from fp8guard.rules.intervention import Intervention
from fp8guard.training.actions.action import Action
from fp8guard.training.callbacks import LossClosure
from fp8guard.training.progress import Progress


class Alert(Action):
    """Within a rule's `alert: {every: N}`, a repeat is diagnosed and journalled, and alerts nobody."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._last: dict[str, int] = {}  # by rule

    def plan(self, wish: Intervention, replay: LossClosure | None) -> Intervention:
        last, every = self._last.get(wish.verdict.rule), wish.verdict.alert.every
        return dataclasses.replace(wish, repeat=last is not None and 0 <= self._progress.step - last < every)

    def prepare(self, each: Intervention) -> Intervention:
        if not each.repeat:
            self._last[each.verdict.rule] = self._progress.step
        return each
