"""The `rollback` action: where it goes, what it costs, and what becomes of the data."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fp8guard.rules.intervention import Intervention, NotApplicable
from fp8guard.training.actions.action import Action
from fp8guard.training.actions.bad_batches import BadBatches
from fp8guard.training.actions.rollback_target import RollbackTarget, RollbackTargets
from fp8guard.training.callbacks import Callback, LossClosure, Restore
from fp8guard.training.decide.restore_check import RestoreCheck
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.progress import Progress
from fp8guard.training.state import serialization
from fp8guard.training.state.data_loader import DataCursor, Mark, merged
from fp8guard.training.state.training_state import TrainingState


@dataclass(frozen=True)
class _Route:
    """A target, and what becomes of the data on the way there."""

    target: RollbackTarget
    rewinds: bool
    mark: Mark | None
    left_out: Sequence[tuple[int, int]]


class Rollback(Action):
    def __init__(
        self,
        targets: RollbackTargets,
        progress: Progress,
        state: TrainingState,
        optimization: Optimization,
        cursor: DataCursor,
        bad_batches: BadBatches,
        check: RestoreCheck,
        ranks: Ranks,
        callbacks: Callback,
        on_the_way: Callable[[int, bool], None],
    ) -> None:
        """`on_the_way` is told the step that is about to be restored, and whether a rule asked for it."""
        self._on_the_way = on_the_way
        self._targets, self._progress, self._state = targets, progress, state
        self._optimization, self._cursor, self._bad_batches = optimization, cursor, bad_batches
        self._check, self._ranks, self._callbacks = check, ranks, callbacks

    def plan(self, wish: Intervention, replay: LossClosure | None) -> Intervention:
        by_rule = wish.source == "rule"
        if wish.applied and by_rule and self._check.failure:
            raise self._impossible(self._check.failure, by_rule=True)
        if wish.needs_trial:
            return dataclasses.replace(wish, summary="try a rollback", fields={"trial": True})
        if not wish.applied:
            return wish
        if wish.target is not None:  # a snapshot that has won its trial, or one taken by hand
            target: RollbackTarget | None = RollbackTarget(wish.target, trusted=by_rule)
        else:
            back = wish.verdict.rollback.min_steps_back
            target = self._targets.find(self._progress.position.step, back, by_rule=by_rule)
        if target is None:
            raise self._impossible("there is no trusted snapshot or checkpoint", by_rule=by_rule)
        if by_rule:
            self._targets.require_progress(target)
        return dataclasses.replace(wish, target=target)

    def _impossible(self, why: str, *, by_rule: bool) -> NotApplicable:
        """Having nowhere to go back to stops a run only if its state is corrupt."""
        corrupt = by_rule and self._targets.state_is_corrupt()
        return NotApplicable(why, fallback="stop" if corrupt else "alert", may_stop=corrupt)

    def prepare(self, each: Intervention) -> Intervention:
        """The data is rewound only if every rank that has a loader can do so."""
        if not each.applied:
            return each
        target: RollbackTarget = each.target
        then, now, cursor = target.saved.position, self._progress.position, self._cursor
        able = counts = mark = None
        left_out = []
        if cursor.in_use and target.saved.guard_state:  # a trainer's checkpoint has not been read yet
            mark = Mark(**serialization.decode(target.saved.guard_state["data"]["mark"]))
            able = target.same_ranks and cursor.can_rewind(mark)
            blamed = self._bad_batches.offending(mark.position) if each.source == "rule" else []
            ahead = mark.position, mark.position + each.verdict.rollback.drop_batches
            left_out = merged([ahead, *((at, at + 1) for at in blamed)])
            fresh = _size(merged([*cursor.left_out, *left_out])) - _size(cursor.left_out)
            counts = {True: fresh, False: max(cursor.position - mark.position, 0)}
        answers = [(can, c) for can, c in self._ranks.all_gather_object((able, counts)) if c is not None]
        rewinds = bool(answers) and all(can for can, _ in answers)
        lost, dropped = (
            max(now.updates - then.updates, 0),
            max((c[rewinds] for _, c in answers), default=None),
        )
        costs = [f"{lost} updates lost"]
        if dropped is not None:
            costs.append(f"data rewound, {dropped} left out" if rewinds else f"{dropped} batches dropped")
        source = " from disk" if target.checkpoint else ""
        return dataclasses.replace(
            each,
            target=_Route(target, rewinds, mark, left_out),
            summary=f"rollback to step {then.step}{source} ({'; '.join(costs)})",
            fields={
                **each.fields,
                "restored_step": then.step,
                "steps_lost": lost,
                "tokens_lost": max(now.tokens - then.tokens, 0.0) if now.tokens else None,
                "batches_dropped": dropped,
                "data_rewound": rewinds if answers else None,
                "checkpoint": target.checkpoint,
            },
        )

    def after_update(self, plan: Sequence[Intervention]) -> None:
        for each in plan:
            if each.applied:
                with self._state.integrity.restoring("A rollback", everything=True):
                    self._go(each.target, each)

    def _go(self, route: _Route, cause: Intervention) -> None:
        saved = route.target.saved
        # A loop may draw its batches from the global generators. Restored, they would lead it into the same
        # data again. A rewound loader leaves out the bad batches, and `guard.rollback()` is there to repeat.
        repeats = route.rewinds or cause.source == "user"
        self._on_the_way(saved.position.step, cause.source == "rule")
        self._check.before_rollback()
        self._targets.load(route.target)
        with self._ranks.together("restore its state"):
            self._state.restore(saved.tensors, saved.values if repeats else {**saved.values, "rng": None})
        self._progress.roll_back(saved.position, data_rewound=route.rewinds)
        if route.rewinds:
            self._optimization.load_schedule_state(saved.values["schedule"])
            if route.mark is not None:
                self._cursor.rewind(route.mark)
                self._cursor.leave_out(route.left_out)
        self._targets.returned_to(route.target, self._progress.position.step, by_rule=cause.source == "rule")
        self._callbacks.on_rollback(Restore(saved.position, saved.guard_state, cause))


def _size(ranges: list[tuple[int, int]]) -> int:
    return sum(end - start for start, end in ranges)
