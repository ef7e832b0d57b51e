"""When to take a snapshot, when to trust it, and which one a rollback gets.

The ranks exchange `wanted`, `misjudged`, `stale` and the check for corruption. The rest follows from those.
"""

import dataclasses
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fp8guard.training.distributed.topology import StateSize
from fp8guard.training.progress import Position
from fp8guard.training.recorded_pace import RecordedPace
from fp8guard.training.state.corruption import Bounds, Corruption, CorruptionCheck
from fp8guard.training.state.frozen import Comparison, FrozenWeights
from fp8guard.training.state.memory import MemoryPlan
from fp8guard.training.state.training_state import Snapshot, TrainingState
from fp8guard.training.state.trust import LONGEST_PROBATION, Trust, snapshot_probation

TIME_SHARE = 0.002
# A young run has little to fall back on, so it gets snapshots at this age, at twice that, and so on.
_FIRST_AGE = 4
# Snapshots that are closer together than both of these would save less work than they cost.
_LEAST_STEPS, _LEAST_SECONDS = 64, 30.0
_AFTER_A_CHANGE = 16  # steps


class Snapshots:
    def __init__(
        self,
        state: TrainingState,
        guard_state: Callable[[Position], dict[str, Any]],
        memory: MemoryPlan,
        trust: Trust,
        every: int | None,
        recorded: RecordedPace,
    ) -> None:
        self._state, self._guard_state = state, guard_state
        self._memory, self._trust, self._every, self._recorded = memory, trust, every, recorded
        self.trusted: list[Snapshot] = []  # oldest first
        self.by_hand: Snapshot | None = None
        self.held_back = False
        """None is taken, since the run was resumed from a checkpoint that has yet to earn trust."""
        self._check = CorruptionCheck()
        self._spare: list[Snapshot] = []
        self._candidate: Snapshot | None = None
        self._bounds: Bounds | None = None
        self._comparison: Comparison | None = None
        self.stale = False
        """Whether the last snapshot shares a frozen weight that had changed on this rank."""
        self._found: Corruption | None = None  # which the next step has yet to report
        self._probation = 0  # healthy steps in a row that the candidate needs
        self._passed = 0  # those that directly followed it
        self._first_step = self._last_step = -1  # of the snapshots since the start or a load
        self._extra_step = -1
        self._last_time = self._seconds_apart = 0.0
        self._measured, self._frozen_bytes = False, state.frozen_bytes()
        self._misjudged = False  # until the ranks have planned again, no memory is taken
        self._prepared: Snapshot | None = None
        self._failed_until = -1  # a rollback up to this step means that the last one failed
        if memory.slots:
            state.prepare(self._reusable()[0])

    def _reusable(self) -> list[Snapshot]:
        """The list whose first member is overwritten next."""
        if not self._spare and len(self.trusted) + (self._candidate is not None) < self._memory.slots:
            self._spare.append(Snapshot())
        return self._spare or self.trusted

    def wanted(self, step: int) -> bool:
        """Whether this rank would take one at the end of `step`."""
        return bool(self._memory.slots) and not self.held_back and self._is_due(step) and self._has_memory()

    def _has_memory(self) -> bool:
        """A snapshot is put off until threads have pinned its memory, so that training does not wait."""
        snapshot = self._reusable()[0]
        if snapshot is not self._prepared:
            if (frozen := self._state.frozen_bytes()) != self._frozen_bytes:
                self._frozen_bytes, self._misjudged = frozen, self._memory.would_change(self._state.size())
            if self._misjudged:
                return False
            self._state.prepare(snapshot)
            self._prepared = snapshot
        return snapshot.host.ready and self._state.frozen.next.ready

    def _is_due(self, step: int) -> bool:
        if self._last_step < 0 or self._is_young(step + 1) or self._last_step < self._extra_step <= step:
            return True
        if self._every is None:
            if (due := self._recorded.snapshot_due(step)) is not None:
                return due
            since = time.monotonic() - self._last_time
            return since >= self._seconds_apart and (
                since >= _LEAST_SECONDS or step + 1 - self._last_step >= _LEAST_STEPS
            )
        return (step + 1) // self._every > self._last_step // self._every

    def misjudged(self) -> bool:
        """Whether the first update, or a change of the frozen weights, calls for another plan."""
        if not self._measured and self._state.optimizer_state.exists:
            self._measured, self._misjudged = True, self._memory.would_change(self._state.size())
        return self._misjudged

    def plan_again(self, gather: Callable[[StateSize], list[StateSize]]) -> None:
        """Collective. `gather` exchanges the ranks' sizes."""
        self._memory.plan_again(gather(self._state.size()))
        if not self._memory.slots:
            self._drop_candidate()
        room = self._memory.slots - (self._candidate is not None)
        self._prepared, self._misjudged = None, False
        self._spare, self.trusted = [], self.trusted[max(len(self.trusted) - room, 0) :]

    def take_one_soon(self, step: int) -> None:
        """The data has changed, and a later trial needs a snapshot that knows the new data."""
        self._extra_step = step + _AFTER_A_CHANGE

    def _is_young(self, step: int) -> bool:
        age, last = step - self._first_step, self._last_step - self._first_step
        doubled = age >= _FIRST_AGE and age.bit_length() > last.bit_length()
        return doubled and (self._every is None or 1.5 * age <= self._every)

    @property
    def wants_first(self) -> bool:
        return bool(self._memory.slots) and self._last_step < 0 and not self.held_back

    def settle_first(self, position: Position | None) -> None:
        """No step can vouch for the state from before the first update, so sane values are enough.

        `position` is None if they were not, or the step's passes may have spoilt its buffers.
        """
        if position is None or self._candidate is None:
            self._drop_candidate()
            self._last_step = -1
        else:
            self._candidate.position = position
            self.trusted.append(self._candidate)
            self._candidate = None

    def take(self, position: Position, *, before_update: bool = False) -> None:
        """Does nothing while the last one is still on probation, or its buffer is being written to disk."""
        if self._candidate is not None:
            return
        started = time.monotonic()
        reusable = self._reusable()
        if reusable[0].lent:
            return
        if not before_update:
            self._state.complete_update()
        snapshot, self._prepared = reusable.pop(0), None
        self._comparison = None if before_update else self._state.compare_frozen()
        live = self._state.capture(
            snapshot, position, self._guard_state(position), compared=not before_update
        )
        self._bounds = Bounds(live)
        if self._last_step < 0:
            self._first_step = self._last_step = position.step
        interval = position.step - self._last_step
        self._probation = snapshot_probation(min(interval, self._every or interval))
        self._candidate, self._last_step, self._passed = snapshot, position.step, 0
        now = time.monotonic()
        seconds = now - started - snapshot.host.allocation_seconds + snapshot.host.copy_seconds
        self._last_time, self._seconds_apart = now, seconds / TIME_SHARE

    def take_again(self) -> None:
        """The last snapshot is of no use, as when it is `stale` on some rank."""
        self._drop_candidate()
        self._extra_step = max(self._extra_step, self._last_step + 1)

    def confirm(self, step: int, position: Position | None) -> None:
        """For a snapshot that was taken before its step was judged. `position` is None if that went badly."""
        if (candidate := self._candidate) is None or candidate.position.step != step:
            return
        if position is None:
            self.take_again()
        else:
            candidate.position = position
            candidate.guard_state["progress"] = dataclasses.asdict(position)

    def take_by_hand(self, position: Position) -> None:
        self._state.complete_update()
        snapshot, self.by_hand = self.by_hand or Snapshot(), None  # half refilled, it is of no use
        self._state.capture(snapshot, position, self._guard_state(position))
        self.by_hand = snapshot

    def check_soon(self) -> None:
        """Have the next step's rules hear what is wrong with the present state, without waiting for it."""
        self._bounds = self._bounds or Bounds(self._state.live()[0])

    def corruption(self) -> Corruption | None:
        """What is wrong with the snapshot just taken, if anything."""
        if self._comparison is not None:
            self.stale, self._comparison = self._comparison.found_change(), None
        bounds, found, self._bounds, self._found = self._bounds, self._found, None, None
        return found if bounds is None else self._check.judge(bounds) or found

    def check_live(self) -> Corruption | None:
        """What is wrong with the present state. It makes a device-to-host copy of its own."""
        return self._check.check(self._state.live()[0])

    def inspect_live(self) -> Corruption | None:
        """Collective, and between steps."""
        self._state.complete_update()
        return self.inspect(self._state.live()[0])

    def inspect(self, tensors: Mapping[str, torch.Tensor]) -> Corruption | None:
        """What is wrong with these live tensors. The next step's rules hear of it too."""
        self._found = self._check.check(tensors)
        return self._found

    def follow(self, step: int, *, corrupt: bool) -> None:
        """Trust the candidate if it has earned that, now that `step` steps are finished."""
        if corrupt:
            self._drop_candidate()
        if self._candidate is None:
            return
        age = step - self._candidate.position.step
        self._passed = age if self._trust.streak >= age else self._passed
        if min(self._trust.streak, age) >= self._probation:
            self.trusted.append(self._candidate)
            self._candidate, self._failed_until = None, -1

    def _drop_candidate(self) -> None:
        if self._candidate is not None:
            self._spare.append(self._candidate)
        self._candidate = self._bounds = self._comparison = self._found = None
        self.stale = False

    def failed(self, step: int) -> bool:
        """Whether trouble at `step` means that the last rollback did not help."""
        return step <= self._failed_until

    def choose(self, step: int, min_steps_back: int = 0) -> Snapshot | None:
        usable = self.trusted[:-1] if self.failed(step) and len(self.trusted) > 1 else self.trusted
        old_enough = [snapshot for snapshot in usable if step - snapshot.position.step >= min_steps_back]
        return old_enough[-1] if old_enough else next(iter(usable), None)

    def choose_for_trial(self, step: int, min_steps_back: int) -> Snapshot | None:
        """One that was half-way through its probation when trouble began will do: the trial is its proof."""
        newest = self._candidate
        if newest is None or 2 * self._passed < self._probation or self.failed(step):
            return self.choose(step, min_steps_back)
        return newest if step - newest.position.step >= min_steps_back else self.choose(step, min_steps_back)

    def returned_to(self, origin: int, step: int, *, by_rule: bool, repeated: bool) -> None:
        """Forget every later state. `repeated` says that the run has got no further since a rollback."""
        if by_rule and self._candidate is not None and self._candidate.position.step == origin:
            self.trusted.append(self._candidate)  # it has won a trial
            self._candidate = None
        self._drop_candidate()
        while self.trusted and self.trusted[-1].position.step > origin:
            self._spare.append(self.trusted.pop())
        if by_rule:
            # A fault hidden in the snapshot shows again after about as long as it did before.
            self._failed_until = sys.maxsize if repeated else step + 2 * (step - origin) + LONGEST_PROBATION

    def clear(self) -> None:
        """The run has been loaded from elsewhere, so nothing in memory belongs to its past."""
        self._drop_candidate()
        self._spare += self.trusted
        self.trusted, self.by_hand, self._last_step, self._failed_until = [], None, -1, -1
        self._check, self._extra_step = CorruptionCheck(), -1
        self._state.frozen, self._prepared = FrozenWeights(), None
        for snapshot in self._spare:
            snapshot.frozen = {}
