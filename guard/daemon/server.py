"""HTTP for `Routes`."""

import gzip
import ipaddress
import math
import re
import socket
import sys
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from fp8guard.daemon.log_once import LogOnce
from fp8guard.daemon.routes import Response, Routes, failure

_HOST = re.compile(r"(?:\[(?P<bracketed>[^\]]+)\]|(?P<plain>[^:]+))(?::\d*)?")
_FOREIGN_HOST = (
    "This daemon listens on loopback, so it answers only for the hosts localhost, 127.0.0.1 and [::1]. "
    "Use one of those in the URL, have your proxy send one as Host, or start the daemon with --host 0.0.0.0."
)


def _is_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name.lower().removesuffix(".") in ("localhost", socket.gethostname().lower())
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Server(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, routes: Routes) -> None:
        super().__init__(listener.getsockname()[:2], _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.routes, self.complaint = listener, routes, LogOnce()
        self.refusal = LogOnce()
        self.scraped = -math.inf  # when the last scrape that was answered began, by `time.monotonic`

    def is_own(self, host: str) -> bool:
        """A web page can point a name of its own at 127.0.0.1. The port is free, since tunnels change it."""
        if not _is_loopback(str(self.server_address[0])):
            return True
        found = _HOST.fullmatch(host.strip())
        return found is not None and _is_loopback(found["bracketed"] or found["plain"])

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(error := sys.exc_info()[1], OSError):  # else the client went away
            self.complaint.make(f"a request failed: {error!r}")


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        # A browser always names a host, so a request that names none is a script's.
        if all(map(self.server.is_own, self.headers.get_all("Host", []))):
            return True
        self.server.refusal.make(f"refused a request for another host. {_FOREIGN_HOST}")
        self._send(Response(f"{_FOREIGN_HOST}\n".encode(), "text/plain", HTTPStatus.FORBIDDEN))
        return False

    def do_GET(self) -> None:
        began = time.monotonic()
        is_scrape = "X-Prometheus-Scrape-Timeout-Seconds" in self.headers  # its relatives send this too
        try:
            response = self.server.routes.get(self.path)
        except Exception as error:
            message = f"cannot answer {self.path}: {error!r}"
            self.server.complaint.make(message)
            response = failure(self.path, HTTPStatus.SERVICE_UNAVAILABLE, message)
        self._send(response)
        if is_scrape:
            self.server.scraped = began

    def do_POST(self) -> None:
        text = b"This daemon is read-only. Use `fp8guard ctl` to command a run.\n"
        self._send(Response(text, "text/plain", HTTPStatus.METHOD_NOT_ALLOWED, {"Allow": "GET, HEAD"}))

    do_HEAD = do_GET
    do_PUT = do_PATCH = do_DELETE = do_POST

    def _send(self, response: Response) -> None:
        body, headers = response.body, dict(response.headers)
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            body, headers["Content-Encoding"] = gzip.compress(body, compresslevel=1), "gzip"
        self.send_response(response.status)
        headers |= {
            "Content-Type": response.type,
            "Content-Length": str(len(body)),
            "Cache-Control": "no-store",
            "X-Content-Type-Options": "nosniff",
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """A line for every scrape would bury the warnings."""
