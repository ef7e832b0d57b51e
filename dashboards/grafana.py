"""Grafana's HTTP API. The only module that imports `grafana_api`, and the only one that sees the token.

Each operation looks before it writes, so repeating one whose reply was lost makes no duplicate.
"""

import hashlib
import html
import os
import re
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import SplitResult, quote, urlencode, urlsplit

import requests

from fp8guard.dashboards.retries import with_retries

TOKEN_VARIABLE = "FP8GUARD_GRAFANA_TOKEN"
TIMEOUT_SECONDS = 10.0

_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_LONGEST_TAG = 100  # the width of Grafana's column
_ASSIGNED = ("id", "version")  # what Grafana adds to a dashboard that it stores
_REMEDIES = {
    401: f"Check that ${TOKEN_VARIABLE} holds a service account token that has not expired.",
    403: "The service account needs the Editor role, or Admin to write a data source.",
    404: "Check that the URL is Grafana's root.",
}

Json = dict[str, Any]


class GrafanaError(Exception):
    """The message names the cause and the remedy, and never holds the token."""

    def __init__(self, message: str, *, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Grafana:
    """Construction checks the URL, the token and the extra, and sends nothing.

    The `put_` methods return "created", "updated" or "unchanged".
    """

    def __init__(self, url: str, say: Callable[[str], None] | None = None) -> None:
        """`say` is for a person who waits, and tells of pauses that the server asks for."""
        parts = _split(url)
        self._token = _token()
        try:
            from grafana_api.grafana_api import GrafanaAPI
        except ImportError:
            raise GrafanaError("Grafana's API needs an extra: pip install 'fp8guard[grafana]'.") from None
        prefix = f"{parts.path.strip('/')}/".lstrip("/")
        self.url = f"{parts.scheme}://{parts.netloc}/{prefix}"
        self._api = GrafanaAPI(
            self._token,
            host=parts.netloc,
            url_path_prefix=prefix,
            protocol=parts.scheme,
            timeout=TIMEOUT_SECONDS,
        )
        # A redirect could take the token elsewhere, and turns a POST into a GET that seems to succeed.
        with_retries(self._api.s, say).max_redirects = 0
        # A proxy from the environment has no business with a local Grafana's token.
        self._api.s.trust_env = not (parts.scheme == "http" and parts.hostname in _LOOPBACK)

    def annotate(
        self, key: str, text: str, tags: Sequence[str], start: float, end: float | None = None
    ) -> None:
        """Create or update the one annotation of `key`. `text` is plain text; times are epoch seconds."""
        identity = "id:" + hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()[:20]
        body = {
            "text": html.escape(text),  # Grafana renders it as HTML
            "tags": [*(tag[:_LONGEST_TAG] for tag in tags), identity],
            "time": round(1000 * start),
            "timeEnd": round(1000 * max(start, end or start)),
        }
        search = "/annotations?" + urlencode({"tags": identity, "type": "annotation", "limit": 1})

        found = self._call("GET", search, kind=list)
        if found:
            self._call("PATCH", f"/annotations/{found[0]['id']}", body)
        else:
            self._call("POST", "/annotations", body)

    def put_folder(self, uid: str, title: str) -> str:
        """An existing folder keeps its title."""

        # Grafana checks permission first, so only an Admin is told that a folder does not exist.
        if self._find(f"/folders/{quote(uid, safe='')}", missing=(403, 404)) is not None:
            return "unchanged"
        try:
            self._call("POST", "/folders", {"uid": uid, "title": title})
        except GrafanaError as error:
            if error.status in (409, 412):
                remedy = "Give the service account Edit permission on it, or choose another with --folder."
                message = f"the folder {uid} exists, but this token may not see it. {remedy}"
                raise GrafanaError(message, status=error.status) from None
            raise
        return "created"

    def put_datasource(self, source: Json) -> str:
        path = f"/datasources/uid/{source['uid']}"

        old = self._find(path)
        if old is None:
            self._call("POST", "/datasources", source)
            return "created"
        # PUT replaces the whole record, so keep what an administrator has added, such as TLS settings.
        new = {**old, **source, "jsonData": {**source["jsonData"], **(old.get("jsonData") or {})}}
        if new == old:
            return "unchanged"
        self._call("PUT", path, new)
        return "updated"

    def put_dashboard(self, dashboard: Json, folder_uid: str) -> str:
        """Also returns "provisioned": Grafana reads that dashboard from a file, and refuses to change it."""

        old = self._find(f"/dashboards/uid/{dashboard['uid']}", missing=(403, 404))
        if old is not None:
            meta = old.get("meta", {})
            if meta.get("provisioned"):
                return "provisioned"
            stored = {k: v for k, v in old.get("dashboard", {}).items() if k not in _ASSIGNED}
            if stored == dashboard and meta.get("folderUid") == folder_uid:
                return "unchanged"
        body = {"dashboard": dashboard, "folderUid": folder_uid, "overwrite": True}
        self._call("POST", "/dashboards/db", {**body, "message": "fp8guard grafana push"})
        return "created" if old is None else "updated"

    def _find(self, path: str, missing: Sequence[int] = (404,)) -> Json | None:
        try:
            found: Json = self._call("GET", path)
        except GrafanaError as error:
            if error.status in missing:
                return None
            raise
        return found

    def _call(self, method: str, path: str, body: Json | None = None, kind: type = dict) -> Any:
        from grafana_api.grafana_api import GrafanaException

        request = f"{method} {self.url}api{path.partition('?')[0]}"
        try:
            reply = getattr(self._api, method)(path, json=body)
        except GrafanaException as error:
            status, said = error.status_code, error.response
            said = self._quoted(said.get("message", "") if isinstance(said, dict) else said)
            message = f"{request} was answered with {status}: {said}. {_REMEDIES.get(status, '')}".strip()
            raise GrafanaError(message, status=status) from None
        except requests.TooManyRedirects as error:
            location = error.response.headers["Location"] if error.response is not None else ""
            raise GrafanaError(
                f"{request} was redirected to {self._quoted(location.partition('?')[0])}. The token does not "
                "follow redirects: give the URL at which Grafana itself answers."
            ) from None
        except requests.exceptions.SSLError:
            raise GrafanaError(
                f"{request} failed in the TLS handshake. Check the URL's scheme, or name your certificate "
                "authority's file in $REQUESTS_CA_BUNDLE."
            ) from None
        except (ValueError, TypeError):  # grafana_api takes every reply for Grafana's own JSON
            reply = None
        except requests.RequestException as error:
            raise GrafanaError(
                f"{request} got no answer ({type(error).__name__}). Check that Grafana is running there.",
            ) from None
        if not isinstance(reply, kind):
            raise GrafanaError(f"{request} was not answered with Grafana's JSON. {_REMEDIES[404]}")
        return reply

    def _quoted(self, text: object) -> str:
        """A server's words on one short line. A proxy's error page may echo the request's headers."""
        return " ".join(str(text).replace(self._token, "[token]").split())[:200].rstrip(".")


def _split(url: str) -> SplitResult:
    """The messages do not quote the URL, which may hold a password."""
    try:
        parts = urlsplit(url.strip())
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or parts.query or parts.fragment:
        raise GrafanaError("Grafana's URL must be its root, such as http://127.0.0.1:3000.")
    if "@" in parts.netloc:
        raise GrafanaError(f"Grafana's URL must hold no user or password. Put a token in ${TOKEN_VARIABLE}.")
    return parts


def _token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token:
        raise GrafanaError(
            f"${TOKEN_VARIABLE} is not set. Give it the token of a Grafana service account with the Editor "
            "role (Administration > Users and access > Service accounts)."
        )
    if not re.fullmatch(r"[!-~]+", token):  # the HTTP library's own complaint would quote it
        raise GrafanaError(f"${TOKEN_VARIABLE} holds spaces or non-ASCII characters. Give the token alone.")
    return token
