"""Run a save's stages on a thread, and exchange their messages on the training thread.

The writing thread never touches a process group. Ranks learn from the step's exchange that all have reached
the end of a stage, so no step waits for a disk and all see the save end at the same step.
"""

import math
import os
import threading
import time
import zlib
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from fp8guard.errors import GuardError
from fp8guard.training.distributed.comm import Ranks

Messages = dict[int, bytes]  # by the other party's rank. One of the two is always the first rank.
Stages = Generator[Messages, Messages, None]
# NCCL's watchdog ends a job whose ranks wait too long in one collective, so a long wait is cut into these.
_SECONDS_A_VOTE = 5.0


class JobQueue:
    """Does its tasks in order, each on a thread that waits for the last. A hung one does not hold up exit."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    def submit(self, task: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        arguments = self._thread, task, future
        thread = threading.Thread(target=_work, args=arguments, name="fp8guard-checkpoints", daemon=True)
        thread.start()
        self._thread = thread
        return future

    def wait(self, timeout: float | None) -> None:
        if self._thread is not None:
            self._thread.join(timeout)


def _work(after: threading.Thread | None, task: Callable[[], Any], future: Future[Any]) -> None:
    if after is not None:
        after.join()
    try:
        future.set_result(task())
    except Exception as error:
        future.set_exception(error)


class _Outcome(NamedTuple):
    mail: Messages | None  # None after the last stage
    failure: str | None = None


def describe_failure(error: BaseException) -> str:
    """torch.save hides the operating system's error behind one of its own."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.errno:
            return os.strerror(cause.errno)
        cause = cause.__cause__ or cause.__context__
    return str(error) if isinstance(error, GuardError) else f"{type(error).__name__}: {error}"


class Job:
    def __init__(self, stages: Stages, ranks: Ranks, worker: JobQueue) -> None:
        self._stages, self._ranks, self._worker = stages, ranks, worker
        self.over = False
        self.failure: str | None = None
        # As it stands if an interrupt keeps `start` from running.
        self._stage: Future[_Outcome] = Future()
        self._stage.set_result(_Outcome(None, "it was interrupted"))

    def start(self) -> None:
        self._stage = self._worker.submit(lambda: self._run(None))

    def _run(self, received: Messages | None) -> _Outcome:
        try:
            if received is None:
                mail = next(self._stages)
            else:
                mail = self._stages.send({rank: zlib.decompress(each) for rank, each in received.items()})
            while self._ranks.size == 1:
                mail = self._stages.send(mail)
        except StopIteration:
            return _Outcome(None)
        except Exception as error:
            return _Outcome(None, describe_failure(error))
        # Lists of tensors repeat themselves, and training waits while they travel.
        return _Outcome({rank: zlib.compress(each, 1) for rank, each in mail.items()})

    @property
    def ready(self) -> bool:
        """Whether `advance` would return at once, as far as this rank goes."""
        return self._stage.done()

    def advance(self) -> None:
        """Collective. Wait for this stage, and start the next."""
        own = self._stage.result()
        outcomes = self._ranks.all_gather_object((own.mail is None, own.failure))
        for rank, (_, failure) in enumerate(outcomes):
            if failure and not self.failure:
                self.failure = failure + (f" on rank {rank}" if len(outcomes) > 1 else "")
        self.over = any(ended for ended, _ in outcomes)
        if own.mail is not None and not self.over:
            received = self._ranks.exchange_with_first(own.mail)
            self._stage = self._worker.submit(lambda: self._run(received))

    def finish(self, seconds: float | None = None) -> bool:
        """Collective. Whether all stages ended within that time, on every rank."""
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        while not self.over:
            left = max(deadline - time.monotonic(), 0)
            wait([self._stage], min(left, _SECONDS_A_VOTE))
            busy, late = self._ranks.all_gather([not self.ready, left <= _SECONDS_A_VOTE]).T > 0
            if (busy & late).any():
                return False
            if not busy.any():
                self.advance()
        return True
