"""Keep the trackers of one run supplied. The step path only queues a row."""

import pkgutil
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from fp8guard.record import Recorder
from fp8guard.record.ending import status_after, uncaught_error
from fp8guard.record.names import run_name
from fp8guard.record.worker import Worker
from fp8guard.trackers.digest import Digest
from fp8guard.trackers.feed import Feed
from fp8guard.trackers.protocol import RUN, STRETCH, Row

DIGEST_SECONDS = 10.0
CLOSE_SECONDS = 30.0
_THREAD = "fp8guard-tracking"

_CLASSES = {"tensorboard": "TensorBoardTracker", "wandb": "WandbTracker", "mlflow": "MlflowTracker"}


def written_here(trackers: Sequence[str], rank: int, gather: Callable[[bool], Sequence[bool]]) -> list[str]:
    """Collective. The first rank writes, but to W&B the one with the user's run, as Megatron's last."""
    has_run = gather("wandb" in trackers and getattr(sys.modules.get("wandb"), "run", None) is not None)
    host = has_run.index(True) if any(has_run) else 0
    return [tracker for tracker in trackers if rank == (host if tracker == "wandb" else 0)]


class Tracking:
    def __init__(
        self,
        trackers: Sequence[str],
        name: str | None,
        run_dir: Path,
        recorder: Recorder | None,
        warn: Callable[[str], None],
    ) -> None:
        self._recorder, self._warn = recorder, warn
        name = run_name(run_dir, {"name": name})
        self._feeds: list[Feed] = []
        for tracker in dict.fromkeys(trackers):
            try:
                client = pkgutil.resolve_name(f"{__package__}.{tracker}:{_CLASSES[tracker]}")(
                    name, run_dir, warn
                )
            except Exception as error:
                warn(f"training goes on without {tracker}, which cannot be imported: {error}")
            else:
                self._feeds.append(Feed(tracker, client, warn))
        self._digest = Digest(run_dir)
        self._steps = range(0)  # taken, but not digested yet
        self._settled = 0  # every rank has had the time to write the steps before this one
        self._mutex, self._closing, self._closed = threading.Lock(), threading.Lock(), threading.Event()
        self._reader = Worker(self._read, "fp8guard-digest", every=DIGEST_SECONDS)
        self._reader.request()
        # No daemon, so that it can write the last rows of a script that never closes its guard. An `atexit`
        # function would come too late: the libraries end their runs in their own.
        threading.Thread(target=self._close_at_exit, name=_THREAD, daemon=False).start()

    def step(self, step: int, values: Mapping[str, float], actions: Sequence[str]) -> None:
        marks = {f"actions/{action}": 1.0 for action in actions}
        signals = {name: float(value) for name, value in values.items() if name != "step"}
        row = Row(RUN, step, time.time(), signals | marks, notable=bool(actions))
        with self._mutex:
            # A resume moves the counter.
            self._steps = range(self._steps.start if step == self._steps.stop else step, step + 1)
        for feed in self._feeds:
            feed.follow()
            feed.add([row])

    def _close_at_exit(self) -> None:
        while not self._closed.wait(0.2):
            if not any(t.is_alive() and not t.daemon and t.name != _THREAD for t in threading.enumerate()):
                if self._recorder is not None:
                    self._recorder.flush()
                self.close(status_after(uncaught_error()))

    def _read(self) -> None:
        with self._mutex:
            start, stop = self._steps.start, self._steps.stop
            if not self._closed.is_set():
                stop, self._settled = max(start, min(stop, self._settled) // STRETCH * STRETCH), stop
            taken, self._steps = bool(self._steps.stop), range(stop, self._steps.stop)
        if not taken:
            return  # the user's trainer may yet start its own run
        try:
            rows = self._digest.rows(start, stop)
        except Exception as error:
            self._warn(f"the trackers lack layers and incidents, since the record cannot be read: {error}")
            return
        for feed in self._feeds:
            feed.add(rows)

    def close(self, status: str) -> None:
        """Call after the record is closed. Waits for a limited time."""
        with self._closing:
            if self._closed.is_set():
                return
            self._closed.set()
            deadline = time.monotonic() + CLOSE_SECONDS
            self._reader.run(CLOSE_SECONDS / 3)
            self._reader.retire()
            for feed in self._feeds:
                feed.end(failed=status == "failed")
            for feed in self._feeds:
                feed.wait(max(0.0, deadline - time.monotonic()))
