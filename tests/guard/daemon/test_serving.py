"""Routes, the `serve` command, and the daemon that runs beside a trainer."""

import json
import os
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import closing
from urllib.parse import quote, urlsplit

import pytest

from fp8guard.cli.main import main
from fp8guard.daemon import companion
from fp8guard.daemon.listener import listen
from fp8guard.daemon.process import start
from fp8guard.daemon.server import Server
from tests.support.daemons import Client, eventually, script, serve_process, serving, webhook
from tests.support.runs import SyntheticRun, build_run


def port_is_free(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def test_one_run_is_served_at_the_root_and_only_read(tmp_path):
    with serving(build_run(tmp_path)) as daemon:
        status, page = daemon.request("")
        assert (status, "data.json" in page) == (200, True)
        status, data = daemon.request("data.json")
        assert status == 200
        assert json.loads(data, parse_constant=pytest.fail)
        assert daemon.request("data.json?start=50&stop=70")[1] != data
        assert daemon.request("data.json?start=x")[0] == 400
        assert json.loads(daemon.request("status.json")[1])["status"] == "finished"
        assert daemon.request("healthz", "HEAD") == (200, "")
        assert {daemon.request("metrics", method)[0] for method in ("POST", "PUT", "DELETE")} == {405}
        assert {daemon.request(path)[0] for path in ("events.jsonl", "runs/absent/", "runs/../run.json")} == {
            404
        }


def test_on_loopback_only_a_request_for_a_loopback_host_is_answered(tmp_path):
    own = ("localhost", "LOCALHOST:8000", "127.0.0.1:1", "[::1]:9488", "[::1]")
    foreign = (
        "example.test",
        "localhost.example.test:9488",
        "127.0.0.1.example.test",
        "a@localhost",
        "[",
        "",
    )
    with serving(build_run(tmp_path, steps=5)) as daemon:
        assert {daemon.request("metrics", headers={"Host": host})[0] for host in own} == {200}
        for host in foreign:
            status, text = daemon.request("status.json", headers={"Host": host})
            assert status == 403 and "localhost, 127.0.0.1 and [::1]" in text, host
    with Server(listen("127.0.0.1", 0), None) as public:
        public.server_address = ("0.0.0.0", 9488)
        assert public.is_own("node7.example.test:9488")


def test_a_folder_lists_its_runs(tmp_path):
    name = "sweep/<b>lr=1e-3 #1"
    build_run(tmp_path / name, steps=5)
    with SyntheticRun(tmp_path / "live") as run, serving(tmp_path) as daemon:
        run.fault("nan")
        page = daemon.request("")[1]
        link = f"runs/{quote(name, safe='')}/"
        assert page.index('href="runs/live/"') < page.index(f'href="{link}"')
        assert "<b>" not in page
        assert json.loads(daemon.request(f"{link}status.json")[1])["run"] == name
        assert daemon.request("runs/live")[0] == 200
        assert len(json.loads(daemon.request("status.json")[1])["runs"]) == 2


def test_serve_binds_loopback_survives_a_newer_run_and_ends_cleanly(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 2}')
    with serve_process(tmp_path) as daemon:
        assert urlsplit(daemon.url).hostname == "127.0.0.1"
        assert "Upgrade fp8guard" in daemon.request("")[1]
        daemon.process.terminate()
        assert daemon.process.wait() == 0
        assert "newer format 2" in daemon.process.stderr.read()


def test_serve_names_what_is_wrong(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, message in [
            ([tmp_path / "absent"], "does not exist"),
            ([tmp_path, "--port", taken.getsockname()[1]], "is in use"),
            ([tmp_path, "--port", 70000], "port 70000"),
            ([tmp_path, "--max-layers", -1], "--max-layers"),
            ([tmp_path, "--stall-seconds", "nan"], "--stall-seconds"),
            ([tmp_path, "--port", 0, "--webhook-url", "slack"], "webhook URL"),
        ]:
            assert main(["serve", *map(str, options)]) == 2
            assert message in capsys.readouterr().err


def test_the_systemd_unit_runs_this_command_and_holds_no_secret(tmp_path, capsys):
    options = ["--gpus-only", "--webhook-url", "http://127.0.0.1/SECRET", "--systemd-unit"]
    assert main(["serve", "/srv/my runs/100%", *options]) == 0
    unit = capsys.readouterr().out
    assert 'serve "/srv/my runs/100%%" --host=127.0.0.1' in unit
    assert "--gpus-only" in unit
    assert "SECRET" not in unit
    if shutil.which("systemd-analyze"):
        (path := tmp_path / "fp8guard.service").write_text(unit)
        check = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
        assert check.returncode == 0, check.stderr


def test_a_companion_serves_at_once_says_goodbye_and_frees_its_port(tmp_path, monkeypatch):
    warnings = []
    with webhook() as hook:
        monkeypatch.setenv("FP8GUARD_WEBHOOK_URL", hook.url)
        with SyntheticRun(tmp_path) as run:
            daemon = start(tmp_path, 0, warn=warnings.append)
            run.advance(3)
            assert Client(daemon.url).scrape().value("step") == 2
        daemon.close()
        daemon.close()
    assert "The run finished" in hook.messages[-1]
    assert port_is_free(urlsplit(daemon.url).port)
    assert warnings == []


def test_a_port_in_use_costs_one_warning(tmp_path):
    warnings = []
    with socket.create_server(("127.0.0.1", 0)) as taken:
        daemon = start(tmp_path, taken.getsockname()[1], warn=warnings.append)
        daemon.close()
    (warning,) = warnings
    assert "is in use" in warning
    assert daemon.url is None


def test_a_killed_companion_costs_one_warning(tmp_path):
    warnings = []
    with SyntheticRun(tmp_path), closing(start(tmp_path, 0, warn=warnings.append)) as daemon:
        os.kill(daemon.pid, signal.SIGKILL)
        eventually(lambda: warnings)
    (warning,) = warnings
    assert "Training goes on" in warning


TRAINER = """import sys, time
from fp8guard.daemon import companion
from fp8guard.daemon.process import start
from tests.support.runs import SyntheticRun
run = SyntheticRun(sys.argv[1])
run.advance(3)
print(start(sys.argv[1], 0).url, flush=True)
time.sleep(float(sys.argv[2]))
"""


def test_a_companion_ends_with_a_trainer_that_never_closed_it(tmp_path):
    with script(TRAINER, tmp_path, 0) as trainer:
        url = trainer.communicate()[0]
    assert port_is_free(urlsplit(url).port)


def test_a_companion_reports_its_trainers_death_and_yields_to_the_restart(tmp_path):
    with script(TRAINER, tmp_path, 60) as trainer:
        client = Client(trainer.stdout.readline().strip())
        assert client.scrape().value("run_status", status="healthy") == 1
    assert client.scrape().value("run_status", status="dead") == 1
    warnings = []
    with SyntheticRun(tmp_path), closing(start(tmp_path, urlsplit(client.url).port, warn=warnings.append)):
        assert warnings == []
        assert client.scrape().value("run_status", status="healthy") == 1


def test_a_companion_does_not_wait_for_a_restart_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(companion, "LINGER_SECONDS", 0.3)
    arguments = (build_run(tmp_path, steps=1), os.getpid(), tmp_path / "no request", threading.Event())
    (lingering := threading.Thread(target=companion._linger, args=arguments, daemon=True)).start()
    lingering.join(30)
    assert not lingering.is_alive()


def test_a_scraped_companion_shows_the_end_until_another_run_wants_its_port(tmp_path):
    warnings = []
    with SyntheticRun(tmp_path / "a") as run:
        daemon = start(run.path, 0, warn=warnings.append)
        client = Client(daemon.url)
        client.request("metrics", headers={"X-Prometheus-Scrape-Timeout-Seconds": "10"})
        run.close("stopped")
    daemon.close()
    assert client.scrape().value("run_status", run="a", status="stopped") == 1
    port = urlsplit(daemon.url).port
    with SyntheticRun(tmp_path / "b") as run, closing(start(run.path, port, warn=warnings.append)):
        assert client.scrape().value("run_status", run="b", status="healthy") == 1
    assert (warnings, port_is_free(port)) == ([], True)
