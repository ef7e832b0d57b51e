"""Deliver notices to one sink, and remember in the run directory which ones it has had."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

from fp8guard.daemon.log_once import Complaint
from fp8guard.daemon.notices import Notice, notices
from fp8guard.daemon.watch import Look, Runs, Watch
from fp8guard.record import directory
from fp8guard.record.jsonfiles import read_json, write_json
from fp8guard.record.lock import Lock, LockedError
from fp8guard.record.worker import Worker, run_all

_PATIENCE_SECONDS = 5.0
_LONGEST_BACKOFF_SECONDS = 60.0


class Sink(Protocol):
    name: str
    pause_seconds: float
    """The least time between two deliveries for one run."""
    history_seconds: float
    """A run that ended longer than this before it was first seen is old news."""

    def version(self, notice: Notice) -> str:
        """A notice is delivered again when this changes."""

    def deliver(self, look: Look, pending: Sequence[Notice]) -> Iterator[Sequence[Notice]]:
        """Yield the notices as the other side accepts them. Errors must not quote a secret."""


@dataclass
class _Progress:
    run_id: str
    delivered: dict[str, str] = field(default_factory=dict)
    settled: object = None  # what the run looked like when nothing was pending
    due: float = 0.0
    backoff: float = 0.0
    complaint: Complaint = field(default_factory=Complaint)


class Notifier:
    def __init__(self, sink: Sink, runs: Runs) -> None:
        self.sink, self._runs = sink, runs
        self.delivered = self.failures = 0
        self._progress: dict[Watch, _Progress] = {}
        self._workers: dict[Watch, Worker] = {}  # the note of what was delivered is on the run's file system
        self._final = False
        self._unwritable = Complaint()

    def poll(self, *, final: bool = False) -> None:
        self._final = final
        self._workers = {
            watch: self._workers.get(watch) or Worker(partial(self._notify, watch), "fp8guard-notifier")
            for watch in self._runs.watches().values()
        }
        for gone in set(self._progress) - set(self._workers):
            del self._progress[gone]
        run_all(self._workers.values(), _PATIENCE_SECONDS)

    def _notify(self, watch: Watch) -> None:
        if (look := watch.last_look) is None:
            return
        progress = self._progress.get(watch)
        if progress is None or progress.run_id != look.reader.id:
            progress = self._progress[watch] = _Progress(look.reader.id)
        seen = (len(look.events), look.incidents[-1:], look.health.status, look.alive or look.state)
        if seen == progress.settled or (time.monotonic() < progress.due and not self._final):
            return
        try:
            self._catch_up(watch, look, progress)
        except LockedError:
            return  # another daemon is delivering these
        except Exception as error:
            self.failures += 1
            progress.backoff = min(_LONGEST_BACKOFF_SECONDS, 2 * progress.backoff or 1.0)
            progress.due = time.monotonic() + progress.backoff
            progress.complaint.make(f"cannot notify {self.sink.name} of {watch.name}: {error}. Will retry.")
        else:
            progress.settled, progress.backoff = seen, 0.0
            progress.complaint.drop()

    def _catch_up(self, watch: Watch, look: Look, progress: _Progress) -> None:
        cursor = watch.path / directory.DAEMON / f"{self.sink.name}.json"
        with contextlib.ExitStack() as stack:
            with self._tolerating_unwritable():
                cursor.parent.mkdir(exist_ok=True)
                stack.callback(Lock(cursor.with_suffix(".lock"), patience=0).release)
            saved = read_json(cursor)
            if saved is not None and saved != progress.delivered and self._unwritable.message is None:
                progress.delivered = saved
            done, version = progress.delivered, self.sink.version
            pending = [notice for notice in notices(look) if done.get(notice.key) != version(notice)]
            age = time.time() - look.state.get("heartbeat", 0.0)
            old_news = saved is None and not done and age > self.sink.history_seconds
            if not pending and saved is not None:
                return
            stack.callback(self._save, cursor, done)
            for accepted in [pending] if old_news or not pending else self.sink.deliver(look, pending):
                done.update({notice.key: version(notice) for notice in accepted})
                if accepted and not old_news:
                    self.delivered += 1
                    progress.due = time.monotonic() + self.sink.pause_seconds

    def _save(self, cursor: Path, delivered: dict[str, str]) -> None:
        with self._tolerating_unwritable():
            write_json(cursor, delivered)

    @contextlib.contextmanager
    def _tolerating_unwritable(self) -> Iterator[None]:
        """A full disk is when people most need to be told."""
        try:
            yield
        except OSError as error:
            self._unwritable.make(f"a restarted daemon may repeat notifications: {error}")
