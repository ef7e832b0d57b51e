"""A real Prometheus, and trainers whose own daemons end soon after them."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack, suppress

import psutil

from fp8guard.dashboards import bundle
from tests.support.daemons import script
from tests.support.monitoring import View, interpolate, panels, prometheus, queries, require

(DASHBOARD,) = (each for each in bundle.dashboards() if each["uid"] == "fp8guard-run")
QUERIES = {query.place.partition("/")[2]: query for query in queries(DASHBOARD)}
NAMES = panels(DASHBOARD)[0]["fieldConfig"]["defaults"]["mappings"][0]["options"]

# One import of torch serves both trainers. Each prints its daemon's address and waits to be told to end.
TRAINERS = """
import os, signal, sys, psutil, torch, fp8guard
from tests.support.daemons import eventually
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
name = "killed" if os.fork() else "good"
signal.alarm(240)  # so that neither outlives a test that has failed
with fp8guard.attach(model, optimizer, run_dir=f"{sys.argv[1]}/{name}", port=0, expect_fp8=False) as guard:
    (loss := model(torch.ones(2)).sum()).backward()
    guard.step(loss)
    children = psutil.Process().children()
    (daemon,) = eventually(lambda: [each for each in children if "-m" in each.cmdline()])
    port = daemon.net_connections()[0].laddr.port
    os.write(1, f"{name} {os.getpid()} {daemon.pid} http://127.0.0.1:{port}/\\n".encode())
    signal.sigwait([signal.SIGUSR1])
daemon.kill()  # as a scheduler does when the job ends
"""


def test_a_killed_run_alerts_after_its_daemon_has_gone_and_a_good_job_does_not(tmp_path):
    with ExitStack() as stack:
        job = stack.enter_context(script(TRAINERS, tmp_path, env=os.environ | {"SLURM_JOB_ID": "1"}))
        runs = {}
        for name, trainer, daemon, url in (job.stdout.readline().split() for _ in range(2)):
            runs[name] = psutil.Process(int(trainer)), psutil.Process(int(daemon)), url
            stack.callback(end, *runs[name][:2])
        urls = (url for _, _, url in runs.values())
        server = stack.enter_context(prometheus(tmp_path / "monitoring", *urls, longest_for="4s"))
        server.wait_for('sum(fp8guard_run_status{status="healthy"}) == 2')

        runs["good"][0].send_signal(signal.SIGUSR1)
        runs["killed"][0].kill()
        server.wait_for('fp8guard_run_status{run="killed", status="dead"} == 1')
        runs["killed"][1].terminate()  # as it does by itself, before the alert's `for` has passed
        server.wait_for("sum(up) == 0")

        (alert,) = server.wait_for('ALERTS{alertstate="firing"} unless on () up == 1')
        assert (alert["metric"]["alertname"], alert["metric"]["run"]) == ("Fp8guardRunDead", "killed")
        assert server.get("query", query='last_over_time(ALERTS{run="good"}[1h])')["result"] == []
        view = View(server, DASHBOARD, time.time() - 600, time.time())
        statuses = {
            labels["run"]: NAMES[f"{code:.0f}"]["text"] for labels, (code,) in view.ask(QUERIES["Runs/A"])
        }
        assert statuses == {"killed": "dead", "good": "finished"}


def test_grafana_sets_an_earlier_run_apart_and_calls_no_vanished_run_healthy(tmp_path):
    require(shutil.which("promtool"), "promtool")
    series = {
        'incident_start_timestamp_seconds{incident="earlier", outcome="recovered", ': "10 stale",
        'incident_start_timestamp_seconds{incident="present", outcome="recovered", ': "_ _ 100 stale",
        "run_start_timestamp_seconds{": "0 60 60 stale",
        'run_heartbeat_timestamp_seconds{id="1", ': "0 60 120 stale",
        'run_status{status="healthy", ': "1 1 1 stale",
        "run_info{": "1 1 1 stale",
    }
    (vanished,) = (int(code) for code, state in NAMES.items() if state["text"] == "not reported")
    expected = {"Incidents/A": ("{}", 1), "Status/A": ('{run="a"}', vanished)}
    values = {"job": ".+", "instance": ".+", "run": "a", "__range": "1h", "__from": 0, "__to": 10**6}
    case = {
        "interval": "1m",
        "input_series": [
            {"series": f'fp8guard_{start}job="j", instance="i", run="a"}}', "values": samples}
            for start, samples in series.items()
        ],
        "promql_expr_test": [
            {
                "expr": interpolate(QUERIES[place].expr, values),
                "eval_time": "10m",
                "exp_samples": [{"labels": labels, "value": value}],
            }
            for place, (labels, value) in expected.items()
        ],
    }
    (tmp_path / "case.yml").write_text(json.dumps({"tests": [case]}))
    result = subprocess.run(
        ["promtool", "test", "rules", tmp_path / "case.yml"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def end(*processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
