"""Annotations on a local server that follows Grafana's documented replies."""

import shutil

import pytest

from fp8guard import GuardError
from fp8guard.daemon.annotations import Annotations
from fp8guard.daemon.notices import notices
from fp8guard.daemon.settings import Settings
from fp8guard.daemon.watch import Runs
from fp8guard.dashboards.grafana import TOKEN_VARIABLE
from tests.support.daemons import eventually, serving
from tests.support.grafana import TOKEN, fake_grafana
from tests.support.runs import SyntheticRun, build_run


def test_restarts_neither_lose_nor_repeat_an_annotation(tmp_path, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    with fake_grafana() as grafana, SyntheticRun(tmp_path / "a") as run:
        run.fault("overflow", 2)
        with serving(run.path, grafana_url=grafana.url):
            (first,) = eventually(lambda: grafana.annotations)
        assert {"fp8guard", "run:a", "rule:overflow"} <= set(first["tags"])
        assert "blocks.0.mlp.up" in first["text"]

        run.advance(10)
        run.recover()
        run.fault("spike")
        for _ in range(2):
            with serving(run.path, grafana_url=grafana.url) as daemon:
                eventually(lambda: daemon.scrape().value("notifications_total", sink="grafana") == 2)
            shutil.rmtree(run.path / "daemon")  # as if it was killed before it could note the delivery
        ended, ongoing = grafana.annotations
    assert ended["timeEnd"] > ended["time"]
    assert "loss-spike" in ongoing["text"]


def test_a_missing_token_is_an_error_at_the_start(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    with pytest.raises(GuardError, match=TOKEN_VARIABLE):
        Annotations("http://127.0.0.1:3000")


def test_runs_named_by_the_time_of_day_keep_apart_and_retry_after_is_obeyed(tmp_path, monkeypatch, no_sleep):
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    build_run(tmp_path, steps=2, name="run 12:30:05")
    (watch,) = Runs(Settings(root=tmp_path)).refresh()
    with fake_grafana() as grafana:
        sink, grafana.faults["GET"] = Annotations(grafana.url), [(429, {}, {"Retry-After": "30"})]
        list(sink.deliver(watch.look, notices(watch.look)))
    assert no_sleep == [30]
    assert "name:run%2012%3A30%3A05" in grafana.annotations[0]["tags"]
