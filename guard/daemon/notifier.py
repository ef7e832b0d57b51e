"""Deliver notices to one sink, and remember in the run directory which ones it has had."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

from fp8guard.daemon.log_once import LogOnce
from fp8guard.daemon.notices import Notice, notices
from fp8guard.daemon.watch import RunFollower, Runs, RunView
from fp8guard.dashboards.retries import RETRY
from fp8guard.errors import GuardError
from fp8guard.incidents.health import duration
from fp8guard.record import directory
from fp8guard.record.jsonfiles import read_json, write_json
from fp8guard.record.lock import Lock, LockedError
from fp8guard.record.worker import Worker, run_all

_PATIENCE_SECONDS = 5.0
_AFTER_A_FAILURE, _AFTER_A_REFUSAL = 30.0, 3600.0  # seconds until the run's next attempt


class Refused(GuardError):
    """The receiver has answered with an error, and the sink's retries are used up."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.permanent = 400 <= status < 500 and status not in RETRY.status_forcelist
        """The same request would be refused again, until somebody mends something."""


class Sink(Protocol):
    name: str
    pause_seconds: float
    """The least time between two deliveries for one run."""
    history_seconds: float
    """A run that ended longer than this before it was first seen is old news."""

    def version(self, notice: Notice) -> str:
        """A notice is delivered again when this changes."""

    def deliver(self, look: RunView, pending: Sequence[Notice]) -> Iterator[Sequence[Notice]]:
        """Yield the notices as the other side accepts them. Errors must not quote a secret."""


@dataclass
class _Progress:
    run_id: str
    delivered: dict[str, str] = field(default_factory=dict)
    settled: object = None  # what the run looked like when nothing was pending
    due: float = 0.0
    forbidden_until: float = 0.0  # the sink has refused this run's message


class Notifier:
    def __init__(self, sink: Sink, runs: Runs) -> None:
        self.sink, self._runs = sink, runs
        self.delivered = self.failures = 0
        self._progress: dict[RunFollower, _Progress] = {}
        # The note of what was delivered is on the run's file system, which may stall.
        self._workers: dict[RunFollower, Worker] = {}
        self._final = False
        self._unwritable, self._undelivered = LogOnce(), LogOnce()

    @property
    def refused(self) -> bool:
        now = time.monotonic()
        return any(now < one.forbidden_until for one in list(self._progress.values()))

    def poll(self, *, final: bool = False) -> None:
        self._final = final
        self._workers = {
            watch: self._workers.get(watch) or Worker(partial(self._notify, watch), "fp8guard-notifier")
            for watch in self._runs.watches().values()
        }
        for gone in set(self._progress) - set(self._workers):
            del self._progress[gone]
        run_all(self._workers.values(), _PATIENCE_SECONDS)

    def _notify(self, watch: RunFollower) -> None:
        if (look := watch.last_look) is None:
            return
        progress = self._progress.get(watch)
        if progress is None or progress.run_id != look.reader.id:
            progress = self._progress[watch] = _Progress(look.reader.id)
        outcomes = [one.outcome for one in look.incidents]
        seen = (len(look.events), outcomes, look.incidents[-1:], look.health.status, look.alive or look.state)
        due = max(progress.forbidden_until, 0.0 if self._final else progress.due)
        if seen == progress.settled or time.monotonic() < due:
            return
        try:
            if self._catch_up(watch, look, progress):
                progress.settled = seen
        except LockedError:
            return  # another daemon is delivering these
        except Exception as error:
            self.failures += 1
            permanent = isinstance(error, Refused) and error.permanent
            pause = _AFTER_A_REFUSAL if permanent else _AFTER_A_FAILURE
            progress.due = time.monotonic() + pause
            progress.forbidden_until = progress.due if permanent else 0.0
            self._undelivered.make(
                f"cannot notify {self.sink.name}: {error}. Will retry in {duration(pause)}."
            )

    def _catch_up(self, watch: RunFollower, look: RunView, progress: _Progress) -> bool:
        """Whether nothing is pending any more."""
        cursor = watch.path / directory.DAEMON / f"{self.sink.name}.json"
        with contextlib.ExitStack() as stack:
            with self._tolerating_unwritable():
                cursor.parent.mkdir(exist_ok=True)
                stack.callback(Lock(cursor.with_suffix(".lock.private"), patience=0).release)
            saved = read_json(cursor)
            if saved is not None and saved != progress.delivered and self._unwritable.message is None:
                progress.delivered = saved
            done, version = progress.delivered, self.sink.version
            pending = [notice for notice in notices(look) if done.get(notice.key) != version(notice)]
            age = time.time() - look.state.get("heartbeat", 0.0)
            old_news = saved is None and not done and age > self.sink.history_seconds
            if not pending and saved is not None:
                return True
            stack.callback(self._save, cursor, done)
            if old_news or not pending:
                done.update({notice.key: version(notice) for notice in pending})
                return True
            for accepted in self.sink.deliver(look, pending):
                done.update({notice.key: version(notice) for notice in accepted})
                progress.due = time.monotonic() + self.sink.pause_seconds
                self.delivered += 1
            self._undelivered.drop()
            return True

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
