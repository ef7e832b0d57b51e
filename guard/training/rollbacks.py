"""Find the state that a rollback returns to, in memory or on disk, and go there."""

import contextlib
import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from fp8guard.rules import RollbackOptions
from fp8guard.training import plain_data
from fp8guard.training.batches import Feed, Mark, merged
from fp8guard.training.checkpoints.folder import Misfit
from fp8guard.training.checkpoints.keeper import Checkpoints
from fp8guard.training.optimization import Optimization
from fp8guard.training.ranks import Ranks
from fp8guard.training.snapshots import Snapshots
from fp8guard.training.state import Progress, TrainingState
from fp8guard.training.suspects import Suspects


class Saved(Protocol):
    """A snapshot, or a checkpoint that has been fitted to this rank."""

    progress: Progress
    values: dict[str, Any]
    books: dict[str, Any]

    @property
    def tensors(self) -> Mapping[str, torch.Tensor]: ...


@dataclass
class Destination:
    saved: Saved
    options: RollbackOptions = field(default_factory=RollbackOptions)
    checkpoint: str | None = None
    trusted: bool = True
    same_ranks: bool = True
    # What going back costs. `count_cost` fills these in, once the step's cause is known.
    losses: dict[str, Any] = field(default_factory=dict)
    rewinds: bool = False
    mark: Mark | None = None
    left_out: list[tuple[int, int]] = field(default_factory=list)

    @property
    def depth(self) -> tuple[int, int]:
        """Of several, the least goes furthest."""
        return self.saved.progress.step, -self.options.drop_batches

    def __str__(self) -> str:
        costs = [f"{self.losses['steps_lost']} updates lost"]
        if (dropped := self.losses["batches_dropped"]) is not None:
            costs.append(
                f"data rewound, {dropped} left out" if self.rewinds else f"{dropped} batches dropped"
            )
        source = " from disk" if self.checkpoint else ""
        return f"rollback to step {self.saved.progress.step}{source} ({'; '.join(costs)})"


class Rollbacks:
    """Every method is collective."""

    def __init__(
        self,
        state: TrainingState,
        snapshots: Snapshots,
        checkpoints: Checkpoints,
        optimization: Optimization,
        feed: Feed,
        ranks: Ranks,
    ) -> None:
        self._state, self._snapshots, self._checkpoints = state, snapshots, checkpoints
        self._optimization, self._feed, self._ranks = optimization, feed, ranks
        self.progress = Progress()
        self.suspects = Suspects()
        self._last = -1, -1  # the last rollback by a rule: its step, and the step that it restored

    def find(self, options: RollbackOptions, *, by_rule: bool) -> Destination | None:
        """Only a rule goes further back when the last rollback has failed."""
        step, (last_step, last_origin) = self.progress.step, self._last
        newest = next(reversed(self._snapshots.trusted), None)
        snapshot = self._snapshots.choose(step, options.min_steps_back) if by_rule else newest
        latest = step - options.min_steps_back  # no state newer than this is good enough
        if by_rule and self._snapshots.failed(step) and self._checkpoints.shelf.origin <= last_step:
            latest = min(latest, last_origin - 1)
        if snapshot is None or snapshot.progress.step > latest:
            before = step + 1 if snapshot is None else snapshot.progress.step
            if found := self._find_on_disk(options, latest, before):
                return found
        return None if snapshot is None else Destination(snapshot, options)

    def _find_on_disk(self, options: RollbackOptions, latest: int, before: int) -> Destination | None:
        """The newest that is old enough, or failing that the oldest."""
        self._checkpoints.saver.wait()
        shelf = self._checkpoints.shelf
        entries = [entry for entry in shelf.past if entry.origin < before]
        old_enough = [entry for entry in entries if entry.origin <= latest]
        for entry in (*reversed(old_enough), *entries[len(old_enough) :]):
            with contextlib.suppress(Misfit):  # the optimizer has gained a group since, say
                if (fitted := shelf.open(entry)) is not None:
                    return Destination(fitted, options, entry.name, same_ranks=not fitted.resharded)
        return None

    def count_cost(self, destination: Destination, *, by_rule: bool) -> None:
        """Decide what becomes of the data. It is rewound only if every rank that has a loader can do so."""
        then, now, feed = destination.saved.progress, self.progress, self._feed
        able = dropped = None
        if feed.in_use:
            mark = Mark(**plain_data.decode(destination.saved.books["data"]["mark"]))
            able = destination.same_ranks and feed.can_rewind(mark)
            blamed = self.suspects.offending(mark.position) if by_rule else []
            ahead = mark.position, mark.position + destination.options.drop_batches
            destination.mark, destination.left_out = mark, merged([ahead, *((at, at + 1) for at in blamed)])
            fresh = _size(merged([*feed.left_out, *destination.left_out])) - _size(feed.left_out)
            dropped = {True: fresh, False: max(feed.position - mark.position, 0)}
        answers = [answer for answer in self._ranks.gather((able, dropped)) if answer[1] is not None]
        destination.rewinds = bool(answers) and all(able for able, _ in answers)
        destination.losses = {
            "restored_step": then.step,
            "steps_lost": max(now.updates - then.updates, 0),
            "tokens_lost": max(now.tokens - then.tokens, 0.0) if now.tokens else None,
            "batches_dropped": max(
                (counts[destination.rewinds] for _, counts in answers if counts), default=None
            ),
            "data_rewound": destination.rewinds if answers else None,
            "checkpoint": destination.checkpoint,
        }

    def go(self, destination: Destination, *, by_rule: bool) -> None:
        saved, before = destination.saved, self.progress
        with self._ranks.together("restore its state"):
            self._state.restore(saved.tensors, saved.values)
        self._optimization.zero_gradients()
        self.progress = copy.copy(saved.progress)
        self.progress.step = before.step
        if destination.rewinds:
            self._optimization.load_schedule_state(saved.values["schedule"])
            if destination.mark is not None:
                self._feed.rewind(destination.mark)
                self._feed.leave_out(destination.left_out)
        else:
            self.progress.data_steps = before.data_steps
        self.suspects.rolled_back()
        self._checkpoints.returned_to(saved.progress.step, trusted=destination.trusted)
        self._snapshots.returned_to(saved.progress.step, before.step, on_trial=by_rule)
        if by_rule:
            self._last = before.step, saved.progress.step


def _size(ranges: list[tuple[int, int]]) -> int:
    return sum(end - start for start, end in ranges)
