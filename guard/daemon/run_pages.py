"""Make a run's pages on a thread of its own, since that reads files which may never answer."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from fp8guard.record.worker import Worker

PATIENCE_SECONDS = 20.0

Page = TypeVar("Page")


class RunPages(Generic[Page]):
    """One at a time, and once for all who ask together: many open pages must not starve the scrapes."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._wanted: dict[object, tuple[Callable[[], Page], float, Future[Page]]] = {}
        self._cache: dict[object, tuple[float, Page]] = {}
        self._worker = Worker(self._make, "fp8guard-pages", quick=PATIENCE_SECONDS)

    def get(self, key: object, make: Callable[[], Page], keep_seconds: float) -> Page | None:
        """None if the page is not ready in time. Raises what `make` raises."""
        with self._mutex:
            now = time.monotonic()
            self._cache = {key: entry for key, entry in self._cache.items() if entry[0] > now}
            if key in self._cache:
                return self._cache[key][1]
            if self._worker.delay > PATIENCE_SECONDS:
                return None
            *_, page = self._wanted.setdefault(key, (make, keep_seconds, Future()))
        self._worker.run(PATIENCE_SECONDS)
        return page.result() if page.done() else None

    def _make(self) -> None:
        with self._mutex:
            wanted, self._wanted = self._wanted, {}
        for key, (make, keep_seconds, page) in wanted.items():
            try:
                cached = self._cache.get(key)  # asked for again while the last pass was making it
                page.set_result(cached[1] if cached and cached[0] > time.monotonic() else make())
            except Exception as error:
                page.set_exception(error)
            else:
                with self._mutex:
                    self._cache[key] = (time.monotonic() + keep_seconds, page.result())
