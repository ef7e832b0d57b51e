"""The dashboards, alerts and provisioning files that ship in `deploy/`, and their export to a folder."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

DEPLOY = Path(__file__).with_name("deploy")
FOLDER_UID = "fp8guard"
# The addresses that the shipped files hold.
TARGET, PROMETHEUS_PORT, GRAFANA_PORT = "127.0.0.1:9488", 9090, 3000

_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+):([0-9]{1,5})")
_PAGE = re.compile(r"https?://[\w.~:/?&=%+@-]+")  # nothing that YAML or an alert's template would read
_ALERTS, _RUNBOOK = Path("prometheus/alerts.yml"), re.compile(r"( +)runbook: \S+(#\w+)")


class ExportError(Exception):
    """The message names the cause and the remedy."""


def dashboards(datasource_uid: str | None = None) -> list[dict[str, Any]]:
    """Without `datasource_uid`, Grafana picks one of its Prometheus data sources."""
    found = [json.loads(path.read_bytes()) for path in sorted(DEPLOY.glob("grafana/dashboards/*/*.json"))]
    for dashboard in found if datasource_uid else ():
        chooser = next(each for each in dashboard["templating"]["list"] if each["type"] == "datasource")
        chooser["current"] = {"text": datasource_uid, "value": datasource_uid}
    return found


def datasource(url: str) -> dict[str, Any]:
    """The provisioned data source, pointed at `url`."""
    provisioned = yaml.safe_load((DEPLOY / "grafana/provisioning/datasources/fp8guard.yaml").read_bytes())
    return {**provisioned["datasources"][0], "url": url}


def files(
    targets: Sequence[str] = (TARGET,),
    prometheus_port: int = PROMETHEUS_PORT,
    grafana_port: int = GRAFANA_PORT,
    runbook_url: str | None = None,
) -> dict[Path, str]:
    """The text of every file of `deploy/`, by relative path, with these addresses."""
    for target in targets:
        if not (match := _ADDRESS.fullmatch(target)):
            raise ExportError(f"a target is a daemon's HOST:PORT, such as {TARGET}, not {target!r}.")
        _check_port(int(match[2]))
    _check_port(prometheus_port)
    _check_port(grafana_port)
    if prometheus_port == grafana_port:
        raise ExportError(f"Prometheus and Grafana cannot share port {grafana_port}. Choose another for one.")
    if runbook_url is not None and not _PAGE.fullmatch(runbook_url):
        raise ExportError(f"the runbook's URL is that of your copy of docs/runbook.md, not {runbook_url!r}.")
    changes = {
        json.dumps([TARGET]): json.dumps(list(dict.fromkeys(targets))),
        f"127.0.0.1:{PROMETHEUS_PORT}": f"127.0.0.1:{prometheus_port}",
        f"127.0.0.1:{GRAFANA_PORT}": f"127.0.0.1:{grafana_port}",
        f'PORT: "{GRAFANA_PORT}"': f'PORT: "{grafana_port}"',
    }
    addresses = re.compile("|".join(map(re.escape, changes)))  # in one pass, so that ports can trade places
    texts = {
        path.relative_to(DEPLOY): addresses.sub(lambda found: changes[found[0]], path.read_text("utf-8"))
        for path in sorted(DEPLOY.rglob("*"))
        if path.is_file()
    }
    if runbook_url:
        texts[_ALERTS] = _RUNBOOK.sub(rf"\g<0>\n\1runbook_url: {runbook_url}\2", texts[_ALERTS])
    return texts


def export(folder: Path, texts: Mapping[Path, str], *, force: bool = False) -> None:
    """Without `force`, write nothing if that would replace a file that differs."""
    for name in texts:
        for parent in name.parents:
            if (folder / parent).exists() and not (folder / parent).is_dir():
                raise ExportError(f"{folder / parent} is not a directory. Choose another folder.")
    stale = {folder / name: text.encode() for name, text in texts.items()}
    stale = {path: data for path, data in stale.items() if not path.exists() or path.read_bytes() != data}
    if not force and (kept := [str(path) for path in stale if path.exists()]):
        raise ExportError(
            f"these files exist and differ, so nothing was written: {', '.join(kept)}. "
            "Choose another folder, or replace them with --force."
        )
    for path, data in stale.items():
        # The containers run as other users, who must be able to read these whatever the umask.
        for parent in reversed(path.relative_to(folder).parents):
            if not (folder / parent).exists():
                (folder / parent).mkdir(parents=True)
                (folder / parent).chmod(0o755)
        is_new = not path.exists()
        path.write_bytes(data)
        if is_new:
            path.chmod(0o644)


def _check_port(port: int) -> None:
    if not 0 < port < 65536:
        raise ExportError(f"port {port} does not exist. Choose one from 1 to 65535.")
