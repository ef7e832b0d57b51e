"""Saves under way: written in the background, and published once they are complete and trusted."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fp8guard.training.announcer import Announcer
from fp8guard.training.checkpoints import folder
from fp8guard.training.checkpoints.folder import Entry
from fp8guard.training.checkpoints.job import Job, Stages, Worker, describe_failure
from fp8guard.training.checkpoints.shelf import Shelf
from fp8guard.training.ranks import Ranks
from fp8guard.training.state import Snapshot

if TYPE_CHECKING:
    from fp8guard.training.checkpoints.writer import Contents

SHORTEST_TRIAL = 3  # steps
# More than a healthy run ever has, even with a checkpoint at every step.
_MOST_ON_TRIAL = SHORTEST_TRIAL + 1


@dataclass(eq=False)
class Save:
    step: int
    origin: int
    why: str
    trial: int  # healthy steps that must follow before it is trusted
    source: Snapshot | None = None  # which must not be refilled meanwhile
    passed: int = 0
    entry: Entry | None = None  # given when it is trusted
    draft: Path = Path()


class Saver:
    """Every method is collective, or changes the same facts on every rank."""

    def __init__(self, shelf: Shelf, ranks: Ranks, announcer: Announcer) -> None:
        self._shelf, self._ranks, self._announcer = shelf, ranks, announcer
        self._worker = Worker()
        self._running: tuple[Save, Job] | None = None
        self._on_trial: list[Save] = []  # written
        self._count = 0
        self._failed_at: int | None = None  # the step of the last failure, until a later save succeeds
        self.calm = SHORTEST_TRIAL  # healthy steps in a row

    @property
    def healthy(self) -> bool:
        return self.calm >= SHORTEST_TRIAL

    @property
    def ready(self) -> bool:
        return self._running is not None and self._running[1].ready

    @property
    def origin(self) -> int:
        """The step of the newest trusted weights that are on disk or on their way there."""
        entry = self._running and self._running[0].entry
        return max(self._shelf.origin, entry.origin if entry else -1)

    def start(self, save: Save, contents: "Contents") -> None:
        assert self._running is None
        self._count += 1
        save.draft = self._shelf.path / f"step-{save.step}.{self._count}{folder.DRAFT}"
        if not save.trial:
            save.entry = self._shelf.next_entry(save.step, save.origin)
        if save.source is not None:
            save.source.lent = True
        contents.facts |= {"step": save.step, "origin": save.origin, "lineage": self._shelf.lineage}
        self._running = save, Job(self._stages(save.draft, save.entry, contents), self._ranks, self._worker)

    def _stages(self, draft: Path, entry: Entry | None, contents: "Contents") -> Stages:
        from fp8guard.training.checkpoints.writer import write

        yield from write(draft, contents, self._ranks.rank, self._ranks.size)
        if entry is not None and self._ranks.lead:
            folder.publish(draft, entry)

    def follow(self, *, healthy: bool, all_ready: bool) -> None:
        """Count one step."""
        self.calm = self.calm + 1 if healthy else 0
        for save in (*self._on_trial, *(self._running[:1] if self._running else ())):
            save.passed += healthy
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
        for save in self._on_trial:
            save.passed = save.trial
        self._review()

    def distrust(self, after: int = -1) -> None:
        """Give up those on trial whose weights are newer than step `after`."""
        if self._running is not None and self._running[0].origin > after:
            self._running[0].passed = 0
            self.wait()
        self._remove([save.draft for save in self._on_trial if save.origin > after])
        self._on_trial = [save for save in self._on_trial if save.origin <= after]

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
                self._on_trial.append(save)
        while self.healthy and self._on_trial and self._on_trial[0].passed >= self._on_trial[0].trial:
            self._promote(self._on_trial.pop(0))
        if len(self._on_trial) > _MOST_ON_TRIAL:
            self._failed(self._on_trial.pop(0), f"no {SHORTEST_TRIAL} steps in a row have been healthy since")

    def _promote(self, save: Save) -> None:
        if save.origin <= self.origin:
            return self._remove([save.draft])
        entry, failure = self._shelf.next_entry(save.step, save.origin), None
        try:
            if self._ranks.lead:
                folder.publish(save.draft, entry)
        except OSError as error:
            failure = describe_failure(error)
        if failure := self._ranks.gather(failure)[0]:
            return self._failed(save, failure)
        self._published(save, entry)

    def _published(self, save: Save, entry: Entry) -> None:
        self._remove(self._shelf.add(entry))
        recovered = self._failed_at is not None and save.step > self._failed_at
        self._announcer.note(
            "checkpoint",
            f"saved checkpoint {entry.name} ({save.why})",
            quiet=save.trial > 0 and not recovered,
            checkpoint_step=entry.step,
            checkpoint=f"{folder.FOLDER}/{entry.name}",
        )
        if recovered:
            self._failed_at = None
        if self._announcer.recorder is not None:
            self._announcer.recorder.update(checkpoint_step=self._shelf.past[-1].step)

    def _failed(self, save: Save, failure: str) -> None:
        self._remove([save.draft])
        past = self._shelf.past
        kept = f"Checkpoint {past[-1].name} is kept" if past else "This run has none yet"
        message = f"warning: cannot keep the checkpoint of step {save.step}: {failure}. {kept}"
        self._announcer.note("warning", message, quiet=self._failed_at is not None)
        self._failed_at = save.step

    def _remove(self, paths: list[Path]) -> None:
        if paths and self._ranks.lead:
            self._worker.submit(functools.partial(folder.remove, paths))

    def drain(self) -> None:
        """Leave nothing under way, on trial or half removed."""
        self.distrust()
        self._worker.close()

    def close(self) -> None:
        """Not collective, since it also follows a failure. What is left is removed by the next job."""
        self._worker.close()
