"""Saves under way: written in the background, and published once they are complete and trusted."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fp8guard.training.checkpoint import folder
from fp8guard.training.checkpoint.folder import Entry
from fp8guard.training.checkpoint.job import Job, Stages, Worker, describe_failure
from fp8guard.training.checkpoint.store import CheckpointStore
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.events import EventLog
from fp8guard.training.state.training_state import Snapshot
from fp8guard.training.state.trust import SETTLED, Trust

if TYPE_CHECKING:
    from fp8guard.training.checkpoint.writer import Contents

# More than a healthy run ever has, even with a checkpoint at every step.
_MOST_ON_PROBATION = SETTLED + 1


@dataclass(eq=False)
class Save:
    step: int
    origin: int
    why: str
    probation: int  # healthy steps that must follow before it is trusted
    source: Snapshot | None = None  # which must not be refilled meanwhile
    passed: int = 0
    entry: Entry | None = None  # given when it is trusted
    draft: Path = Path()


class AsyncSaver:
    """Every method is collective, or changes the same facts on every rank."""

    def __init__(self, store: CheckpointStore, trust: Trust, ranks: Ranks, events: EventLog) -> None:
        self._store, self._trust, self._ranks, self._events = store, trust, ranks, events
        self._worker = Worker()
        self._running: tuple[Save, Job] | None = None
        self._on_probation: list[Save] = []  # written
        self._count = 0
        self._failed_at: int | None = None  # the step of the last failure, until a later save succeeds

    @property
    def ready(self) -> bool:
        return self._running is not None and self._running[1].ready

    @property
    def origin(self) -> int:
        """The step of the newest trusted weights that are on disk or on their way there."""
        entry = self._running and self._running[0].entry
        return max(self._store.origin, entry.origin if entry else -1)

    def start(self, save: Save, contents: "Contents") -> None:
        assert self._running is None
        self._count += 1
        save.draft = self._store.path / f"step-{save.step}.{self._count}{folder.DRAFT}"
        if not save.probation:
            save.entry = self._store.next_entry(save.step, save.origin)
        if save.source is not None:
            save.source.lent = True
        contents.facts |= {"step": save.step, "origin": save.origin, "lineage": self._store.lineage}
        self._running = save, Job(self._stages(save.draft, save.entry, contents), self._ranks, self._worker)

    def _stages(self, draft: Path, entry: Entry | None, contents: "Contents") -> Stages:
        from fp8guard.training.checkpoint.writer import write

        yield from write(draft, contents, self._ranks.rank, self._ranks.size)
        if entry is not None and self._ranks.is_rank0:
            folder.publish(draft, entry)

    def follow(self, *, all_ready: bool) -> None:
        """Count one step."""
        for save in (*self._on_probation, *(self._running[:1] if self._running else ())):
            save.passed += self._trust.streak > 0
        if self._running is not None and (all_ready or (self._ranks.size == 1 and self.ready)):
            self._running[1].advance()
        self._review()

    def wait(self) -> None:
        if self._running is not None:
            self._running[1].finish()
            self._review()

    def trust_all(self) -> None:
        """The run is ending in good health, which is all the proof that there will be."""
        self.wait()
        for save in self._on_probation:
            save.passed = save.probation
        self._review()

    def distrust(self, after: int = -1) -> None:
        """Give up those on probation whose weights are newer than step `after`."""
        if self._running is not None and self._running[0].origin > after:
            self._running[0].passed = 0
            self.wait()
        self._remove([save.draft for save in self._on_probation if save.origin > after])
        self._on_probation = [save for save in self._on_probation if save.origin <= after]

    def _review(self) -> None:
        if self._running is not None and self._running[1].over:
            (save, job), self._running = self._running, None
            if save.source is not None:
                save.source.lent = False
            if job.failure:
                self._failed(save, job.failure)
            elif save.entry is not None:
                self._published(save, save.entry)
            else:
                self._on_probation.append(save)
        while (
            self._trust.settled
            and self._on_probation
            and self._on_probation[0].passed >= self._on_probation[0].probation
        ):
            self._promote(self._on_probation.pop(0))
        if len(self._on_probation) > _MOST_ON_PROBATION:
            self._failed(self._on_probation.pop(0), f"no {SETTLED} steps in a row have been healthy since")

    def _promote(self, save: Save) -> None:
        if save.origin <= self.origin:
            return self._remove([save.draft])
        entry, failure = self._store.next_entry(save.step, save.origin), None
        try:
            if self._ranks.is_rank0:
                folder.publish(save.draft, entry)
        except OSError as error:
            failure = describe_failure(error)
        if failure := self._ranks.all_gather_object(failure)[0]:
            return self._failed(save, failure)
        self._published(save, entry)

    def _published(self, save: Save, entry: Entry) -> None:
        self._remove(self._store.add(entry))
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
        self._remove([save.draft])
        past = self._store.past
        kept = f"Checkpoint {past[-1].name} is kept" if past else "This run has none yet"
        message = f"warning: cannot keep the checkpoint of step {save.step}: {failure}. {kept}"
        self._events.note("warning", message, quiet=self._failed_at is not None)
        self._failed_at = save.step

    def _remove(self, paths: list[Path]) -> None:
        if paths and self._ranks.is_rank0:
            self._worker.submit(functools.partial(folder.remove, paths))

    def drain(self) -> None:
        """Leave nothing under way, on probation or half removed."""
        self.distrust()
        self._worker.close()

    def close(self) -> None:
        """Not collective, since it also follows a failure. What is left is removed by the next job."""
        self._worker.close()
