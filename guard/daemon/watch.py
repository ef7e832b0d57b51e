"""Find the runs under a folder and keep up with them."""

import logging
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from fp8guard.daemon.log_once import Complaint
from fp8guard.daemon.peaks import Window
from fp8guard.daemon.settings import Settings
from fp8guard.errors import GuardError
from fp8guard.record import Health, Incident, RunReader, directory
from fp8guard.record.jsonfiles import Json

MAX_RUNS = 100
_SEARCH_SECONDS = 2.0
_QUIET = logging.INFO  # `serve` prints these; a trainer has had its one warning about its own directory


@dataclass(frozen=True)
class Look:
    """A run at one moment."""

    reader: RunReader
    health: Health
    state: Json
    info: Json
    events: list[Json]
    incidents: list[Incident]

    @property
    def alive(self) -> bool:
        return self.health.status in ("healthy", "incident", "stalled")


def _stamp(path: Path) -> tuple[int, int, int]:
    """(modification time, size, inode), which changes whenever the file does."""
    try:
        stat = os.stat(path)
    except OSError:
        return 0, 0, 0
    return stat.st_mtime_ns, stat.st_size, stat.st_ino


class Watch:
    """One run. `look` is None while it cannot be read, and `error` then says why."""

    def __init__(self, name: str, path: Path, settings: Settings) -> None:
        self.name, self.path, self._settings = name, path, settings
        self.look: Look | None = None
        self.mutex = threading.Lock()  # held while the windows change or are read
        self.signals = Window(path / directory.SIGNALS)
        self.shards: dict[Path, Window] = {}
        self._stamps: dict[str, tuple[int, int, int]] = {}
        self._unreadable, self._damage = Complaint(), Complaint()

    @property
    def error(self) -> str | None:
        return self._unreadable.message

    def refresh(self) -> None:
        with self.mutex:
            try:
                self._refresh()
                self._unreadable.drop()
            except Exception as error:  # one broken run must not blind the daemon to the others
                self.look = None
                known = isinstance(error, GuardError)
                self._unreadable.make(str(error) if known else f"cannot read {self.path}: {error!r}", _QUIET)

    def _refresh(self) -> None:
        names = (directory.MANIFEST, directory.SESSION, directory.STATE, directory.JOURNAL)
        stamps = {name: _stamp(self.path / name) for name in names}
        changed = {name for name in names if stamps[name] != self._stamps.get(name)}
        old = self.look
        if old and not old.alive and not changed:
            return
        if old is None or directory.MANIFEST in changed:
            old, reader = None, RunReader(self.path, stall_seconds=self._settings.stall_seconds)
            reader.name = self.name
        else:
            reader = old.reader
        if old is None or directory.SESSION in changed:  # the last process's peaks are not this one's
            self.signals, self.shards, info = Window(self.path / directory.SIGNALS), {}, reader.info()
            if not self._settings.gpus_only:
                reader.problems()  # looks into every file once
        else:
            info = old.info
        health = reader.health(worst_layers=0)
        if not self._settings.gpus_only:
            self._poll_windows()
        self.look = Look(reader, health, reader.state(), info, reader.events(), reader.incidents())
        self._stamps = stamps
        if health.problems:
            self._damage.make(" ".join(health.problems), _QUIET)

    def _poll_windows(self) -> None:
        folders = sorted((self.path / directory.TENSORS).glob("rank-*"))
        self.shards = {folder: self.shards.get(folder) or Window(folder) for folder in folders}
        for window in (self.signals, *self.shards.values()):
            window.poll()


class Runs:
    """The `MAX_RUNS` most recently written runs under the root."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.root = settings.root
        self._mutex = threading.Lock()
        self._watches: dict[str, Watch] = {}
        self._search_due = 0.0
        self._too_many = Complaint()

    def watches(self) -> dict[str, Watch]:
        """By name, the most recently written first."""
        with self._mutex:
            if time.monotonic() >= self._search_due or not self._watches:
                self._search()
            return self._watches

    def refresh(self) -> list[Watch]:
        watches = list(self.watches().values())
        for watch in watches:
            watch.refresh()
        return watches

    def _search(self) -> None:
        found = directory.find_runs(self.root)
        names = sorted(found, key=lambda name: _stamp(found[name] / directory.STATE), reverse=True)
        if len(names) > MAX_RUNS:
            self._too_many.make(f"{self.root} has {len(names)} runs; following the {MAX_RUNS} most recent")
        self._watches = {
            name: self._watches.get(name) or Watch(name, found[name], self._settings)
            for name in names[:MAX_RUNS]
        }
        self._search_due = time.monotonic() + _SEARCH_SECONDS
