"""Run a save's stages on a thread, and exchange their messages on the training thread.

The writing thread never touches a process group. Ranks learn from the step's exchange that all have reached
the end of a stage, so no step waits for a disk and all see the save end at the same step.
"""

import os
import queue
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, NamedTuple

from fp8guard.errors import GuardError
from fp8guard.training.distributed.comm import Ranks

Stages = Generator[bytes, list[bytes], None]


class Worker:
    """One thread that does its tasks in order. Unlike an executor's, it is still there at exit."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(self, task: Callable[[], Any]) -> Future[Any]:
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="fp8guard-checkpoints", daemon=True)
            self._thread.start()
        future: Future[Any] = Future()
        self._tasks.put((task, future))
        return future

    def _work(self) -> None:
        for task, future in iter(self._tasks.get, None):
            try:
                future.set_result(task())
            except Exception as error:
                future.set_exception(error)

    def close(self) -> None:
        """Waits for the tasks that are left."""
        if self._thread is not None:
            self._tasks.put(None)
            self._thread.join()
            self._thread = None


class _Outcome(NamedTuple):
    message: bytes | None  # None after the last stage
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
    def __init__(self, stages: Stages, ranks: Ranks, worker: Worker) -> None:
        self._stages, self._ranks, self._worker = stages, ranks, worker
        self.over = False
        self.failure: str | None = None
        self._stage = worker.submit(lambda: self._run(None))

    def _run(self, messages: list[bytes] | None) -> _Outcome:
        try:
            message = next(self._stages) if messages is None else self._stages.send(messages)
            while self._ranks.size == 1:
                message = self._stages.send([message])
        except StopIteration:
            return _Outcome(None)
        except Exception as error:
            return _Outcome(None, describe_failure(error))
        return _Outcome(message)

    @property
    def ready(self) -> bool:
        """Whether `advance` would return at once, as far as this rank goes."""
        return self._stage.done()

    def advance(self) -> None:
        """Collective. Wait for this stage, and start the next."""
        outcomes: list[_Outcome] = self._ranks.all_gather_object(self._stage.result())
        for rank, outcome in enumerate(outcomes):
            if outcome.failure and not self.failure:
                self.failure = outcome.failure + (f" on rank {rank}" if len(outcomes) > 1 else "")
        messages = [outcome.message for outcome in outcomes if outcome.message is not None]
        self.over = len(messages) < len(outcomes)
        if not self.over:
            self._stage = self._worker.submit(lambda: self._run(messages))

    def finish(self) -> None:
        while not self.over:
            self.advance()
