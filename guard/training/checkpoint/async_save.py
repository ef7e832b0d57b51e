"""Saves under way: written in the background, and published once they are complete and trusted.

No step waits for a disk without a bound. A save that outlasts its bound goes on in the background, and later
ones wait their turn.
"""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fp8guard.training.checkpoint import folder
from fp8guard.training.checkpoint.folder import Entry
from fp8guard.training.checkpoint.job import Job, JobQueue, Stages
from fp8guard.training.checkpoint.store import CheckpointStore
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.events import EventLog
from fp8guard.training.progress import Position
from fp8guard.training.state.training_state import Snapshot
from fp8guard.training.state.trust import SETTLED, Trust

if TYPE_CHECKING:
    from fp8guard.training.checkpoint.planning import WritePlanner
    from fp8guard.training.checkpoint.writer import Contents

# More than a healthy run ever has, even with a checkpoint at every step.
_MOST_ON_PROBATION = SETTLED + 1
STEP_PATIENCE = 5.0  # seconds
# A save that must be finished, as at the end of a run, gets this long and the time to write at this rate.
LAST_PATIENCE, _SLOWEST_BYTES_PER_SECOND = 20.0, 10e6


@dataclass(eq=False)
class Save:
    position: Position
    origin: int
    why: str
    probation: int  # healthy steps that must follow before it is trusted
    source: Snapshot | None = None  # which must not be refilled meanwhile
    trusted: bool = True  # or else it is published only so that a run's last steps are not lost
    passed: int = 0
    entry: Entry | None = None  # given when it is trusted
    draft: Path = Path()
    size: int = 0
    given_up: bool = False
    overdue: bool = False  # a step has waited for it in vain, so no other will

    @property
    def step(self) -> int:
        return self.position.step


class AsyncSaver:
    """Every method is collective, or changes the same facts on every rank."""

    def __init__(self, store: CheckpointStore, trust: Trust, ranks: Ranks, events: EventLog) -> None:
        self._store, self._trust, self._ranks, self._events = store, trust, ranks, events
        self._worker = JobQueue()
        self._running: tuple[Save, Job] | None = None
        self._on_probation: list[Save] = []  # written
        self._count = 0
        self._failed_at: int | None = None  # the step of the last failure, until a later save succeeds
        self._behind = False  # the user has been told that the disk is not keeping up

    @functools.cached_property
    def _planner(self) -> "WritePlanner":
        from fp8guard.training.checkpoint.planning import WritePlanner

        return WritePlanner()

    @property
    def ready(self) -> bool:
        return self._running is not None and self._running[1].ready

    @property
    def origin(self) -> int:
        """The step of the newest trusted weights that are on disk or on their way there."""
        entry = self._running and self._running[0].entry
        return max(self._store.origin, entry.origin if entry else -1)

    def start(self, save: Save, contents: "Contents") -> None:
        """Only after `wait` has returned True."""
        self._count += 1
        save.draft = self._store.path / f"step-{save.step}.{self._count}{folder.DRAFT}"
        save.size = sum(tensor.nbytes for tensor in contents.tensors.values())
        if not save.probation:
            save.entry = self._store.next_entry(save.step, save.origin)
        contents.facts |= {"step": save.step, "origin": save.origin, "lineage": self._store.lineage}
        contents.facts["trusted"] = save.trusted
        self._run(save, contents)

    def _run(self, save: Save, contents: "Contents | None") -> None:
        self._running = save, Job(self._stages(save, contents), self._ranks, self._worker)
        if save.source is not None:
            save.source.lent = True
        self._running[1].start()

    def _stages(self, save: Save, contents: "Contents | None") -> Stages:
        from fp8guard.training.checkpoint.writer import write

        if contents is not None:
            yield from write(save.draft, contents, self._planner, self._ranks.rank, self._ranks.size)
        if save.entry is not None and self._ranks.is_rank0 and not save.given_up:
            folder.publish(save.draft, save.entry)

    def _unpublished(self) -> list[Save]:
        return [*self._on_probation, self._running[0]] if self._running else self._on_probation

    def follow(self, *, all_ready: bool) -> None:
        """Count one step."""
        for save in self._unpublished():
            save.passed += self._trust.streak > 0
        if self._running is not None and (all_ready or (self._ranks.size == 1 and self.ready)):
            self._running[1].advance()
        self._collect()
        if self._running is None and self._publish_next():
            self.wait()

    def wait(self, *, last: bool = False) -> bool:
        """Whether nothing is under way any more. `last` is for what no later step could catch up on."""
        while self._running is not None:
            save, job = self._running
            if not save.overdue and not job.finish(STEP_PATIENCE):
                save.overdue = True
                self._report_delay(save, last=last)
            if (
                last
                and not save.given_up
                and not job.finish(LAST_PATIENCE + save.size / _SLOWEST_BYTES_PER_SECOND)
            ):
                save.given_up = True
                self._events.note(
                    "warning", f"warning: gave up waiting for the checkpoint of step {save.step}"
                )
            if not job.over:
                return False
            self._collect()
            self._publish_next()
        return True

    def _report_delay(self, save: Save, *, last: bool) -> None:
        if last or not self._behind:
            self._behind = True
            then = "Waiting for it" if last else "Training goes on, and later checkpoints wait their turn"
            self._events.note(
                "warning",
                f"warning: the checkpoint of step {save.step} is still being written to {self._store.path}: "
                f"the disk is slow or has stalled. {then}",
            )

    def trust_all(self) -> None:
        """The run is ending in good health, which is all the proof that there will be."""
        for save in self._unpublished():
            save.passed = save.probation
        if self._running is None:
            self._publish_next()

    def distrust(self, after: int = -1) -> None:
        """Give up those on probation whose weights are newer than step `after`."""
        if self._running is not None and (save := self._running[0]).origin > after:
            save.given_up |= save.entry is None
            self._drop_from_probation(after)
            if not self.wait() and after >= 0:  # a trusted one, but of steps that have been undone
                save.given_up = True
        self._drop_from_probation(after)

    def _drop_from_probation(self, after: int) -> None:
        dropped = [save.draft for save in self._on_probation if save.origin > after]
        self._on_probation = [save for save in self._on_probation if save.origin <= after]
        self._remove(dropped)

    def _collect(self) -> None:
        if self._running is None or not self._running[1].over:
            return
        (save, job), self._running = self._running, None
        if save.source is not None:
            save.source.lent = False
        if save.given_up:
            self._remove([save.draft, *([self._store.path / save.entry.name] if save.entry else [])])
        elif job.failure:
            self._failed(save, job.failure)
        elif save.entry is not None:
            self._published(save, save.entry)
        else:
            self._on_probation.append(save)
        if len(self._on_probation) > _MOST_ON_PROBATION:
            self._failed(self._on_probation.pop(0), f"no {SETTLED} steps in a row have been healthy since")

    def _publish_next(self) -> bool:
        """Start to publish the oldest one that has earned it, if any. Even a rename can hang."""
        while self._trust.settled and self._on_probation:
            if (save := self._on_probation[0]).passed < save.probation:
                break
            self._on_probation.pop(0)
            if save.origin > self.origin:
                save.entry, save.overdue = self._store.next_entry(save.step, save.origin), False
                self._run(save, None)
                return True
            self._remove([save.draft])
        return False

    def _published(self, save: Save, entry: Entry) -> None:
        self._remove(self._store.add(entry, save.position, trusted=save.trusted))
        recovered = self._failed_at is not None and save.step > self._failed_at
        self._events.note(
            "checkpoint",
            f"saved checkpoint {entry.name} ({save.why})",
            quiet=save.probation > 0 and not recovered,
            checkpoint_step=entry.step,
            checkpoint=f"{folder.FOLDER}/{entry.name}",
        )
        if recovered:
            self._failed_at = None
        self._events.publish(checkpoint_step=self._store.past[-1].step)

    def _failed(self, save: Save, failure: str) -> None:
        save.given_up = True  # after an interrupt it may still run, while its buffer is reused
        # Every rank: the failure may be that they do not share the folder.
        self._worker.submit(functools.partial(folder.remove, [save.draft]))
        past = self._store.past
        kept = f"Checkpoint {past[-1].name} is kept" if past else "This run has none yet"
        message = f"warning: cannot keep the checkpoint of step {save.step}: {failure}. {kept}"
        self._events.note("warning", message, quiet=self._failed_at is not None)
        self._failed_at = save.step

    def _remove(self, paths: list[Path]) -> None:
        if paths and self._ranks.is_rank0:
            self._worker.submit(functools.partial(self._store.remove, paths, self._store.lineage))

    def drain(self) -> None:
        """Leave nothing on probation or half removed, and nothing under way that could still be published."""
        self.distrust()
        self.wait(last=True)
        self.close()

    def close(self) -> None:
        """Not collective, since it also follows a failure. What is left is removed by the next job."""
        hung = self._running is not None and self._running[0].overdue
        self._worker.wait(0 if hung else LAST_PATIENCE)
