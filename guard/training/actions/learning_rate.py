"""The `lr` action, and its undoing by an operator or after a cure."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from fp8guard.rules.intervention import Intervention, NotApplicable
from fp8guard.training.actions.action import Action
from fp8guard.training.callbacks import Callback, LossClosure, Restore, Step
from fp8guard.training.events import EventLog
from fp8guard.training.optim.learning_rate import Cut, LearningRate
from fp8guard.training.progress import Progress

_STEPS_TO_RISE = 200  # for which a remedy must hold, and over which the rate then returns to its schedule


class LowerRate(Action, Callback):
    def __init__(
        self,
        rate: LearningRate,
        remedy_starts: Callable[[], Sequence[int | None]],
        progress: Progress,
        run_dir: Path,
        events: EventLog,
    ) -> None:
        """`remedy_starts` gives the step at which each other lasting remedy began, if it is in force."""
        self._rate, self._remedy_starts, self._progress, self._events = rate, remedy_starts, progress, events
        self._rolled_back_to: int | None = None
        self._undo = f"While the run trains, `fp8guard ctl {run_dir} restore-lr` undoes that"

    def plan(self, wish: Intervention, replay: LossClosure | None) -> Intervention | None:
        lr, lasting = wish.verdict.lr, self._rate.lasting
        cut = Cut(self._progress.step, lr.factor, lr.ceiling, lr.steps, lr.ramp)
        if cut.steps is not None or not wish.applied:
            return dataclasses.replace(wish, target=cut, summary=f"lr {cut}")
        if "diverged_lr" in wish.verdict.signals:
            cut = dataclasses.replace(cut, rolled_back_to=self._rolled_back_to)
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

    def on_rollback(self, restore: Restore | None) -> None:
        self._rolled_back_to = None if restore is None else restore.position.step

    def on_step_end(self, step: Step) -> None:
        """A remedy that the diverging steps lacked may have cured what made the rate too high."""
        cut, lasting = self._rate.lasting.current, self._rate.lasting
        if cut is None or cut.rolled_back_to is None or not step.healthy or step.run["lr_factor"] == 1:
            return
        began = max(filter(None, self._remedy_starts()), default=-1)
        if began > cut.rolled_back_to and step.number >= max(cut.start, began) + _STEPS_TO_RISE:
            lasting.set(None)
            self._rate.passing = Cut(step.number + 1, step.run["lr_factor"], None, 0, _STEPS_TO_RISE)
            message = (
                f"step {step.number}: the run has been stable since the remedy of step {began}, so the "
                f"learning rate returns to its schedule over {_STEPS_TO_RISE} steps"
            )
            self._events.note("lr", message, source="guard", **lasting.journal_fields(None))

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
