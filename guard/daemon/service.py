"""Put the daemon's parts together, each on a thread of its own, so that one that hangs stops no other."""

import signal
import socket
import threading
import time
from collections.abc import Callable
from functools import partial

from fp8guard.daemon.collector import GuardCollector
from fp8guard.daemon.gpu_watch import GpuWatch
from fp8guard.daemon.log_once import LogOnce, log
from fp8guard.daemon.notifier import Notifier, Sink
from fp8guard.daemon.routes import Routes
from fp8guard.daemon.server import Server
from fp8guard.daemon.settings import Settings
from fp8guard.daemon.watch import Runs
from fp8guard.daemon.webhook import Webhook

POLL_SECONDS = 1.0
_FAREWELL_SECONDS = 3.0


def stop_on_signals() -> threading.Event:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        # From another thread, because the handler may interrupt the event's own lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    return stop


def _sinks(settings: Settings) -> list[Sink]:
    sinks: list[Sink] = []
    if settings.webhook_url:
        sinks.append(Webhook(settings.webhook_url))
    if settings.grafana_url:
        from fp8guard.daemon.annotations import Annotations

        sinks.append(Annotations(settings.grafana_url))
    return sinks


class Service:
    """A running daemon, for as long as the `with` block lasts. Raises GuardError for a bad sink."""

    def __init__(self, settings: Settings, listener: socket.socket) -> None:
        self._runs = Runs(settings)
        self._gpus = GpuWatch(self._runs)
        self._notifiers = (
            [] if settings.gpus_only else [Notifier(sink, self._runs) for sink in _sinks(settings)]
        )
        self.collector = GuardCollector(settings, self._runs, self._gpus, self._notifiers)
        self._server = Server(listener, Routes(settings, self._runs, self.collector))
        self._stop = threading.Event()
        self._deliveries: list[threading.Thread] = []

    def __enter__(self) -> "Service":
        if not self._runs.refresh():
            log.info("no run in %s yet; waiting for one", self._runs.root)
        _spawn(partial(self._server.serve_forever, poll_interval=0.1))
        _spawn(partial(self._repeat, self._runs.refresh))
        _spawn(partial(self._repeat, self._gpus.poll))
        self._deliveries = [_spawn(partial(self._notify, notifier)) for notifier in self._notifiers]
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.socket.close()  # first, so that a successor can have the port
        self._runs.refresh()
        self._stop.set()
        deadline = time.monotonic() + _FAREWELL_SECONDS
        for thread in self._deliveries:
            thread.join(max(0.0, deadline - time.monotonic()))

    @property
    def seconds_since_scrape(self) -> float:
        return time.monotonic() - self._server.scraped

    def _repeat(self, task: Callable[[], object]) -> None:
        complaint = LogOnce()
        while not self._stop.is_set():
            try:
                task()
            except Exception as error:
                complaint.make(f"{task.__qualname__} failed: {error!r}. The daemon goes on.")
            self._stop.wait(POLL_SECONDS)

    def _notify(self, notifier: Notifier) -> None:
        self._repeat(notifier.poll)
        notifier.poll(final=True)


def _spawn(task: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=task, daemon=True)
    thread.start()
    return thread
