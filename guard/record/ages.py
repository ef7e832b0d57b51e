"""How long ago a trainer was heard from and took a step, for a reader whose clock may differ from its own."""

import math
import socket
import threading
import time
from dataclasses import dataclass

from fp8guard.record.jsonfiles import Json

HEARTBEAT_SECONDS = 30.0


@dataclass(frozen=True)
class Ages:
    heartbeat: float
    """Seconds since the state was written. Infinite if that is not known."""
    step: float
    """Seconds since the last step, or since the start."""


def is_alive(state: Json, locked: bool | None, ages: Ages) -> bool:
    if state.get("status", "running") != "running":
        return False
    # Some shared file systems show a lock only on the host that holds it.
    if locked is False and state.get("host") == socket.gethostname():
        return False
    return bool(locked) or ages.heartbeat < HEARTBEAT_SECONDS


class _Change:
    """When a value last changed, by this process's monotonic clock, as closely as its looks can tell."""

    def __init__(self) -> None:
        self._value: object = self
        self._looked = self._earliest = self._latest = -math.inf

    def age(self, value: object, began: float) -> tuple[float, float]:
        """The least and the most seconds since the change. `began` is from before `value` was read."""
        now = time.monotonic()
        if value != self._value:
            self._value, self._earliest, self._latest = value, self._looked, now
        self._looked = began
        return now - self._latest, now - self._earliest


class AgeTracker:
    """The wall clocks give an estimate, and what the reader has itself seen change sets its bounds."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._heartbeat, self._step = _Change(), _Change()

    def ages(self, state: Json, modified: float, began: float) -> Ages:
        """`modified` is the state file's date, and `began` the monotonic time before it was read."""
        now, heartbeat = time.time(), state.get("heartbeat")
        stepped = state.get("step_time", state.get("started"))
        with self._mutex:
            least, most = self._heartbeat.age(heartbeat, began)
            unchanged, _ = self._step.age((state.get("step"), stepped), began)
        if heartbeat is None:
            return Ages(math.inf, max(unchanged, 0.0 if stepped is None else now - stepped))
        # A heartbeat from the future proves that the clocks differ, and the file's date is the next best.
        silent = min(max(now - (heartbeat if heartbeat <= now else modified), least), most)
        # The monotonic count survives a clock that is set back, and the wall clock counts a suspension.
        idle = max(state.get("idle_seconds", 0.0), 0.0 if stepped is None else heartbeat - stepped)
        return Ages(silent, max(idle + silent, unchanged))
