"""The trusted checkpoints in this run's past: which to load, and which may go.

Every rank keeps the same list. Only the lead rank changes the folder.
"""

import contextlib
import os
import uuid
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from fp8guard.errors import GuardError
from fp8guard.record.checkpoints import GUARD, RECENT
from fp8guard.training.checkpoint import folder
from fp8guard.training.checkpoint.folder import Damaged, Entry
from fp8guard.training.checkpoint.ledger import Ledger
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.events import EventLog
from fp8guard.training.progress import Position
from fp8guard.training.state.training_state import TrainingState

if TYPE_CHECKING:
    from fp8guard.training.checkpoint.loading import LoadedCheckpoint


class CheckpointStore:
    def __init__(
        self, run_dir: Path, keep: int, state: TrainingState, ledger: Ledger, ranks: Ranks, events: EventLog
    ) -> None:
        self.path = run_dir / folder.FOLDER
        self._keep, self._ledger, self._ranks, self._events = keep, ledger, ranks, events
        self._state = weakref.proxy(state)  # a save may outlive a dropped guard, and must not hold its model
        self.past: list[Entry] = []  # oldest first
        self._abandoned: list[Entry] = []  # removed once something newer is safe on disk
        self._unread: list[str] = []  # older than all that were surveyed, oldest first; on the first rank
        if ranks.is_rank0:
            folder.remove_leftovers(self.path)
        own = (self._survey(RECENT), uuid.uuid4().hex) if ranks.is_rank0 else None
        found = ranks.all_gather_object(own)[0]
        assert found is not None
        (self._serial, self._earlier), self.lineage = found

    def _survey(self, most: int | None) -> tuple[int, list[tuple[Path, Entry | GuardError]]]:
        """The newest that earlier jobs have left, newest first."""
        try:
            names = folder.published(self.path)
        except OSError as error:
            return 0, [(self.path, GuardError(f"Cannot list {self.path}: {error.strerror}."))]
        found: list[tuple[Path, Entry | GuardError]] = []
        self._unread = [name for _, name in reversed(names[len(names[:most]) :])]
        for serial, name in names[:most]:
            path = self.path / name
            try:
                facts = folder.read_manifest(path)
                found.append((path, Entry(serial, facts["step"], facts["origin"], facts["lineage"])))
            except GuardError as error:
                found.append((path, error))
        return names[0][0] if names else 0, found

    @property
    def origin(self) -> int:
        """The step that the newest weights on disk date from."""
        return self.past[-1].origin if self.past else -1

    @property
    def may_hold_more(self) -> bool:
        """Collective. Whether the last survey left some out."""
        return self._ranks.all_gather_object(bool(self._unread))[0]

    @property
    def ignored(self) -> Entry | None:
        """The newest checkpoint of an earlier job, if this one does not continue it."""
        newest = next((entry for _, entry in self._earlier if isinstance(entry, Entry)), None)
        return newest if newest and newest.lineage != self.lineage else None

    def register(self, *, everything: bool) -> str | None:
        """Collective. Put on record what the folder holds. Returns the path of the newest, if any."""
        found, record = None, self._ledger.record
        if self._ranks.is_rank0:
            earlier = self._survey(None if everything else RECENT)[1]
            record.add_unrecorded(path for path, entry in earlier if isinstance(entry, Entry))
            found = earlier, record.checkpoints
        self._earlier, record.checkpoints = self._ranks.all_gather_object(found)[0] or ([], [])
        return next((str(path) for path, entry in self._earlier if isinstance(entry, Entry)), None)

    def open_from(self, chosen: str | None, *, alone: bool) -> "tuple[Entry, LoadedCheckpoint] | None":
        """Collective, after `register`. The chosen one, or unless `alone` the next that is sound."""
        reached = False
        for path, entry in list(self._earlier):
            is_chosen = chosen is not None and path.name == os.path.basename(chosen)
            reached |= is_chosen
            known = self._ledger.record.find(path)
            if isinstance(entry, Damaged):
                self._report(path.name, str(entry))
            elif isinstance(entry, GuardError):
                raise entry
            elif not is_chosen and (alone or not reached or (known and known.verdict == "bad")):
                continue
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
            if (known := self._ledger.record.find(path)) is not None:
                known.condemn(f"it is damaged: {problem}")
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

    def next_entry(self, step: int, origin: int) -> Entry:
        self._serial += 1
        return Entry(self._serial, step, origin, self.lineage)

    def add(self, entry: Entry, position: Position, *, trusted: bool) -> list[Path]:
        """Take in a checkpoint that is now safe on disk. Returns those that it makes needless."""
        path = str(self.path / entry.name)
        added = self._ledger.add(GUARD, path, entry.step, entry.lineage, position, entry.origin)
        if trusted:
            self._ledger.vouch(added, "healthy steps have followed it, or led up to it at the end of a job")
        own = self._ledger.record.newest_first(GUARD, self.lineage)
        good = next((each.name for each in own if each.verdict == "good"), None)
        # One state saved twice, before and after a rollback, must not push out an older state.
        by_origin = {each.origin: each for each in sorted([*self.past, entry], key=lambda each: each.serial)}
        ordered = sorted(by_origin.values(), key=lambda each: each.serial)
        recent = set(ordered[-self._keep :])
        if any(each.name == good for each in recent):
            # The one extra place is free, so it keeps the state from before the run last diverged.
            good = next((e.name for e in ordered if e.origin == self._ledger.record.fell_back_to), good)
        kept = [each for each in ordered if each in recent or each.name == good]
        needless = {*self.past, *self._abandoned, entry}.difference(kept)
        self.past, self._abandoned = kept, []
        self._earlier = [each for each in self._earlier if each[1] not in needless]
        surplus = max(len(self._unread) + len(kept) - self._keep, 0)
        old, self._unread = self._unread[:surplus], self._unread[surplus:]
        for each in needless:
            self._ledger.forget(self.path / each.name)
        self._ledger.flush()
        return [self.path / name for name in (*(each.name for each in needless), *(set(old) - {good}))]

    @staticmethod
    def remove(paths: Iterable[Path], lineage: str) -> None:
        """For the writer's thread. Those that were never surveyed may turn out to be another run's."""

        def is_anothers(path: Path) -> bool:
            with contextlib.suppress(GuardError):
                return path.suffix != folder.DRAFT and bool(folder.read_manifest(path)["lineage"] != lineage)
            return False

        folder.remove(path for path in paths if not is_anothers(path))
