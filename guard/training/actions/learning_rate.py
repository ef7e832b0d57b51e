"""The `lr` action, and its undoing by an operator."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from fp8guard.rules.intervention import Intervention, NotApplicable
from fp8guard.training.actions.action import Action
from fp8guard.training.callbacks import LossClosure
from fp8guard.training.events import EventLog
from fp8guard.training.optim.learning_rate import Cut, LearningRate
from fp8guard.training.progress import Progress


class LowerRate(Action):
    def __init__(self, rate: LearningRate, progress: Progress, run_dir: Path, events: EventLog) -> None:
        self._rate, self._progress, self._events = rate, progress, events
        self._undo = f"`fp8guard ctl {run_dir} restore-lr` undoes that"

    def plan(self, wish: Intervention, replay: LossClosure | None) -> Intervention | None:
        lr, lasting = wish.verdict.lr, self._rate.lasting
        cut = Cut(self._progress.step, lr.factor, lr.ceiling, lr.steps, lr.ramp)
        if cut.steps is not None or not wish.applied:
            return dataclasses.replace(wish, target=cut, summary=f"lr {cut}")
        cut, old = lasting.tightened(cut), lasting.current
        if (cut.factor, cut.ceiling) == ((old.factor, old.ceiling) if old else (1, None)):
            return None
        summary = f"lr {cut}. THE RUN NO LONGER FOLLOWS ITS SCHEDULE. {self._undo}"
        return dataclasses.replace(wish, target=cut, summary=summary, fields=lasting.journal_fields(cut))

    def before_update(self, plan: Sequence[Intervention]) -> None:
        for cut in (each.target for each in plan if each.applied):
            if cut.steps is None:
                self._rate.lasting.set(self._rate.lasting.tightened(cut))
            else:
                self._rate.passing = cut

    def undo(self) -> str:
        """Return to the schedule. Raises NotApplicable."""
        rate, step = self._rate, self._progress.step
        passing = rate.passing and step < rate.passing.start + (rate.passing.steps or 0) + rate.passing.ramp
        if rate.lasting.current is None and not passing:
            raise NotApplicable("the learning rate is not cut")
        rate.lasting.set(None)
        rate.passing = None
        message = f"step {step}: the learning rate follows its schedule again"
        self._events.note("lr", message, source="operator", **rate.lasting.journal_fields(None))
        return message

    def remind(self) -> None:
        """After a restart."""
        if (cut := self._rate.lasting.current) is not None:
            message = f"warning: since step {cut.start} the guard holds the learning rate {cut}. {self._undo}"
            self._events.note("warning", message)
