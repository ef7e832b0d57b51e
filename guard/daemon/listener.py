"""The daemon's socket. It is bound first, so that a bad address is an error before anything starts."""

import errno
import socket
import time

from fp8guard.errors import GuardError


def listen(host: str, port: int, patience: float = 0.0) -> socket.socket:
    """Bind, waiting up to `patience` seconds for a port that is in use."""
    if not 0 <= port <= 65535:
        raise GuardError(f"port {port} does not exist. Choose one from 1 to 65535, or 0 for any free one.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    deadline = time.monotonic() + patience
    while True:
        try:
            return socket.create_server((host, port), family=family)
        except (OSError, TypeError) as error:
            if getattr(error, "errno", None) != errno.EADDRINUSE:
                raise GuardError(
                    f"cannot listen on {host} port {port}: {error}. Check the address."
                ) from error
            if time.monotonic() >= deadline:
                raise GuardError(f"port {port} on {host} is in use. Choose another port.") from error
            time.sleep(0.05)


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
