"""One run whose file system hangs, beside one that works."""

import json
import os
import threading
from contextlib import closing

import pytest

from fp8guard.cli.commands import status
from fp8guard.cli.main import main
from fp8guard.daemon import companion, gpu_watch, notifier, run_pages, watch
from fp8guard.daemon.peaks import PeakTracker
from fp8guard.record import RunReader, search
from fp8guard.record.inbox import Inbox
from tests.guard.record.stalls import stalled
from tests.support.daemons import eventually, serve_process, serving, webhook
from tests.support.nvml import build_fake_nvml
from tests.support.runs import SyntheticRun, build_run


def readable(daemon):
    return {sample.labels["run"]: sample.value for sample in daemon.scrape().find("run_readable")}


def inside(folder):
    return lambda path, *_: str(path).startswith(str(folder))


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "_SEARCH_SECONDS", 0)
    with SyntheticRun(tmp_path / "hung") as hung, SyntheticRun(tmp_path / "fine") as fine:
        hung.advance(3)
        fine.advance(3)
        yield hung, fine


def test_a_run_that_hangs_shows_as_unreadable_until_it_answers(tmp_path, monkeypatch, caplog, runs):
    caplog.set_level("INFO", "fp8guard.daemon")
    hung, fine = runs
    with serving(tmp_path) as daemon:
        with stalled(monkeypatch, PeakTracker, "poll", lambda w: inside(hung.path)(w._tail._folder)) as stall:
            fine.advance(2)
            for _ in range(5):
                assert readable(daemon) == {"hung": 0, "fine": 1}
            assert daemon.scrape().value("step") == 4
            listed = json.loads(daemon.request("status.json")[1])["runs"]
            assert {run["run"]: run["status"] for run in listed} == {"hung": "unreadable", "fine": "healthy"}
            code, page = daemon.request("runs/hung/")
            assert (code, "does not answer" in page) == (503, True)
            assert daemon.request("runs/fine/status.json")[0] == 200
            assert len(stall.threads) < 5
        eventually(lambda: readable(daemon) == {"hung": 1, "fine": 1})
    assert caplog.text.count("does not answer") == 1


def test_a_folder_that_hangs_from_the_start_hides_no_other(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(status, "_PATIENCE_SECONDS", 3)
    for name in ("a/hung", "a/fine", "b"):
        build_run(tmp_path / name, steps=3)
    hung = inside(tmp_path / "a/hung")
    with stalled(monkeypatch, os, "stat", hung), stalled(monkeypatch, os, "lstat", hung):
        with serving(tmp_path) as daemon:
            assert readable(daemon) == {"a/hung": 0, "a/fine": 1, "b": 1}
        main(["status", str(tmp_path)])
    statuses = [line.split()[1] for line in capsys.readouterr().out.splitlines()]
    assert statuses == ["UNREADABLE", "FINISHED", "FINISHED"]


def test_a_listing_that_hangs_keeps_the_runs_it_had(tmp_path, monkeypatch):
    found = search.Search(build_run(tmp_path / "sweep/a", steps=1).parents[1])
    assert list(found.runs()) == ["sweep/a"]
    with stalled(monkeypatch, os, "scandir", inside(tmp_path / "sweep")):
        build_run(tmp_path / "b", steps=1)
        assert set(found.runs()) == {"sweep/a", "b"}


def test_a_run_comes_back_though_the_call_that_hung_never_returns(tmp_path, monkeypatch, runs):
    monkeypatch.setattr(watch, "_RETRY_SECONDS", 1)
    first = iter([True])
    with (
        serving(runs[0].path) as daemon,
        stalled(monkeypatch, RunReader, "health", lambda _: next(first, False)) as stall,
    ):
        assert stall.reached.wait(30)
        runs[0].advance(2)
        eventually(lambda: daemon.scrape().value("step") == 4)


def test_a_page_that_hangs_holds_up_no_other(tmp_path, monkeypatch, runs):
    with serving(tmp_path) as daemon:
        with stalled(monkeypatch, RunReader, "layers", lambda reader: reader.name == "hung") as stall:
            with monkeypatch.context() as patch:
                patch.setattr(run_pages, "PATIENCE_SECONDS", 0.2)
                routes = ("status.json", "", "data.json")
                assert {daemon.request(f"runs/hung/{route}")[0] for route in routes} == {503}
            assert {daemon.request(f"runs/fine/{route}")[0] for route in routes} == {200}
            assert len(stall.threads) == 1
        eventually(lambda: daemon.request("runs/hung/status.json")[0] == 200)


def test_other_runs_are_announced_and_the_hung_one_afterwards(tmp_path, monkeypatch, runs):
    for run in runs:
        run.fault("overflow")
    runs[0].advance(1)
    with (
        webhook() as hook,
        stalled(monkeypatch, notifier, "read_json", inside(runs[0].path)) as stall,
        serving(tmp_path, webhook_url=hook.url),
    ):
        assert stall.reached.wait(30)
        assert "fine: incident" in eventually(lambda: hook.messages)[0]
        stall.over.set()
        eventually(lambda: len(hook.messages) == 2)
    assert "hung: incident" in hook.messages[1]


def test_other_runs_get_their_gpu_readings(tmp_path, runs):
    hung, fine = runs
    fake = build_fake_nvml(tmp_path)
    hung.close()
    with closing(Inbox(fine.path, pytest.fail)) as inbox, serve_process(tmp_path, env=fake.env) as daemon:
        os.mkfifo(hung.path / "pipe")  # opening it waits for ever, as on a dead mount
        (hung.path / "pipe").replace(hung.path / "state.json")
        eventually(lambda: readable(daemon) == {"hung": 0, "fine": 1})
        fake.set(0, temperature=88)
        eventually(lambda: inbox.readings().get("gpu_temperature") == 88)


def test_an_inbox_that_hangs_holds_up_no_poll_of_the_gpus(tmp_path, monkeypatch):
    written, feed = [], gpu_watch._Feed(None)
    monkeypatch.setattr(gpu_watch, "write_json", lambda _, readings: written.append(readings))
    with stalled(monkeypatch, gpu_watch, "write_json") as stall:
        for second in range(5):
            feed.send(tmp_path, {"time": second})
            assert stall.reached.wait(30)
    eventually(lambda: written == [{"time": 0}, {"time": 4}])


def test_a_companion_ends_though_its_directory_hangs(tmp_path, monkeypatch):
    monkeypatch.setattr(companion, "LINGER_SECONDS", 0.5)
    with stalled(monkeypatch, companion, "read_state") as stall:
        companion._linger(tmp_path, os.getpid(), tmp_path / "no request", threading.Event())
        assert threading.current_thread() not in stall.threads
