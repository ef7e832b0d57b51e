"""The process that `process.start` launches: a daemon whose life follows its trainer's."""

import contextlib
import dataclasses
import logging
import os
import select
import socket
import sys
import threading
import time
from pathlib import Path

from fp8guard.daemon.log_once import log
from fp8guard.daemon.process import LAST_SCRAPE_SECONDS, LINGERING, WARNING, ends_with_the_job, port_request
from fp8guard.daemon.service import Service, stop_on_signals
from fp8guard.daemon.settings import GRAFANA_VARIABLE, WEBHOOK_VARIABLE, Settings
from fp8guard.errors import GuardError
from fp8guard.record import directory
from fp8guard.record.state import read_state
from fp8guard.record.worker import Worker

LINGER_SECONDS = 45.0  # three scrapes, so that Prometheus learns how the run ended
_SCRAPED_SECONDS = 90.0
_CHECK_SECONDS = 0.1


def main(run_dir: Path, descriptor: int, trainer: int) -> None:
    os.nice(5)
    logging.basicConfig(format=f"{WARNING}%(message)s")
    stop = stop_on_signals()
    listener = socket.socket(fileno=descriptor)
    webhook, grafana = os.environ.get(WEBHOOK_VARIABLE), os.environ.get(GRAFANA_VARIABLE)
    settings = Settings(root=run_dir, webhook_url=webhook, grafana_url=grafana)
    try:
        service = Service(settings, listener)
    except GuardError as error:
        log.warning("notifications are off: %s", error)
        service = Service(dataclasses.replace(settings, webhook_url=None, grafana_url=None), listener)
    with service:
        died = _trainer_died(trainer, stop)
        if not died and service.seconds_since_scrape > _SCRAPED_SECONDS:
            return
        if not died:
            if ends_with_the_job(trainer):
                _await_scrape(service, stop)
            with contextlib.suppress(OSError):
                os.write(1, f"{LINGERING}\n".encode())
        _linger(run_dir, trainer, port_request(listener.getsockname()[1]), stop)


def _trainer_died(trainer: int, stop: threading.Event) -> bool:
    """Wait. A trainer that closes says so on stdin; the pipe's end proves nothing, as workers inherit it."""
    while not stop.is_set():
        died = os.getppid() != trainer
        if select.select([0], [], [], 0)[0] and os.read(0, 1):
            return False
        if died:
            return True
        stop.wait(_CHECK_SECONDS)
    return False


def _await_scrape(service: Service, stop: threading.Event) -> None:
    """Or Prometheus would last have seen a live run, and would alert that it has vanished."""
    closed = time.monotonic()
    while not stop.wait(_CHECK_SECONDS):
        if time.monotonic() - closed > min(service.seconds_since_scrape, LAST_SCRAPE_SECONDS):
            return


def _linger(run_dir: Path, trainer: int, request: Path, stop: threading.Event) -> None:
    deadline, succeeded = time.monotonic() + LINGER_SECONDS, threading.Event()

    def check_run() -> None:
        with contextlib.suppress(OSError):
            if read_state(run_dir / directory.STATE).get("pid") != trainer:
                succeeded.set()

    checker = Worker(check_run, "fp8guard-linger")  # a stalled directory must not keep the port taken
    while time.monotonic() < deadline and not stop.wait(_CHECK_SECONDS):
        checker.run(_CHECK_SECONDS)
        if request.exists() or succeeded.is_set():
            return  # another trainer wants the port or has the run, or the directory is gone


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
