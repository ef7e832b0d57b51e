"""Carry rows to one tracker on a thread of its own, so that it can fail or hang alone."""

import threading
from collections import deque
from collections.abc import Callable, Iterable

from fp8guard.trackers.protocol import Row, Tracker

_MAX_WAITING = 10_000
_MAX_BATCH = 500
_LONGEST_PAUSE_SECONDS = 300.0


class Feed:
    def __init__(self, name: str, tracker: Tracker, warn: Callable[[str], None]) -> None:
        self.name, self._tracker, self._warn = name, tracker, warn
        self._waiting: deque[Row] = deque(maxlen=_MAX_WAITING)
        self._batch: list[Row] = []  # taken from those, and kept until the tracker has accepted it
        self._ending, self._failed = threading.Event(), False
        self._thread = threading.Thread(target=self._work, name=f"fp8guard-{name}", daemon=True)
        self._thread.start()

    def follow(self) -> None:
        self._attempt(self._tracker.follow)

    def add(self, rows: Iterable[Row]) -> None:
        self._waiting.extend(rows)
        if len(self._waiting) == _MAX_WAITING:
            self._warn(f"{self.name} cannot keep up, so it misses steps. The run directory has them all")

    def end(self, *, failed: bool) -> None:
        self._failed = failed
        self._ending.set()

    def wait(self, seconds: float) -> None:
        self._thread.join(seconds)
        if self._thread.is_alive():
            self._warn(f"{self.name} is still busy, and may miss the last steps if this process ends now")

    def _work(self) -> None:
        pause = usual = self._tracker.pause_seconds
        while not self._ending.wait(pause):
            pause = usual if self._attempt(self._write) else min(_LONGEST_PAUSE_SECONDS, 2 * pause + 1)
        self._attempt(self._write)
        self._attempt(lambda: self._tracker.close(failed=self._failed))

    def _write(self) -> None:
        while self._batch or self._waiting:
            while self._waiting and len(self._batch) < _MAX_BATCH:
                self._batch.append(self._waiting.popleft())
            self._tracker.write(self._batch)
            self._batch = []
            if len(self._waiting) < _MAX_BATCH and not self._ending.is_set():
                return  # the rest came meanwhile, and can wait for more

    def _attempt(self, task: Callable[[], None]) -> bool:
        try:
            task()
        except Exception as error:
            self._warn(f"cannot write to {self.name}, and training goes on: {error}")
            return False
        return True
