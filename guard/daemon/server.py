"""HTTP for `Routes`."""

import gzip
import math
import socket
import sys
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from fp8guard.daemon.log_once import LogOnce
from fp8guard.daemon.routes import Response, Routes, failure


class Server(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, routes: Routes) -> None:
        super().__init__(listener.getsockname()[:2], _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.routes, self.complaint = listener, routes, LogOnce()
        self.scraped = -math.inf  # when the last scrape that was answered began, by `time.monotonic`

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(error := sys.exc_info()[1], OSError):  # else the client went away
            self.complaint.make(f"a request failed: {error!r}")


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30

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
