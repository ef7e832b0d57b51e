"""Post notices to a Slack-compatible incoming webhook."""

import contextlib
import html
import http.client
import json
import re
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Sequence
from typing import Any

from fp8guard.daemon.notices import Notice
from fp8guard.daemon.refusal import Refusal
from fp8guard.daemon.watch import RunView
from fp8guard.errors import GuardError
from fp8guard.record.summary import printable

_TIMEOUT_SECONDS = 10.0
_MAX_STORIES = 3  # more notices than this get one line each
_MAX_LINES = 10
_MAX_LINE = 700


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow with a GET and no message, and report success."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def _plain(text: str) -> str:
    """Slack reads <...> as links and mentions, and its imitators read @channel."""
    return html.escape(printable(text)[:_MAX_LINE], quote=False).replace("@", "@\u200b")


def _refusal(error: urllib.error.HTTPError) -> Refusal:
    """Slack's body is a code such as `channel_is_archived`. Any other body might quote the URL."""
    body = b""
    with error, contextlib.suppress(OSError, http.client.HTTPException):
        body = error.read(100).strip()
    code = f" ({body.decode()})" if re.fullmatch(rb"[a-z_]{1,60}", body) else ""
    return Refusal(f"it answered HTTP {error.code}{code}", error.code, error.headers.get("Retry-After"))


class Webhook:
    """Everything pending for a run goes in one message, so that a storm cannot flood the channel."""

    name = "webhook"
    pause_seconds = 5.0
    history_seconds = 86400.0

    def __init__(self, url: str) -> None:
        try:
            parts = urllib.parse.urlsplit(url)
            valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            valid = False
        if not valid or not url.isprintable() or " " in url:
            raise GuardError("the webhook URL is not an http(s) address. Copy it again, with its https://.")
        self._url = url
        self._opener = urllib.request.build_opener(_NoRedirects)

    def version(self, notice: Notice) -> str:
        return notice.stage

    def deliver(self, look: RunView, pending: Sequence[Notice]) -> Iterator[Sequence[Notice]]:
        health = look.health
        lines = [f"fp8guard: {health.run}: {health.title.lower()}"]
        if look.alive and all(notice.summary != health.message for notice in pending):
            lines += [concern.text for concern in health.concerns]
        if (left_out := len(pending) - _MAX_LINES) > 0:
            lines.append(f"{left_out} earlier notices are left out; see `fp8guard explain`.")
        for notice in pending[-_MAX_LINES:]:
            lines += (
                ["", *notice.story(look).split("\n")] if len(pending) <= _MAX_STORIES else [notice.summary]
            )
        body = json.dumps({"text": "\n".join(map(_plain, lines)), "mrkdwn": False}).encode()
        request = urllib.request.Request(self._url, body, {"Content-Type": "application/json"})
        try:
            self._opener.open(request, timeout=_TIMEOUT_SECONDS).close()
        except urllib.error.HTTPError as error:
            raise _refusal(error) from None
        except OSError as error:
            raise GuardError(str(getattr(error, "reason", error))) from None
        except (http.client.HTTPException, ValueError) as error:  # their texts can quote the URL
            raise GuardError(type(error).__name__) from None
        yield pending
