"""A local server that answers as Grafana's HTTP API is documented to. It is no Grafana.

    with fake_grafana() as grafana:   # .url, .annotations, .dashboards, .folders, .datasources, .requests
        grafana.faults["POST"] = [503, "lost"]

A fault is a status, a (status, body, headers) reply, or "lost": the request is carried out and the connection
drops before the reply.
"""

import contextlib
import json
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

from tests.support.daemons import local_server

TOKEN = "glsa_madeUpForTheseTests_0123"


def _refusal(status, message, **more):
    return status, {"message": message, **more}


class FakeGrafana:
    def __init__(self, prefix):
        self.prefix, self.admin = prefix, True
        self.annotations, self.requests = [], []
        self.dashboards, self.folders, self.datasources, self.faults = {}, {}, {}, {}

    def writes(self):
        return [request for request in self.requests if request[0] != "GET"]

    def answer(self, method, target, token, body):
        url = urlsplit(target)
        if token != f"Bearer {TOKEN}":
            return _refusal(401, "Invalid API key")
        if not url.path.startswith(f"{self.prefix}/api/"):
            return _refusal(404, "Not found")
        match method, url.path.removeprefix(f"{self.prefix}/api/").split("/"):
            case _, ["annotations", *rest]:
                return self._annotations(method, rest, parse_qs(url.query), body)
            case "GET", ["folders", uid] if uid in self.folders:
                return 200, self.folders[uid]
            case "GET", ["folders", _] if not self.admin:  # permission is checked before existence
                return _refusal(403, "You'll need additional permissions to perform this action.")
            case "POST", ["folders"]:
                if body["uid"] in self.folders:
                    return _refusal(409, "a folder with the same uid already exists")
                self.folders[body["uid"]] = {"id": len(self.folders) + 1, "version": 1, **body}
                return 200, self.folders[body["uid"]]
            case "GET", ["dashboards", "uid", uid] if uid in self.dashboards:
                return 200, self.dashboards[uid]
            case "POST", ["dashboards", "db"]:
                return self._save_dashboard(body)
            case _, ["datasources", *rest]:
                return self._datasources(method, rest, body)
        return _refusal(404, "Not found")

    def _annotations(self, method, rest, query, body):
        if method == "GET":
            found = [each for each in self.annotations if set(query.get("tags", ())) <= set(each["tags"])]
            return 200, found[::-1][: int(query.get("limit", [100])[0])]
        if not all(isinstance(body.get(key, 0), int) for key in ("time", "timeEnd")):
            return _refusal(400, "bad request data")
        if method == "POST":
            if not body.get("text"):
                return _refusal(400, "Failed to save annotation")
            self.annotations.append({"id": len(self.annotations) + 1, "tags": [], **body})
            return 200, {"id": len(self.annotations), "message": "Annotation added"}
        self.annotations[int(rest[0]) - 1].update(body)
        return 200, {"message": "Annotation patched"}

    def _save_dashboard(self, body):
        dashboard, folder = body["dashboard"], body.get("folderUid", "")
        uid = dashboard["uid"]
        old = self.dashboards.get(uid)
        if len(uid) > 40 or not dashboard.get("title") or (folder and folder not in self.folders):
            return _refusal(400, "bad request data")
        if dashboard.get("id") and not old:
            return _refusal(404, "Dashboard not found", status="not-found")
        if old and old["meta"]["provisioned"]:
            return _refusal(400, "Cannot save provisioned dashboard")
        if old and not body.get("overwrite"):
            return _refusal(412, "The dashboard has been changed by someone else", status="version-mismatch")
        assigned = {
            "id": old["dashboard"]["id"] if old else len(self.dashboards) + 1,
            "version": old["dashboard"]["version"] + 1 if old else 1,
        }
        meta = {"folderUid": folder, "provisioned": False}
        self.dashboards[uid] = {"dashboard": {**dashboard, **assigned}, "meta": meta}
        return 200, {**assigned, "uid": uid, "url": f"/d/{uid}/slug", "slug": "slug", "status": "success"}

    def _datasources(self, method, rest, body):
        if method == "GET":
            known = self.datasources.get(rest[-1])
            return (200, known) if known else _refusal(404, "Data source not found")
        if not self.admin:
            return _refusal(403, "You'll need additional permissions to perform this action.")
        if method == "POST" and body["uid"] in self.datasources:
            return _refusal(409, "data source with the same name already exists")
        self.datasources[body["uid"]] = saved = {"id": 1, "orgId": 1, "readOnly": False, **body}
        return 200, {"datasource": saved, "id": 1, "message": "Datasource saved", "name": body["name"]}


@contextlib.contextmanager
def fake_grafana(prefix=""):
    grafana = FakeGrafana(prefix)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            grafana.requests.append((self.command, self.path))
            faults = grafana.faults.get(self.command)
            fault = faults.pop(0) if faults else None
            if isinstance(fault, int):
                fault = (*_refusal(fault, "injected"), {})
            status, reply, headers = (
                fault
                if isinstance(fault, tuple)
                else (*grafana.answer(self.command, self.path, self.headers["Authorization"], body), {})
            )
            if fault != "lost":
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

        do_POST = do_PUT = do_PATCH = do_GET

        def log_message(self, *_):
            pass

    with local_server(Handler) as server:
        grafana.url = f"http://127.0.0.1:{server.server_port}{prefix}"
        yield grafana
