"""The `rollback` action: what it costs, what becomes of the data, and all that it resets."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fp8guard.rules.engine import Engine
from fp8guard.training.actions.action import Action, Intervention, NotApplicable
from fp8guard.training.actions.bad_batches import BadBatches
from fp8guard.training.actions.rollback_target import RollbackTarget, RollbackTargets
from fp8guard.training.decide.baseline import Baseline
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.progress import Progress
from fp8guard.training.rerun.runner import LossClosure
from fp8guard.training.state import serialization
from fp8guard.training.state.data_loader import DataCursor, Mark, merged
from fp8guard.training.state.training_state import TrainingState


class NoTarget(NotApplicable):
    def __init__(self, *, corrupt: bool) -> None:
        super().__init__("there is no trusted snapshot or checkpoint")
        self.corrupt = corrupt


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
        engine: Engine,
        baseline: Baseline,
        ranks: Ranks,
        on_restore: Sequence[Callable[[], None]],
    ) -> None:
        """`on_restore` drop what others know about a state that has been replaced."""
        self._targets, self._progress, self._state = targets, progress, state
        self._optimization, self._cursor, self._bad_batches = optimization, cursor, bad_batches
        self._engine, self._baseline, self._ranks, self._on_restore = engine, baseline, ranks, on_restore

    def plan(self, wish: Intervention, replay: LossClosure | None) -> Intervention:
        if wish.verdict.needs_trial:
            return dataclasses.replace(wish, summary="try a rollback", fields={"trial": True})
        if not wish.applied or wish.target is not None:
            return wish
        step, back = self._progress.position.step, wish.verdict.rollback.min_steps_back
        if (target := self._targets.find(step, back, by_rule=wish.source == "rule")) is None:
            raise NoTarget(corrupt=wish.source == "rule" and self._targets.state_is_corrupt())
        return dataclasses.replace(wish, target=target)

    def prepare(self, each: Intervention) -> Intervention:
        """The data is rewound only if every rank that has a loader can do so."""
        if not each.applied:
            return each
        target: RollbackTarget = each.target
        then, now, cursor = target.saved.position, self._progress.position, self._cursor
        able = counts = mark = None
        left_out = []
        if cursor.in_use:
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
        if any(each.would_drop for each in plan):
            self._engine.rolled_back()
        if applied := [each for each in plan if each.applied]:
            furthest = min(applied, key=_depth)
            with self._state.integrity.restoring("A rollback", everything=True):
                self._go(furthest.target, by_rule=furthest.source == "rule")

    def _go(self, route: _Route, *, by_rule: bool) -> None:
        saved = route.target.saved
        with self._ranks.together("restore its state"):
            self._state.restore(saved.tensors, saved.values)
        self._progress.roll_back(saved.position, data_rewound=route.rewinds)
        if route.rewinds:
            self._optimization.load_schedule_state(saved.values["schedule"])
            if route.mark is not None:
                self._cursor.rewind(route.mark)
                self._cursor.leave_out(route.left_out)
        self._baseline.restore(saved.guard_state)
        self._targets.returned_to(route.target, self._progress.position.step, by_rule=by_rule)
        self.forget_replaced_state()

    def forget_replaced_state(self) -> None:
        """After a rollback, and after a load."""
        self._bad_batches.rolled_back()
        for forget in self._on_restore:
            forget()


def _depth(each: Intervention) -> tuple[int, int]:
    return each.target.target.saved.position.step, -each.verdict.rollback.drop_batches


def _size(ranges: list[tuple[int, int]]) -> int:
    return sum(end - start for start, end in ranges)
