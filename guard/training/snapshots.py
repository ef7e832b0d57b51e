"""When to take a snapshot, when to trust it, and which one a rollback gets.

All but `wanted` and the sanity verdict, which the ranks vote on, follows from shared facts.
"""

import time
from collections.abc import Mapping

import torch

from fp8guard.hooks.transfer import Transfer
from fp8guard.training.sanity import Bounds, Sanity
from fp8guard.training.state import Progress, Snapshot, TrainingState

TIME_SHARE = 0.005
# One on trial, one trusted, and an older one for when that fails.
MOST_SLOTS, FEWEST_SLOTS = 3, 2
_SHORTEST_TRIAL, LONGEST_TRIAL = 2, 32


class Snapshots:
    def __init__(self, state: TrainingState, every: int | None, slots: int) -> None:
        self._state, self._every, self.slots = state, every, slots
        self.sanity = Sanity()
        self.trusted: list[Snapshot] = []  # oldest first
        self._spare: list[Snapshot] = []
        self._candidate: Snapshot | None = None
        self._bounds: Bounds | None = None
        self._found: str | None = None  # corruption that the next step has yet to report
        self._trial = 0  # healthy steps in a row that the candidate needs
        self._streak = 0
        self._last_step: int | None = None
        self._next_time = 0.0
        self._failed_until = -1  # a rollback up to this step means that the last one failed

    def wanted(self, step: int) -> bool:
        """Whether this rank would take one at the end of `step`."""
        if not self.slots:
            return False
        if self._last_step is None:
            return True
        if self._every is None:
            return time.monotonic() >= self._next_time
        return (step + 1) // self._every > self._last_step // self._every

    def take(self, progress: Progress) -> None:
        """Does nothing while the last one is still on trial, or its buffer is being written to disk."""
        if self._candidate is not None:
            return
        started = time.monotonic()
        reusable = self._spare if len(self.trusted) < self.slots or self._spare else self.trusted
        if reusable and reusable[0].lent:
            return
        snapshot = reusable.pop(0) if reusable else Snapshot()
        self._bounds = Bounds(self._state.capture(snapshot, progress))
        interval = self._every or progress.step - (self._last_step or progress.step)
        self._trial = min(max(interval // 4, _SHORTEST_TRIAL), LONGEST_TRIAL)
        self._candidate, self._streak, self._last_step = snapshot, 0, progress.step
        now = time.monotonic()
        self._next_time = now + max(now - started, snapshot.host.copy_seconds()) / TIME_SHARE

    def collect(self, transfer: Transfer) -> None:
        if self._candidate is not None:
            self._candidate.host.guard_sources()
        if self._bounds is not None:
            self._bounds.collect(transfer)

    def corruption(self, transfer: Transfer) -> str | None:
        """What is wrong with the snapshot just taken, if anything."""
        bounds, found, self._bounds, self._found = self._bounds, self._found, None, None
        return found if bounds is None else self.sanity.judge(bounds, transfer) or found

    def inspect(self, tensors: Mapping[str, torch.Tensor]) -> str | None:
        """What is wrong with these live tensors. The next step's rules hear of it too."""
        self._found = self.sanity.check(tensors)
        return self._found

    def follow(self, *, healthy: bool, corrupt: bool) -> Snapshot | None:
        """Count one step. Returns the snapshot that has become trusted with it."""
        if corrupt:
            self._drop_candidate()
        self._streak = self._streak + 1 if healthy else 0
        if self._candidate is None or self._streak < self._trial:
            return None
        self.trusted.append(self._candidate)
        self._candidate, self._failed_until = None, -1
        return self.trusted[-1]

    def _drop_candidate(self) -> None:
        if self._candidate is not None:
            self._spare.append(self._candidate)
        self._candidate = self._bounds = self._found = None

    def failed(self, step: int) -> bool:
        """Whether trouble at `step` means that the last rollback did not help."""
        return step <= self._failed_until

    def choose(self, step: int, min_steps_back: int = 0) -> Snapshot | None:
        usable = self.trusted[:-1] if self.failed(step) and len(self.trusted) > 1 else self.trusted
        old_enough = [snapshot for snapshot in usable if step - snapshot.progress.step >= min_steps_back]
        return old_enough[-1] if old_enough else next(iter(usable), None)

    def returned_to(self, origin: int, step: int, *, on_trial: bool) -> None:
        """Forget every state that came after the one restored."""
        self._drop_candidate()
        while self.trusted and self.trusted[-1].progress.step > origin:
            self._spare.append(self.trusted.pop())
        if on_trial:
            # A fault hidden in the snapshot shows again after about as long as it did before.
            self._failed_until = step + 2 * (step - origin) + LONGEST_TRIAL

    def clear(self) -> None:
        """The run has been loaded from elsewhere, so nothing in memory belongs to its past."""
        self._drop_candidate()
        self._spare += self.trusted
        self.trusted, self._last_step, self._failed_until, self.sanity = [], None, -1, Sanity()
