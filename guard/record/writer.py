"""The background threads that own a run directory's files."""

import contextlib
import os
import socket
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
from fp8guard.record.state import run_started
from fp8guard.record.step_clock import StepClock
from fp8guard.record.store import Limits
from fp8guard.record.table import TensorName
from fp8guard.record.totals import Totals
from fp8guard.record.worker import Worker

FLUSH_SECONDS = 1.0
# The longest that the trainer waits for the file system.
LINE_SECONDS = 0.25
INTERVENTION_SECONDS = 1.0
ROUND_SECONDS = 10.0
CLOSE_SECONDS = 20.0
STALL_SECONDS = 5.0  # a write that takes this long earns the warning, even if nobody waits for it
_STALLED = "the file system does not answer"


class Writer:
    """Holds the lock, and writes what `Recorder` has queued about once a second.

    After construction only its two workers touch the disk. The journal has its own, so that a line does not
    wait behind megabytes of rows.
    """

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
        self.dropped_precision = 0
        self.pace = StepClock()
        self.state: Json = {"status": "running"}
        self._session = {"host": socket.gethostname(), "pid": self._pid, "started": clock()}
        self._info = jsonable(info)
        self._warned: set[str] = set()
        self._failing = False
        self._announced = False  # the warning was about the trouble that still lasts
        self._marks = self._marks_written = 0
        self._ended = False
        self._lock = self._claim()
        try:
            earlier = (read_json(path / directory.STATE) if lead else None) or {}
            self.totals = Totals(earlier.get("totals"))
            self.state["run_started"] = run_started(earlier)
            if earlier.get("folds"):
                self.journal.adopt(unwritten_folds(earlier, LineFollower(path / directory.JOURNAL).read()))
            self._write_round(mark=False)
        except BaseException:
            self._lock.release()
            raise
        self._rounds = Worker(self._round, "fp8guard-recorder", every=FLUSH_SECONDS, quick=STALL_SECONDS)
        self._lines = Worker(self._write_lines, "fp8guard-journal", every=FLUSH_SECONDS, quick=LINE_SECONDS)
        self._rounds.request()
        self._lines.request()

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
        self._announced |= "failure" not in self._warned
        self.warn_once(
            "failure",
            f"cannot record to {self.path}: {problem}. Training goes on, and so will recording when it can. "
            "What is still unwritten when this process ends is lost.",
        )

    def check_delay(self) -> None:
        if max(self._rounds.delay, self._lines.delay) > STALL_SECONDS:
            self.failed(_STALLED)

    @property
    def _active(self) -> bool:
        return not self.closed and os.getpid() == self._pid

    def write_journal(self, *, intervention: bool) -> None:
        """Called on the step path, so that on a healthy disk a line is in the file before its action."""
        if self._active and self.journal.unwritten:
            written = self._lines.run(INTERVENTION_SECONDS if intervention else LINE_SECONDS)
            if intervention and not written:
                self.failed(_STALLED)

    def hurry(self) -> None:
        if self._active and not self._failing:
            self._rounds.request()

    def flush(self, *, mark: bool = False) -> None:
        """Wait for a whole round that begins after this call."""
        if self._active:
            self._marks += mark
            if not self._rounds.run(ROUND_SECONDS):
                self.failed(_STALLED)

    def close(self, status: str) -> None:
        """After a stall the last round still follows, if the process lives that long."""
        if self._active:
            self.state["status"] = status
            self.closed = True
            # This is the last chance, so it gets its full time however long the stall has lasted.
            if not self._rounds.run(self._rounds.delay + CLOSE_SECONDS):
                self._report_unfinished(_STALLED)

    def _report_unfinished(self, problem: object) -> None:
        if not self._announced:
            self.warn_once(
                "unfinished",
                f"cannot finish the record in {self.path}: {problem}. "
                "It may lack the last steps and journal lines, and show the run as dead.",
            )

    def _write_lines(self) -> None:
        try:
            if self.journal.unwritten:
                if self._lock.intact():
                    self.journal.write()
                else:
                    self.hurry()
        except Exception as error:
            self.failed(error)
        self.check_delay()

    def _round(self) -> None:
        if self._ended:
            return
        final, marks = self.closed, self._marks
        try:
            self.journal.advance(self.state.get("step", 0), final=final)
            if self._lock.intact() or self._reclaim(final):
                self._write_round(mark=marks > self._marks_written)
                self.check_delay()
                self._marks_written = marks
                self._failing = self._announced = False
        except Exception as error:  # nothing here may end recording, let alone training
            (self._report_unfinished if final else self.failed)(error)
        if any(self._unrecorded().values()):
            self.warn_once("failure", f"{self.path} cannot keep up; `fp8guard status` says what was dropped.")
        if final:
            self._ended = True
            self._lines.retire()
            self._rounds.retire()
            self._lock.release()

    def _unrecorded(self) -> dict[str, int]:
        return {
            "steps": self.signals.dropped,
            "events": self.journal.dropped,
            "changes of precision": self.dropped_precision,
        }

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
        # Dated now, or a slow round would pass for time without a step.
        state.update(heartbeat=self._clock(), idle_seconds=self.pace.idle_seconds)
        state["loss_level"] = self.totals.loss_level
        state["folds"] = self.journal.open_folds()
        state["unrecorded"] = self._unrecorded()
        problem: OSError | None = None
        for part in (
            self.journal.write,
            self._write_precision,
            self.signals.drain,
            lambda: self.tensors.drain(mark=mark),
            lambda: write_json(self.path / directory.STATE, state),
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
