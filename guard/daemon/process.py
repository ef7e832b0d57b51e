"""Start the daemon beside a trainer, for `attach(port=...)`. This is the trainer's half, and it is light."""

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from pathlib import Path

from fp8guard.daemon.listener import listen, url_of
from fp8guard.daemon.settings import default_host
from fp8guard.errors import GuardError

WARNING = "warning: "
LINGERING = "lingering"
_HANDOVER_SECONDS = 1.5
_CLOSE_SECONDS = 10.0
LAST_SCRAPE_SECONDS = 35.0  # a little over the longest scrape interval that keeps the peaks


def ends_with_the_job(trainer: int) -> bool:
    """Slurm, Kubernetes and a container's first process take the daemon with them when they end."""
    return trainer == 1 or "SLURM_JOB_ID" in os.environ or "KUBERNETES_SERVICE_HOST" in os.environ


def port_request(port: int) -> Path:
    """While this file exists, a daemon that has outlived its trainer gives up `port`."""
    return Path(tempfile.gettempdir(), f"fp8guard-{os.getuid()}-wants-port-{port}")


def _take_port(port: int) -> socket.socket:
    with contextlib.suppress(GuardError):
        return listen(default_host(), port)
    request = port_request(port)
    with contextlib.suppress(OSError):
        request.touch(exist_ok=False)
    try:
        return listen(default_host(), port, _HANDOVER_SECONDS)
    finally:
        with contextlib.suppress(OSError):
            request.unlink()


class Daemon:
    """A handle on the daemon's process. `url` and `pid` are None if it could not be started."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.url: str | None = None
        self._warn, self._owner = warn, os.getpid()
        self._process: subprocess.Popen[bytes] | None = None
        self._closing = False
        self._released = threading.Event()  # the daemon has ended, or will by itself

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def _launch(self, run_dir: str | os.PathLike[str], listener: socket.socket) -> None:
        arguments = [os.path.abspath(run_dir), str(listener.fileno()), str(self._owner)]
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-m", "fp8guard.daemon.companion", *arguments],
            pass_fds=[listener.fileno()],
            bufsize=0,
            stdin=subprocess.PIPE,
            # Not the trainer's own: whoever reads those would wait for the daemon too.
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # so that it lives to report a trainer whose process group is killed
        )
        self.url = url_of(listener)
        threading.Thread(
            target=self._listen, args=[self._process], name="fp8guard-daemon", daemon=True
        ).start()
        atexit.register(self.close)

    def _listen(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout is not None
        last = ""
        with process.stdout:
            for raw in process.stdout:
                line = raw.decode(errors="replace").rstrip()
                if line.startswith(WARNING):
                    self._say(f"daemon: {line.removeprefix(WARNING)}")
                elif line == LINGERING:
                    self._released.set()
                else:
                    last = line or last
        code = process.wait()
        self._released.set()
        if not self._closing:
            self._say(
                f"the daemon at {self.url} has ended ({last or f'exit code {code}'}). Training goes on; "
                "`fp8guard serve` on the run directory brings it back."
            )

    def _say(self, message: str) -> None:
        with contextlib.suppress(Exception):  # even where warnings are errors
            self._warn(message)

    def close(self) -> None:
        """Let the daemon send its last notifications, and end it. Safe to repeat.

        One that Prometheus is scraping stays a little longer, to show how the run ended. This waits for
        the next scrape only where the daemon would otherwise be killed before it.
        """
        process = self._process
        if process is None or process.stdin is None or self._closing or os.getpid() != self._owner:
            return
        self._closing = True
        atexit.unregister(self.close)
        with contextlib.suppress(OSError), process.stdin:
            if process.poll() is None:
                process.stdin.write(b"\n")
        if not self._released.wait(_CLOSE_SECONDS + LAST_SCRAPE_SECONDS * ends_with_the_job(self._owner)):
            process.kill()


def start(
    run_dir: str | os.PathLike[str], port: int, *, warn: Callable[[str], None] = warnings.warn
) -> Daemon:
    """Start a daemon for `run_dir` and return at once; requests wait until it is up. Port 0 picks one.

    A port in use, or a daemon that dies, costs one call of `warn`. The daemon ends with `close`, with this
    process, or shortly after this process is killed. It takes its address and sinks from the environment.
    """
    daemon = Daemon(warn)
    try:
        with _take_port(port) as listener:
            daemon._launch(run_dir, listener)
    except (GuardError, OSError) as error:
        daemon._say(f"training goes on without the daemon: {error}")
    return daemon
