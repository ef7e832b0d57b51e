"""The trusted checkpoints in this run's past: which to load, and which may go.

Every rank keeps the same list. Only the lead rank changes the folder.
"""

import uuid
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from fp8guard.errors import GuardError
from fp8guard.training.checkpoint import folder
from fp8guard.training.checkpoint.folder import Damaged, Entry
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.events import EventLog
from fp8guard.training.state.training_state import TrainingState

if TYPE_CHECKING:
    from fp8guard.training.checkpoint.loading import LoadedCheckpoint


class CheckpointStore:
    def __init__(
        self, run_dir: Path, keep: int, state: TrainingState, ranks: Ranks, events: EventLog
    ) -> None:
        self.path = run_dir / folder.FOLDER
        self._keep, self._ranks, self._events = keep, ranks, events
        self._state = weakref.proxy(state)  # a save may outlive a dropped guard, and must not hold its model
        self.past: list[Entry] = []  # oldest first
        self._abandoned: list[Entry] = []  # removed once something newer is safe on disk
        self._pinned: Entry | None = None
        if ranks.is_rank0:
            folder.remove_leftovers(self.path)
        found = ranks.all_gather_object((self._survey(), uuid.uuid4().hex) if ranks.is_rank0 else None)[0]
        assert found is not None
        (self._serial, self._earlier), self.lineage = found

    def _survey(self) -> tuple[int, list[tuple[Path, Entry | GuardError]]]:
        """What earlier jobs have left, newest first."""
        try:
            paths = folder.published(self.path)
        except OSError as error:
            return 0, [(self.path, GuardError(f"Cannot list {self.path}: {error.strerror}."))]
        found: list[tuple[Path, Entry | GuardError]] = []
        for serial, path in paths:
            try:
                facts = folder.read_manifest(path)
                found.append((path, Entry(serial, facts["step"], facts["origin"], facts["lineage"])))
            except GuardError as error:
                found.append((path, error))
        return paths[0][0] if paths else 0, found

    @property
    def origin(self) -> int:
        """The step that the newest weights on disk date from."""
        return self.past[-1].origin if self.past else -1

    @property
    def ignored(self) -> Entry | None:
        """The newest checkpoint of an earlier job, if this one does not continue it."""
        newest = next((entry for _, entry in self._earlier if isinstance(entry, Entry)), None)
        return newest if newest and newest.lineage != self.lineage else None

    def open_newest(self) -> "tuple[Entry, LoadedCheckpoint] | None":
        """Collective. The newest checkpoint that is whole, whichever job wrote it."""
        self._earlier = self._ranks.all_gather_object(self._survey()[1] if self._ranks.is_rank0 else [])[0]
        for path, entry in list(self._earlier):
            if isinstance(entry, Damaged):
                self._report(path.name, str(entry))
            elif isinstance(entry, GuardError):
                raise entry
            elif (loaded := self.open(entry)) is not None:
                return entry, loaded
        return None

    def open(self, entry: Entry) -> "LoadedCheckpoint | None":
        """Collective. None if it is damaged, which is reported. Raises Incompatible."""
        from fp8guard.training.checkpoint.loading import LoadedCheckpoint
        from fp8guard.training.checkpoint.reader import Stored

        path, problem, stored = self.path / entry.name, None, None
        try:
            folder.verify(path, self._ranks.rank, self._ranks.size)
        except Damaged as error:
            problem = str(error)
        if not (problem := self._ranks.first_problem(problem)):
            try:
                stored = Stored(path)
            except (Damaged, OSError) as error:
                problem = str(error)
            problem = self._ranks.first_problem(problem)
        if problem or stored is None:
            self._report(entry.name, str(problem))
            self.past = [each for each in self.past if each != entry]
            self._earlier = [each for each in self._earlier if each[1] != entry]
            return None
        return LoadedCheckpoint(stored, self._state, self._ranks)

    def _report(self, name: str, problem: str) -> None:
        self._events.alert("checkpoint-damaged", f"checkpoint {name} is damaged and passed over: {problem}")

    def adopt(self, lineage: str, step: int) -> None:
        """The run continues that lineage from `step`."""
        known = {*self.past, *self._abandoned, *(e for _, e in self._earlier if isinstance(e, Entry))}
        self.lineage, self.past, self._abandoned = lineage, [], []
        for entry in sorted(known, key=lambda entry: -entry.serial):
            if entry.lineage == lineage:
                ancestor = entry.step <= step and (not self.past or entry.origin < self.past[0].origin)
                (self.past if ancestor else self._abandoned).insert(0, entry)

    def abandon_after(self, origin: int) -> None:
        self._abandoned += [entry for entry in self.past if entry.origin > origin]
        self.past = [entry for entry in self.past if entry.origin <= origin]

    def pin_newest(self) -> Entry | None:
        """Keep the newest one beyond `keep_checkpoints`, unless an earlier one is already kept so."""
        if self._pinned not in self.past:
            self._pinned = self.past[-1] if self.past else None
        return self._pinned

    def next_entry(self, step: int, origin: int) -> Entry:
        self._serial += 1
        return Entry(self._serial, step, origin, self.lineage)

    def add(self, entry: Entry) -> list[Path]:
        """Take in a checkpoint that is now safe on disk. Returns those that it makes needless."""
        # One state saved twice, before and after a rollback, must not push out an older state.
        by_origin = {each.origin: each for each in sorted([*self.past, entry], key=lambda each: each.serial)}
        ordered = sorted(by_origin.values(), key=lambda each: each.serial)
        kept = [each for each in ordered if each in ordered[-self._keep :] or each == self._pinned]
        needless = {*self.past, *self._abandoned, entry}.difference(kept)
        self.past, self._abandoned = kept, []
        self._earlier = [each for each in self._earlier if each[1] not in needless]
        return self._paths(needless)

    def _paths(self, entries: Iterable[Entry]) -> list[Path]:
        return [self.path / entry.name for entry in entries]
