"""The dashboards' queries as Grafana would send them, and a real Prometheus to send them to."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

import pytest
import yaml

from fp8guard.dashboards import bundle
from tests.support.daemons import Client, eventually

SCRAPE_SECONDS = 0.5


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("FP8GUARD_CI") == "1" else pytest.skip)(f"needs {what}")


def panels(dashboard):
    nested = (each for panel in dashboard["panels"] for each in (panel, *panel.get("panels", ())))
    return [panel for panel in nested if panel["type"] != "row"]


@dataclass(frozen=True)
class Query:
    place: str
    expr: str
    instant: bool = False
    labels: tuple[str, ...] = ()
    """The labels that its legend or its annotation shows."""


def queries(dashboard):
    """Those of the panels and of the Prometheus annotations."""

    def shown(*templates):
        return tuple(re.findall(r"\{\{(\w+)\}\}", " ".join(templates)))

    for panel in panels(dashboard):
        for target in panel["targets"]:
            place = f"{dashboard['uid']}/{panel['title']}/{target['refId']}"
            yield Query(place, target["expr"], target["instant"], shown(target.get("legendFormat", "")))
    for note in dashboard["annotations"]["list"]:
        if note["datasource"]["type"] == "prometheus":
            labels = (*shown(note["titleFormat"], note["textFormat"]), *note["tagKeys"].split(","))
            yield Query(f"{dashboard['uid']}/annotation/{note['name']}", note["expr"], labels=labels)


def interpolate(text, values):
    """An unknown variable is a KeyError."""
    return re.sub(r"\$\{?([A-Za-z_]+)\}?", lambda found: str(values[found[1]]), text)


class View:
    """One dashboard's time range and variables, as when it has just been opened."""

    def __init__(self, prometheus, dashboard, start, end, **chosen):
        self._prometheus, self._range = prometheus, {"start": start, "end": end}
        self.options = {}
        self._values = {
            "__range": f"{end - start:.0f}s",
            "__rate_interval": "5s",
            "__from": int(1000 * start),
            "__to": int(1000 * end),
        }
        for variable in dashboard["templating"]["list"]:
            if variable["type"] == "query":
                name = variable["name"]
                options = self.options[name] = self._options(variable)
                assert options, f"{dashboard['uid']}: ${name} has no values"
                self._values[name] = chosen.get(name) or variable.get("allValue") or options[0]

    def _options(self, variable):
        query = interpolate(variable["query"], self._values)
        if found := re.fullmatch(r"label_values\((.+), (\w+)\)", query):
            return self._prometheus.get(f"label/{found[2]}/values", **{"match[]": found[1]}, **self._range)
        series = self.ask(Query("", re.fullmatch(r"query_result\((.+)\)", query)[1], instant=True))
        lines = (",".join(f'{name}="{value}"' for name, value in labels.items()) for labels, _ in series)
        return [re.search(variable["regex"].strip("/"), f"{{{line}}} 1 1")[1] for line in lines]

    def ask(self, query):
        """The labels and the values of each series."""
        expr = interpolate(query.expr, self._values)
        if query.instant:
            data = self._prometheus.get("query", query=expr, time=self._range["end"])
        else:
            data = self._prometheus.get("query_range", query=expr, step=SCRAPE_SECONDS, **self._range)
        return [
            (each["metric"], [float(value) for _, value in each.get("values") or [each["value"]]])
            for each in data["result"]
        ]


class Prometheus(Client):
    def get(self, route, **parameters):
        status, text = self.request(f"api/v1/{route}?{urlencode(parameters)}")
        assert status == 200, (text, parameters)
        return json.loads(text)["data"]

    def wait_for(self, expr):
        return eventually(lambda: self.get("query", query=expr)["result"], seconds=90)


@contextlib.contextmanager
def prometheus(folder, *daemon_urls, longest_for=None):
    """Prometheus on loopback, with the exported configuration sped up. `longest_for` replaces each `for`."""
    require(shutil.which("prometheus"), "prometheus")
    bundle.export(folder, bundle.files([urlsplit(url).netloc for url in daemon_urls]))
    if longest_for:
        rules = folder / "prometheus/alerts.yml"
        rules.write_text(re.sub(r"for: \w+", f"for: {longest_for}", rules.read_text()))
    path, log = folder / "prometheus/prometheus.yml", folder / "prometheus.log"
    config = yaml.safe_load(path.read_text())
    config["global"] = {"scrape_interval": f"{1000 * SCRAPE_SECONDS:.0f}ms", "evaluation_interval": "1s"}
    path.write_text(yaml.safe_dump(config))
    flags = {"config.file": path, "storage.tsdb.path": folder / "data", "web.listen-address": "127.0.0.1:0"}
    command = ["prometheus", *(f"--{name}={value}" for name, value in flags.items())]
    with log.open("w") as stream, subprocess.Popen(command, stderr=stream) as process:
        try:
            eventually(lambda: process.poll() is not None or "Server is ready" in log.read_text(), seconds=90)
            assert process.poll() is None, log.read_text()
            address = re.search(r'msg="Listening on".*address=(\S+)', log.read_text())[1]
            yield Prometheus(f"http://{address}/")
        finally:
            process.kill()
