"""Call into a file system that may stall, without stalling the caller.

A call on a stalled file system cannot be interrupted. So it is made on another thread, and the caller waits
for that thread for a limited time. A stall holds one thread, however many requests come meanwhile.
"""

import threading
import time
from collections.abc import Callable, Iterable

_QUICK_SECONDS = 0.25
_TURN_SECONDS = 0.5


class Worker:
    """Repeats one task on request, one pass at a time. The task reports its own errors.

    With `every`, the thread stays and also makes a pass after that many idle seconds, until `retire`.
    Without it, there is a thread only while there is work. A pass of more than `quick` seconds is slow.
    """

    def __init__(
        self,
        task: Callable[[], object],
        name: str,
        *,
        every: float | None = None,
        quick: float = _QUICK_SECONDS,
    ) -> None:
        self._task, self._name, self._every, self._quick = task, name, every, quick
        self._changed = threading.Condition()
        self._requested = self._served = 0
        self._since: float | None = None
        self._thread: threading.Thread | None = None

    @property
    def delay(self) -> float:
        """Seconds since the worker last kept up, by being idle or by making a quick pass."""
        since = self._since
        return 0.0 if since is None else time.monotonic() - since

    def request(self) -> int:
        """Ask for a pass that begins after this call, and return a ticket for `wait`."""
        with self._changed:
            self._requested += 1
            if self._since is None:
                self._since = time.monotonic()
            if self._thread is None:
                thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                thread.start()
                self._thread = thread
            self._changed.notify_all()
            return self._requested

    def wait(self, ticket: int, patience: float) -> bool:
        """Whether the pass is done. The `delay` so far counts against `patience`: a stall costs it once."""
        with self._changed:
            seconds = 0.0 if threading.current_thread() is self._thread else patience - self.delay
            return self._changed.wait_for(lambda: self._served >= ticket, seconds)

    def run(self, patience: float) -> bool:
        return self.wait(self.request(), patience)

    def retire(self) -> None:
        """Let the thread end once it has served all requests."""
        with self._changed:
            self._every = None
            self._changed.notify_all()

    def _work(self) -> None:
        try:
            while ticket := self._next():
                began = time.monotonic()
                self._task()
                with self._changed:
                    self._served, now = ticket, time.monotonic()
                    if self._requested == ticket:
                        self._since = None
                    elif now - began <= self._quick:
                        self._since = now
                    self._changed.notify_all()
        except BaseException:
            self._thread = None  # the next request starts another
            raise

    def _next(self) -> int | None:
        with self._changed:
            self._changed.wait_for(lambda: self._requested > self._served or not self._every, self._every)
            if self._requested > self._served:
                return self._requested
            if self._every:
                return self.request()
            self._thread = None
            return None


def run_all(workers: Iterable[Worker], patience: float) -> list[bool]:
    """Make a pass of each, and say which were done in time.

    They take turns, so that few files are open at once. Each one that overstays halves the turn of the rest,
    so many stalled workers cost little more than one.
    """
    tickets, turn = [], _TURN_SECONDS
    for worker in workers:
        stalled, ticket = worker.delay > turn, worker.request()
        tickets.append((worker, ticket))
        if not stalled and not worker.wait(ticket, turn):
            turn /= 2
    return [worker.wait(ticket, patience) for worker, ticket in tickets]
