"""Post notices to a Slack-compatible incoming webhook."""

import html
import logging
import re
import urllib.parse
from collections.abc import Iterator, Sequence

import requests

from fp8guard.daemon.notices import Notice
from fp8guard.daemon.notifier import Refused
from fp8guard.daemon.watch import RunView
from fp8guard.dashboards.retries import with_retries
from fp8guard.errors import GuardError
from fp8guard.record.summary import printable

_TIMEOUT_SECONDS = 10.0
_MAX_STORIES = 3  # more notices than this get one line each
_MAX_LINES = 10
_MAX_LINE = 700


def _plain(text: str) -> str:
    """Slack reads <...> as links and mentions, and its imitators read @channel."""
    return html.escape(printable(text)[:_MAX_LINE], quote=False).replace("@", "@\u200b")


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
        # Its warning of a retry quotes the path, which is the webhook's secret.
        logging.getLogger("urllib3").setLevel(logging.ERROR)
        self._session = with_retries(requests.Session())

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
        body = {"text": "\n".join(map(_plain, lines)), "mrkdwn": False}
        try:
            reply = self._session.post(self._url, json=body, timeout=_TIMEOUT_SECONDS, allow_redirects=False)
        except (requests.RequestException, ValueError) as error:  # their texts can quote the URL
            raise GuardError(type(error).__name__) from None
        if reply.status_code >= 300:
            # Slack's body is a code such as `channel_is_archived`. Any other body might quote the URL.
            code = f" ({reply.text.strip()})" if re.fullmatch(r"[a-z_]{1,60}\s*", reply.text) else ""
            raise Refused(f"it answered HTTP {reply.status_code}{code}", reply.status_code)
        yield pending
