"""Real daemons on loopback, in this process or in one of their own, and a webhook for them to call."""

import contextlib
import json
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from fp8guard.daemon.listener import listen, url_of
from fp8guard.daemon.service import Service
from fp8guard.daemon.settings import Settings

ROOT = Path(__file__).parents[2]


def eventually(condition, seconds=30.0):
    """Return the first true result of `condition`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        ]

    def find(self, name, **labels):
        return [
            s for s in self.samples if s.name == f"fp8guard_{name}" and labels.items() <= s.labels.items()
        ]

    def value(self, name, **labels):
        """The value of the one sample that matches, or None if none does."""
        found = self.find(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None


class Client:
    def __init__(self, url):
        self.url = url
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def request(self, path, method="GET", headers=None):
        """Return the status and the text."""
        try:
            response = self._opener.open(
                urllib.request.Request(self.url + path, method=method, headers=headers or {}), timeout=60
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def scrape(self):
        status, text = self.request("metrics")
        assert status == 200, text
        return Scrape(text)


@contextlib.contextmanager
def serving(root, **settings):
    """A daemon on threads of this process."""
    with listen("127.0.0.1", 0) as listener, Service(Settings(root=root, **settings), listener) as service:
        client = Client(url_of(listener))
        client.collector = service.collector
        yield client


@contextlib.contextmanager
def serve_process(root, *options, env=None):
    """`fp8guard serve`, killed at the end. The client's `process` has its stderr."""
    command = [sys.executable, "-m", "fp8guard", "serve", str(root), "--port", "0", *options]
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("serving"), process.stderr.read()
            client = Client(next(word for word in line.split() if word.startswith("http://")))
            client.process = process
            yield client
        finally:
            process.kill()


@contextlib.contextmanager
def script(code, *arguments, **options):
    """Run Python that can import `tests.support`, with its stdout piped, and kill it at the end."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def local_server(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def webhook():
    """A Slack-like receiver. It answers with its `status`, and keeps the texts it accepted in `messages`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            text = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"]
            status, server.requests = server.status, server.requests + 1
            if status == 200:
                server.messages.append(text)
            self.send_response(status)
            self.send_header("Location", "/moved")
            if server.retry_after:
                self.send_header("Retry-After", server.retry_after)
            self.end_headers()
            self.wfile.write(server.body)

        def log_message(self, *_):
            pass

    with local_server(Handler) as server:
        server.status, server.messages = 200, []
        server.requests, server.retry_after, server.body = 0, None, b""
        server.url = f"http://127.0.0.1:{server.server_port}/services/SECRET"
        yield server
