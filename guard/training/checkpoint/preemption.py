"""Put off SIGTERM until the state is saved, and then let it do what it would have done."""

import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any


class Preemption:
    def __init__(self, grace: float, warn: Callable[[str], None]) -> None:
        """With a `grace` of 0 the signal is left alone."""
        self._grace, self._warn = grace, warn
        self._pid = os.getpid()
        self._deadline: float | None = None
        self._timer: threading.Timer | None = None
        self._previous: Any = None
        self._on_child: Any = None
        self._active = False
        # A weak reference, since the installed handler must not keep a dropped guard alive.
        self.on_received: Callable[[], Callable[[], None] | None] = lambda: None
        self.on_expired: Callable[[], Callable[[], None] | None] = lambda: None
        self._step_ended, self._step_seconds = 0.0, 0.0
        if grace and threading.current_thread() is not threading.main_thread():
            warn("SIGTERM will not save a checkpoint, because attach was not called from the main thread")
        elif grace:
            self._previous = signal.signal(signal.SIGTERM, self._on_signal) or signal.SIG_DFL
            self._active = True

    @property
    def received(self) -> bool:
        return self._deadline is not None

    @property
    def fatal(self) -> bool:
        """Whether `pass_on` ends the process without returning or raising."""
        earlier = getattr(self._previous, "__self__", None)
        if isinstance(earlier, Preemption) and not earlier._active:
            return earlier.fatal
        return bool(self._previous == signal.SIG_DFL)

    def note_step(self) -> None:
        now = time.monotonic()
        self._step_ended, self._step_seconds = now, now - (self._step_ended or now)

    @property
    def _patience(self) -> float:
        """Steps that outlast the grace would otherwise never be saved."""
        return max(self._grace, 2 * self._step_seconds)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self._active or os.getpid() != self._pid:  # a forked child has nothing to save
            self.pass_on(frame)
        elif self._deadline is None:
            self._deadline = time.monotonic() + self._patience
            if tell := self.on_received():
                tell()
            # Sent to a process group it also ends the loader's workers, and torch would raise at that.
            self._on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._timer = threading.Timer(self._patience, os.kill, (self._pid, number))
            self._timer.daemon = True
            self._timer.start()
        elif time.monotonic() >= self._deadline:  # before that it is a repeat: launchers forward signals
            self._warn(
                f"no step ended within {self._patience:g} s of SIGTERM, so the last steps are not saved"
            )
            self.hold()
            if save := self.on_expired():
                save()
            self.pass_on(frame)

    def hold(self) -> None:
        """The save has begun. It is not cut short."""
        self._deadline = float("inf")
        if self._timer is not None:
            self._timer.cancel()

    def pass_on(self, frame: FrameType | None = None) -> None:
        self.hold()
        self._deadline = None
        if self._on_child is not None:
            signal.signal(signal.SIGCHLD, self._on_child)
            self._on_child = None
        if callable(self._previous):
            self._previous(signal.SIGTERM, frame)
        elif self.fatal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
            raise SystemExit(128 + signal.SIGTERM)  # a container's first process is not ended by it

    def close(self) -> None:
        """A handler that was installed after ours stays. If it calls ours, that passes straight on."""
        self._active = False
        main = threading.current_thread() is threading.main_thread()
        if main and signal.getsignal(signal.SIGTERM) == self._on_signal:
            signal.signal(signal.SIGTERM, self._previous)
