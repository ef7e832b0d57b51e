"""Find the runs under a folder and keep up with them."""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fp8guard.daemon.log_once import LogOnce
from fp8guard.daemon.peaks import PeakTracker, RecentSignals
from fp8guard.daemon.settings import Settings
from fp8guard.errors import GuardError
from fp8guard.incidents.health import Health
from fp8guard.incidents.incident import Incident
from fp8guard.incidents.reader import RunReader
from fp8guard.record import directory
from fp8guard.record.checkpoints import RECORD
from fp8guard.record.jsonfiles import Json
from fp8guard.record.names import distinct_names
from fp8guard.record.search import Search, Stamp, no_answer, stamp
from fp8guard.record.worker import Worker, run_all

MAX_RUNS = 100
PATIENCE_SECONDS = 3.0
_RETRY_SECONDS = 10.0
_SEARCH_SECONDS = 2.0
_FOLDERS_A_SEARCH = 200  # a larger tree is searched less often
_QUIET = logging.INFO  # `serve` prints these; a trainer has had its one warning about its own directory


@dataclass(frozen=True)
class RunView:
    """A run at one moment."""

    reader: RunReader
    health: Health
    state: Json
    info: Json
    events: list[Json]
    incidents: list[Incident]
    signals: RecentSignals | None
    shards: list[RecentSignals]
    run_events: list[Json]
    """`events` without those of earlier runs in the same directory."""
    commands: list[Incident]
    """The actions that people asked for."""

    @property
    def alive(self) -> bool:
        return self.health.status in ("healthy", "incident", "stalled")


class _Follower:
    """Reads one run, on its worker's thread. `result` is a look, or why there is none."""

    def __init__(self, name: str, path: Path, settings: Settings) -> None:
        self._name, self._path, self._settings = name, path, settings
        self.result: RunView | str = no_answer(path)
        self.worker = Worker(self._refresh, "fp8guard-watch", quick=PATIENCE_SECONDS)
        self._windows: dict[Path, PeakTracker] = {}
        self._stamps: dict[str, Stamp] = {}

    def _refresh(self) -> None:
        try:
            self.result = self._look(self.result if isinstance(self.result, RunView) else None)
        except Exception as error:  # one broken run must not blind the daemon to the others
            known = isinstance(error, GuardError)
            self.result = str(error) if known else f"cannot read {self._path}: {error!r}"

    def _look(self, old: RunView | None) -> RunView:
        names = (directory.MANIFEST, directory.SESSION, directory.STATE, directory.JOURNAL, RECORD)
        stamps = {name: stamp(self._path / name) for name in names}
        changed = {name for name in names if stamps[name] != self._stamps.get(name)}
        if old and not old.alive and not changed:
            # Only time passes, and a dead run's message says how much.
            return replace(old, health=old.reader.health(0)) if old.health.status == "dead" else old
        # A new process may have another name, and the last one's peaks are not its own.
        if old is None or changed & {directory.MANIFEST, directory.SESSION}:
            reader = RunReader(self._path, stall_seconds=self._settings.stall_seconds, place=self._name)
            self._windows, info = {}, reader.info()
            if not self._settings.gpus_only:
                reader.problems()  # looks into every file once
        else:
            reader, info = old.reader, old.info
        health = reader.health(worst_layers=0)
        signals, *shards = [None] if self._settings.gpus_only else self._poll_windows()
        state, events, told = reader.state(), reader.events(), reader.incidents(by_hand=True)
        self._stamps = stamps
        incidents = [one for one in told if one.outcome != "commanded"]
        commands = [one for one in told if one.outcome == "commanded"]
        readings = [one for one in shards if one]
        return RunView(
            reader, health, state, info, events, incidents, signals, readings, reader.run_events(), commands
        )

    def _poll_windows(self) -> list[RecentSignals | None]:
        folders = [self._path / directory.SIGNALS, *sorted((self._path / directory.TENSORS).glob("rank-*"))]
        self._windows = {folder: self._windows.get(folder) or PeakTracker(folder) for folder in folders}
        return [window.poll() for window in self._windows.values()]


class RunFollower:
    """One run. `look` is None while it cannot be read, and `error` then says why. Neither reads a file.

    `name` is its place under the root, which its URL has. `title` is what metrics and messages call it.
    """

    def __init__(self, name: str, path: Path, settings: Settings) -> None:
        self.name, self.path, self._settings = name, path, settings
        self.title = ""  # until it has been told from the others
        self._follower = _Follower(name, path, settings)
        self._retry_seconds = _RETRY_SECONDS
        self._unreadable, self._damage = LogOnce(), LogOnce()

    @property
    def look(self) -> RunView | None:
        return None if self._stalled else self.last_look

    @property
    def last_look(self) -> RunView | None:
        """Even if the file system has stalled since."""
        if not isinstance(look := self._follower.result, RunView):
            return None
        return replace(look, health=replace(look.health, run=self.title)) if self.title else look

    @property
    def error(self) -> str | None:
        result = no_answer(self.path) if self._stalled else self._follower.result
        return result if isinstance(result, str) else None

    @property
    def _stalled(self) -> bool:
        return self._follower.worker.delay >= PATIENCE_SECONDS

    def worker(self) -> Worker:
        # A call may stay stuck after the mount was replaced, so begin afresh. Each attempt may cost a
        # thread, so the pause doubles.
        if self._follower.worker.delay > self._retry_seconds:
            self._retry_seconds *= 2
            self._follower = _Follower(self.name, self.path, self._settings)
        return self._follower.worker

    def log_problems(self) -> None:
        if error := self.error:
            self._unreadable.make(error, _QUIET)
        elif look := self.look:
            self._unreadable.drop()
            self._retry_seconds = _RETRY_SECONDS
            if look.health.problems:
                self._damage.make(" ".join(look.health.problems), _QUIET)


def refresh(watches: Sequence[RunFollower]) -> None:
    """Bring each up to date, or find that it does not answer."""
    run_all([watch.worker() for watch in watches], PATIENCE_SECONDS)
    for watch in watches:
        watch.log_problems()


class Runs:
    """The `MAX_RUNS` most recently written runs under the root."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.root = settings.root
        self._mutex = threading.Lock()
        self._watches: dict[str, RunFollower] = {}
        self._search, self._search_due = Search(self.root), 0.0
        self._too_many = LogOnce()

    def watches(self) -> dict[str, RunFollower]:
        """By name, the most recently written first."""
        with self._mutex:
            if time.monotonic() >= self._search_due or not self._watches:
                self._find()
            return self._watches

    def refresh(self) -> list[RunFollower]:
        watches = list(self.watches().values())
        refresh(watches)
        readers = {watch.name: look.reader for watch in watches if (look := watch.last_look)}
        titles = distinct_names({place: (one.name, one.created) for place, one in readers.items()})
        for watch in watches:
            watch.title = titles.get(watch.name, watch.title)
        return watches

    def _find(self) -> None:
        found = self._search.runs()
        if len(found) > MAX_RUNS:
            self._too_many.make(f"{self.root} has {len(found)} runs; following the {MAX_RUNS} most recent")
        known = {watch.path: watch for watch in self._watches.values()}
        self._watches = {
            name: known.get(path) or RunFollower(name, path, self._settings)
            for name, path in list(found.items())[:MAX_RUNS]
        }
        pause = _SEARCH_SECONDS * max(1.0, self._search.folders / _FOLDERS_A_SEARCH)
        self._search_due = time.monotonic() + pause
