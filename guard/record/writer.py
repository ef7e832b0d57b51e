"""The background thread that owns a run directory's files."""

import contextlib
import os
import socket
import threading
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fp8guard.record import directory
from fp8guard.record.backlog import RunBacklog, TensorBacklog
from fp8guard.record.journal import Journal, unwritten_folds
from fp8guard.record.jsonfiles import (
    Json,
    LineFollower,
    append_lines,
    encode,
    jsonable,
    read_json,
    remove_drafts,
    write_json,
)
from fp8guard.record.lock import Lock
from fp8guard.record.store import Limits
from fp8guard.record.table import TensorName
from fp8guard.record.totals import Totals

FLUSH_SECONDS = 1.0
_PATIENCE_SECONDS = 20.0  # a hung file system must not hang the trainer


class Writer:
    """Holds the lock, and writes what `Recorder` has queued about once a second."""

    def __init__(
        self,
        path: Path,
        *,
        info: Mapping[str, Any],
        tensors: Sequence[TensorName],
        rank: int,
        lead: bool,
        limits: Limits,
        clock: Callable[[], float],
        warn: Callable[[str], None],
    ) -> None:
        self.path, self.lead, self.closed = path, lead, False
        self._clock, self._warn, self._pid = clock, warn, os.getpid()
        self.journal = Journal(path / directory.JOURNAL)
        self.signals = RunBacklog(path / directory.SIGNALS, limits)
        self.tensors = TensorBacklog(path / directory.TENSORS / f"rank-{rank:05d}", limits, tensors)
        self.precision: deque[Json] = deque()
        self.state: Json = {"status": "running"}
        self._session = {"host": socket.gethostname(), "pid": self._pid, "started": clock()}
        self._info = jsonable(info)
        self._warned: set[str] = set()
        self._failing = False
        self._wake = threading.Event()
        self._requests: deque[tuple[threading.Event, bool]] = deque()
        self._lock = self._claim()
        try:
            earlier = (read_json(path / directory.STATE) if lead else None) or {}
            self.totals = Totals(earlier.get("totals"))
            if earlier.get("folds"):
                self.journal.adopt(unwritten_folds(earlier, LineFollower(path / directory.JOURNAL).read()))
            self._write_round(mark=False)
        except BaseException:
            self._lock.release()
            raise
        if not self._lock.enforced:
            self.warn_once("lock", f"{path} is on a file system without locks; give it to one job only")
        self._thread = threading.Thread(target=self._work, name="fp8guard-recorder", daemon=True)
        self._thread.start()

    def _claim(self) -> Lock:
        if directory.is_run(self.path):
            directory.read_manifest(self.path)
        folder = self.path if self.lead else self.tensors.folder
        folder.mkdir(parents=True, exist_ok=True)
        lock = Lock(folder / directory.LOCK)
        try:
            if self.lead:
                remove_drafts(self.path)
                append_lines(self.path / directory.JOURNAL, b"")
                write_json(self.path / directory.SESSION, {**self._session, "info": self._info})
                if not directory.is_run(self.path):
                    manifest = {"format": directory.FORMAT, "id": uuid.uuid4().hex, "created": self._clock()}
                    write_json(self.path / directory.MANIFEST, manifest, durable=True)
        except BaseException:
            lock.release()
            raise
        return lock

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            with contextlib.suppress(Exception):  # even where warnings are errors
                self._warn(message)

    def failed(self, problem: object) -> None:
        self._failing = True
        self.warn_once(
            "failure",
            f"cannot record to {self.path}: {problem}. Training goes on, and so will recording when it can.",
        )

    def write_journal(self) -> None:
        """Called on the step path, so that a line is in the file before its action is taken."""
        if self._lock.intact():
            self.journal.write()
        else:
            self._wake.set()

    def hurry(self) -> None:
        if not self._failing:
            self._wake.set()

    def flush(self, *, mark: bool = False) -> None:
        """Wait for a whole round that begins after this call."""
        if self.closed or os.getpid() != self._pid or threading.current_thread() is self._thread:
            return
        done = threading.Event()
        self._requests.append((done, mark))
        self._wake.set()
        if not done.wait(_PATIENCE_SECONDS):
            self.failed("the file system does not answer")

    def close(self, status: str) -> None:
        if self.closed or os.getpid() != self._pid:
            return
        self.state["status"] = status
        self.closed = True
        self._wake.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(_PATIENCE_SECONDS)

    def _work(self) -> None:
        final = False
        while not final:
            self._wake.wait(FLUSH_SECONDS)
            self._wake.clear()
            final = self.closed
            requests = [self._requests.popleft() for _ in range(len(self._requests))]
            try:
                self.journal.advance(self.state.get("step", 0), final=final)
                if self._lock.intact() or self._reclaim(final):
                    self._write_round(mark=any(mark for _, mark in requests))
                    self._failing = False
            except Exception as error:  # nothing here may end recording, let alone training
                self.failed(error)
            if self.signals.dropped:
                self.failed("steps come faster than the disk takes them")
            for done, _ in requests:
                done.set()
        self._lock.release()

    def _reclaim(self, final: bool) -> bool:
        """Make a deleted directory again, but only for a run that is still taking steps."""
        if not (self.signals.size or self.tensors.size):
            return False
        self.failed("the directory was deleted or moved")
        if final:
            return False
        self._lock.release()
        self._lock = self._claim()
        self.signals.reopen()
        self.tensors.reopen()
        return True

    def _write_round(self, *, mark: bool) -> None:
        if not self.lead:
            self.tensors.drain(mark=mark)
            return
        # Taken first, so that the state never speaks of a step or a fold that the other files lack.
        state = {**self._session, **self.state, "totals": dict(self.totals.values)}
        state["folds"] = self.journal.open_folds()
        state["unrecorded"] = {"steps": self.signals.dropped, "events": self.journal.dropped}
        problem: OSError | None = None
        for part in (
            self.journal.write,
            self._write_precision,
            self.signals.drain,
            lambda: self.tensors.drain(mark=mark),
            lambda: write_json(self.path / directory.STATE, {**state, "heartbeat": self._clock()}),
            self.journal.sync,
        ):
            try:
                part()
            except OSError as error:  # the smaller files may still fit
                problem = problem or error
        if problem:
            raise problem

    def _write_precision(self) -> None:
        while self.precision:
            append_lines(self.path / directory.PRECISION, encode(self.precision[0]))
            self.precision.popleft()
