"""`fp8guard grafana export`, and whether the files that it writes fit together."""

import json
import os
import shutil
import stat
import subprocess
from pathlib import PurePosixPath

import pytest
import yaml

from fp8guard.cli.main import main
from fp8guard.daemon.catalogue import PEAK_SECONDS
from fp8guard.daemon.settings import DEFAULT_PORT
from fp8guard.dashboards import bundle
from tests.support.monitoring import require


def export(folder, *options):
    return main(["grafana", "export", str(folder), *options])


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def load(path):
    return yaml.safe_load(path.read_text())


def on_host(folder, service, path):
    """The exported file that a container sees at `path`."""
    mounts = (volume.split(":")[:2] for volume in service["volumes"])
    source, target = next(mount for mount in mounts if PurePosixPath(path).is_relative_to(mount[1]))
    return folder / source / PurePosixPath(path).relative_to(target)


def test_the_default_export_is_the_shipped_folder_and_scrapes_the_default_daemon(tmp_path, capsys):
    assert export(tmp_path / "a/b", "--json") == 0
    assert contents(tmp_path / "a/b") == contents(bundle.DEPLOY)
    assert sorted(json.loads(capsys.readouterr().out)["files"]) == sorted(map(str, contents(bundle.DEPLOY)))
    job = load(tmp_path / "a/b/prometheus/prometheus.yml")["scrape_configs"][0]
    assert job["static_configs"] == [{"targets": [f"127.0.0.1:{DEFAULT_PORT}"]}]


@pytest.mark.parametrize(("prometheus_port", "grafana_port"), [(9090, 3000), (3000, 9090), (19090, 13000)])
def test_the_files_fit_together_on_loopback(tmp_path, prometheus_port, grafana_port):
    targets = ["127.0.0.1:9090", "[::1]:9489", "node-2.invalid:9488"]
    options = [f"--prometheus-port={prometheus_port}", f"--grafana-port={grafana_port}"]
    assert export(tmp_path, *options, *(f"--target={target}" for target in targets)) == 0
    services = load(tmp_path / "compose.yaml")["services"]
    assert all(each["network_mode"] == "host" and "ports" not in each for each in services.values())

    flags = dict(flag.split("=") for flag in services["prometheus"]["command"])
    assert flags["--web.listen-address"] == f"127.0.0.1:{prometheus_port}"
    config = load(on_host(tmp_path, services["prometheus"], flags["--config.file"]))
    assert config["scrape_configs"][0]["static_configs"] == [{"targets": targets}]
    interval = config["global"]["scrape_interval"]
    assert 2 * int(interval.removesuffix("s")) <= PEAK_SECONDS

    grafana, settings = services["grafana"], services["grafana"]["environment"]
    assert (settings["GF_SERVER_HTTP_ADDR"], settings["GF_SERVER_HTTP_PORT"]) == (
        "127.0.0.1",
        str(grafana_port),
    )
    (source,) = load(on_host(tmp_path, grafana, "/etc/grafana/provisioning/datasources/fp8guard.yaml"))[
        "datasources"
    ]
    assert source["url"] == f"http://{flags['--web.listen-address']}"
    assert source["jsonData"]["timeInterval"] == interval
    (provider,) = load(on_host(tmp_path, grafana, "/etc/grafana/provisioning/dashboards/fp8guard.yaml"))[
        "providers"
    ]
    assert provider["folderUid"] == bundle.FOLDER_UID
    assert len(list(on_host(tmp_path, grafana, provider["options"]["path"]).glob("*.json"))) == 5
    assert on_host(tmp_path, grafana, settings["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]).is_file()


def test_promtool_accepts_the_configuration(tmp_path):
    require(shutil.which("promtool"), "promtool")
    export(tmp_path, "--target", "[::1]:9488")
    command = ["promtool", "check", "config", tmp_path / "prometheus/prometheus.yml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_can_link_to_the_teams_copy_of_the_runbook(tmp_path):
    assert export(tmp_path, "--runbook-url", "https://git.invalid/runbook.md") == 0
    for rule in (
        rule for group in load(tmp_path / "prometheus/alerts.yml")["groups"] for rule in group["rules"]
    ):
        assert rule["annotations"]["runbook_url"] == f"https://git.invalid/runbook.md#{rule['alert'].lower()}"


def test_an_edited_file_is_replaced_only_by_force(tmp_path, capsys):
    assert (export(tmp_path), export(tmp_path)) == (0, 0)
    (tmp_path / "prometheus/alerts.yml").write_text("groups: []")
    (tmp_path / "compose.yaml").unlink()
    edited = contents(tmp_path)
    assert export(tmp_path) == 2
    assert "alerts.yml" in capsys.readouterr().err
    assert contents(tmp_path) == edited
    assert export(tmp_path, "--force") == 0
    assert contents(tmp_path) == contents(bundle.DEPLOY)


def test_the_containers_users_can_read_it_under_a_strict_umask(tmp_path):
    before = os.umask(0o077)
    try:
        export(tmp_path / "out")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o644, 0o755}


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("--target=http://127.0.0.1:9488/metrics", "HOST:PORT"),
        ("--target=node", "HOST:PORT"),
        ("--target=node:99999", "99999"),
        ("--runbook-url=docs/runbook.md", "runbook's URL"),
        ("--grafana-port=0", "port 0"),
        ("--grafana-port=9090", "cannot share"),
    ],
)
def test_bad_addresses_write_nothing(tmp_path, capsys, option, said):
    assert export(tmp_path / "out", option) == 2
    assert said in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_file_in_the_way_is_named(tmp_path, capsys):
    (tmp_path / "prometheus").write_text("a program")
    assert export(tmp_path, "--force") == 2
    assert "prometheus is not a directory" in capsys.readouterr().err
    assert len(contents(tmp_path)) == 1
