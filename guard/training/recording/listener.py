"""Hand each journal entry to the user's `on_event`."""

from collections import deque
from collections.abc import Callable

from fp8guard.record.jsonfiles import Json, jsonable
from fp8guard.record.worker import Worker

_PATIENCE_SECONDS = 0.25
_CLOSE_SECONDS = 10.0
_MAX_WAITING = 10_000


class EventListener:
    """Calls on a thread of its own, in order, so that a function that hangs costs one short wait in all."""

    def __init__(self, function: Callable[[Json], object], warn: Callable[[str], None]) -> None:
        self._function, self._warn = function, warn
        self._waiting: deque[Json] = deque()
        self._worker = Worker(self._deliver, "fp8guard-on-event", quick=0.0)

    def send(self, entry: Json) -> None:
        if len(self._waiting) >= _MAX_WAITING:
            self._warn("on_event cannot keep up, so it misses entries. The journal has them all")
            return
        self._waiting.append(jsonable(entry))  # a copy, which the function may keep or change
        self._worker.run(_PATIENCE_SECONDS)

    def _deliver(self) -> None:
        while self._waiting:
            try:
                self._function(self._waiting.popleft())
            except BaseException as error:
                self._warn(f"on_event raised {type(error).__name__}: {error}. Training goes on")

    def close(self) -> None:
        if not self._worker.run(self._worker.delay + _CLOSE_SECONDS):
            self._warn("on_event has not returned, so it may miss the last entries. The journal has them all")
