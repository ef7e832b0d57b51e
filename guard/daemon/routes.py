"""What each URL answers. All of them only read."""

from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from weakref import WeakKeyDictionary

from prometheus_client import generate_latest
from prometheus_client.registry import Collector

from fp8guard.daemon.run_pages import RunPages
from fp8guard.daemon.settings import Settings
from fp8guard.daemon.watch import RunFollower, Runs, refresh
from fp8guard.incidents.reader import RunReader
from fp8guard.record.jsonfiles import Json, encode
from fp8guard.record.search import no_answer
from fp8guard.report import run as report
from fp8guard.report.run_list import message_page, runs_page

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_CACHE_SECONDS = 1.0
_RUN_ROUTES = ("", "data.json", "status.json")


@dataclass(frozen=True)
class Response:
    body: bytes
    type: str
    status: HTTPStatus = HTTPStatus.OK
    headers: dict[str, str] = field(default_factory=dict)


def _html(page: str, status: HTTPStatus = HTTPStatus.OK) -> Response:
    return Response(page.encode(errors="backslashreplace"), "text/html; charset=utf-8", status)


def _json(data: Json, status: HTTPStatus = HTTPStatus.OK) -> Response:
    return Response(encode(data), "application/json", status)


def failure(path: str, status: HTTPStatus, message: str) -> Response:
    is_json = urlsplit(path).path.endswith(".json")
    return _json({"error": message}, status) if is_json else _html(message_page(message), status)


class Routes:
    def __init__(self, settings: Settings, runs: Runs, collector: Collector) -> None:
        self._settings, self._runs, self._collector = settings, runs, collector
        self._pages: WeakKeyDictionary[RunFollower, RunPages[Response]] = WeakKeyDictionary()

    def get(self, target: str) -> Response:
        url = urlsplit(target)
        if url.path == "/metrics":
            return Response(generate_latest(self._collector), _METRICS_TYPE)
        if url.path == "/healthz":
            return Response(b"ok\n", "text/plain")
        route, watches = url.path.removeprefix("/"), self._runs.watches()
        if self._settings.gpus_only:
            status = HTTPStatus.NOT_FOUND if route else HTTPStatus.OK
            return failure(target, status, "This daemon watches only its node's GPUs. See /metrics.")
        if route.startswith("runs/"):
            name, slash, route = route.removeprefix("runs/").partition("/")
            watch = watches.get(unquote(name, errors="surrogateescape"))
            if watch and not slash:  # the page's links are relative
                location = quote(watch.name, safe="", errors="surrogateescape") + "/"
                return Response(b"", "text/plain", HTTPStatus.FOUND, {"Location": location})
        else:
            watch = next((watch for watch in watches.values() if watch.path == self._runs.root), None)
            # A run that holds others is listed with them, and keeps its JSON at the root.
            if (watch is None and route in _RUN_ROUTES) or (not route and len(watches) > 1):
                return self._folder(route)
        if watch is None or route not in _RUN_ROUTES:
            return failure(target, HTTPStatus.NOT_FOUND, "Nothing is here. Try / or /metrics.")
        return self._run(watch, route, url.query)

    def _folder(self, route: str) -> Response:
        runs = [
            {**look.health.to_json(), "place": watch.name}
            if (look := watch.look)
            else {
                "run": watch.name,
                "place": watch.name,
                "status": "unreadable",
                "message": watch.error or "",
            }
            for watch in self._runs.refresh()
        ]
        if route == "status.json":
            return _json({"runs": runs})
        if route == "data.json":
            return failure(
                route, HTTPStatus.SERVICE_UNAVAILABLE, f"{self._runs.root} is not a run directory."
            )
        return _html(runs_page(runs) if runs else message_page(f"No run in {self._runs.root} yet."))

    def _run(self, watch: RunFollower, route: str, query: str) -> Response:
        refresh([watch])
        if (look := watch.look) is None:
            return failure(route, HTTPStatus.SERVICE_UNAVAILABLE, watch.error or "")
        keep_seconds = 0.0 if route == "status.json" else _CACHE_SECONDS
        pages = self._pages.setdefault(watch, RunPages())
        page = pages.get((route, query), partial(_draw, look.reader, route, query), keep_seconds)
        return page or failure(route, HTTPStatus.SERVICE_UNAVAILABLE, no_answer(watch.path))


def _draw(reader: RunReader, route: str, query: str) -> Response:
    if route == "status.json":
        return _json(reader.health().to_json())
    if not route:
        return _html(report.page_html(reader, live=True))
    asked = dict(parse_qsl(query, errors="surrogateescape"))
    steps = {name: asked[name] for name in ("start", "stop") if name in asked}
    if not all(text.isascii() and text.isdigit() and len(text) < 15 for text in steps.values()):
        return failure(route, HTTPStatus.BAD_REQUEST, "start and stop must be step numbers.")
    start, stop = (int(steps[name]) if name in steps else None for name in ("start", "stop"))
    return _json(report.page_data(reader, start, stop, layer=asked.get("layer"), signal=asked.get("signal")))
