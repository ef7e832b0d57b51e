"""What a scrape of a real daemon holds."""

import math
import os
import re
import shutil
import subprocess
import time

import numpy as np
import pytest
from prometheus_client import generate_latest

from fp8guard.daemon import watch
from fp8guard.daemon.catalogue import METRICS
from fp8guard.record import Recorder
from fp8guard.record.checkpoints import Checkpoint, CheckpointRecord
from fp8guard.rules.catalog import ACTIONS, CHECK_SIGNALS
from tests.support.daemons import eventually, serve_process, serving, webhook
from tests.support.nvml import build_fake_nvml
from tests.support.runs import SyntheticRun, build_run


def test_every_metric_in_the_catalogue_is_exported_and_passes_promtool(tmp_path):
    if not shutil.which("promtool"):
        (pytest.fail if os.environ.get("FP8GUARD_CI") == "1" else pytest.skip)("needs promtool")
    fake = build_fake_nvml(tmp_path)
    fake.set(0, xid=79, xids=1)
    with SyntheticRun(tmp_path / "run", ranks=2) as run, webhook() as hook:
        run.recorder.update(waits=None, recipes={run.layers[0]: "mxfp8"})
        saved = Checkpoint(str(tmp_path), "guard", 0, "a", time.time(), 0, {"step": 0}, "good")
        CheckpointRecord(run.path, [saved]).write()
        run.act("gpu-wrong", ["alert"], signals=["layer_rank_error"])
        run.advance(10)
        run.fault("overflow")
        checks = {
            name: np.zeros(len(run.tensors)) for name in (*CHECK_SIGNALS, "weighted_quantization_error")
        }
        run.recorder.record(run.step, {}, checks, incident=False)
        run.recorder.flush()
        with serve_process(run.path, "--webhook-url", hook.url, env=fake.env) as daemon:
            eventually(lambda: daemon.scrape().find("gpu_rank_info"))
            scrape = daemon.scrape()
    assert {sample.name for sample in scrape.samples} == set(METRICS)
    check = subprocess.run(
        ["promtool", "check", "metrics"], input=scrape.text, text=True, capture_output=True
    )
    assert check.returncode == 0, check.stderr


def test_values(tmp_path):
    with serving(build_run(tmp_path / "a", step_seconds=0.125)) as daemon:
        scrape = daemon.scrape()
    expected = {
        "step": 299,
        "learning_rate": 3e-4,
        "loss_peak": 9.5,
        "step_duration_seconds": 0.125,
        "tokens_per_second": 32768,
        "mfu_ratio": 0.41,
        "overflow_step_ratio": 1 / 300,
        "guard_overhead_ratio": 0.005,
        "snapshot_age_steps": 9,
        "steps_total": 300,
        "loss_spikes_total": 1,
        "incidents_total": 3,
        "steps_lost_total": 12,
    }
    assert {name: scrape.value(name, run="a") for name in expected} == pytest.approx(expected)
    assert scrape.value("loss") == pytest.approx(2.86, abs=0.1)
    assert scrape.value("signal", signal="val_loss") == pytest.approx(2.98, abs=0.01)
    assert scrape.value("run_status", status="finished") == 1
    assert [s.labels["layer"] for s in scrape.find("layer_fp8") if not s.value] == ["blocks.1.attention.proj"]
    assert scrape.value("layers", precision="bf16") == scrape.value("actions_total", action="rollback") == 1
    assert scrape.find("incident_start_timestamp_seconds", layer="blocks.0.mlp.up", actions="skip, rescale")


def test_counters_start_at_zero_and_missing_readings_are_absent(tmp_path):
    with SyntheticRun(tmp_path) as run, serving(tmp_path) as daemon:
        scrape = daemon.scrape()
        assert [scrape.value("actions_total", action=action) for action in ACTIONS] == [0] * len(ACTIONS)
        assert not scrape.find("loss") + scrape.find("amax") + scrape.find("step")
        run.advance(1, mfu=None)
        scrape = daemon.scrape()
        assert len(scrape.find("underflow_fraction")) == 12 < len(scrape.find("amax"))
        assert not scrape.find("mfu_ratio")


def test_one_bad_step_shows_to_every_scraper_for_a_minute(tmp_path):
    tensor = {"layer": "blocks.0.mlp.up", "tensor": "input"}
    with SyntheticRun(tmp_path, started=time.time(), step_seconds=0.1) as run, serving(tmp_path) as daemon:
        run.advance(20)
        run.fault("overflow", 2)
        run.fault("nan")
        for _ in range(3):
            run.advance(150)  # 15 s
            scrape = daemon.scrape()
            assert scrape.value("overflow_ratio", **tensor) == 3.1e5
            assert scrape.value("loss_peak") == math.inf > scrape.value("loss")
        run.advance(300)
        scrape = daemon.scrape()
        assert scrape.value("overflow_ratio", **tensor) <= 1
        assert scrape.value("loss_peak") < 5
        assert scrape.value("overflow_steps_total") == scrape.value("nonfinite_steps_total") == 1


def test_a_sample_holds_until_the_next_but_not_into_bf16(tmp_path):
    with (
        SyntheticRun(tmp_path, layers=40, started=time.time(), step_seconds=30) as run,
        serving(tmp_path) as daemon,
    ):
        run.advance(1)
        run.fault("underflow", 1)
        run.advance(6)
        scrape = daemon.scrape()
    assert scrape.find("underflow_fraction", layer=run.layers[0])
    assert not scrape.find("underflow_fraction", layer=run.layers[1]) + scrape.find(
        "scale", layer=run.layers[1]
    )


def test_series_are_capped_and_the_worst_layers_and_ranks_are_kept(tmp_path):
    with SyntheticRun(tmp_path, layers=200, ranks=1024) as run, serving(tmp_path, max_layers=10) as daemon:
        run.advance(50)
        before = {sample.labels["layer"] for sample in daemon.scrape().find("layer_fp8")}
        run.record(tensors={"overflow_ratio": {3 * 150: 3.0}})
        run.fault("underflow", 199)
        scrape = daemon.scrape()
    after = {sample.labels["layer"] for sample in scrape.find("layer_fp8")}
    assert after - before == {run.layers[150], run.layers[199]} - before
    assert (len(after), scrape.value("omitted_layers")) == (10, 190)
    assert scrape.value("overflow_ratio", index="00150", tensor="input") == 3
    assert len(scrape.find("rank_loss")) == 16
    assert scrape.value("rank_flagged", rank="1023", host="node-127") == 1
    assert len(scrape.samples) < 400


def test_other_ranks_layers_are_exported_once(tmp_path):
    with (
        SyntheticRun(tmp_path, layers=["a", "b"]) as lead,
        SyntheticRun(tmp_path, layers=["b", "c"], rank=1, lead=False) as other,
    ):
        lead.advance(1)
        other.fault("overflow", 0)
        with serving(tmp_path) as daemon:
            scrape = daemon.scrape()
    assert [sample.labels["layer"] for sample in scrape.find("layer_fp8")] == ["a", "b", "c"]
    assert scrape.value("overflow_ratio", layer="b", tensor="input") == 3.1e5


def test_user_text_stays_text(tmp_path):
    name = 'x"} 1\nfp8guard_fake{a="\\ \u00e9'
    build_run(tmp_path, layers=[name, "\udc80" + "y" * 5000], faults={5: ("overflow", 0)}, steps=10)
    with serving(tmp_path) as daemon:
        scrape = daemon.scrape()
        assert scrape.text == generate_latest(daemon.collector).decode()
    assert scrape.value("layer_incidents_total", layer=name) == 1
    assert not scrape.find("fake")


def test_numbers_are_written_as_prometheus_client_writes_them(tmp_path):
    values = [0.0, -0.0, 1e-9, 999999.5, 1e6, -1e6, 1234567.0, 1e22, math.inf, -math.inf, math.nan]
    with SyntheticRun(tmp_path) as run:
        run.advance(1, **{f"mine_{index}": value for index, value in enumerate(values)})
    with serving(tmp_path) as daemon:
        text = daemon.scrape().text
        assert text == generate_latest(daemon.collector).decode()
    assert text.count('signal="mine_') == len(values)


def test_a_restarted_daemon_counts_what_happened_while_it_was_dead(tmp_path):
    with SyntheticRun(tmp_path) as run:
        with serve_process(tmp_path) as daemon:
            run.fault("overflow")
            assert daemon.scrape().value("actions_total", action="rescale") == 1
        run.fault("overflow")
        with (tmp_path / "events.jsonl").open("a") as journal:
            journal.write('{"step": 2, "action": "resc')
        with serving(tmp_path) as daemon:
            assert daemon.scrape().value("actions_total", action="rescale") == 2
            run.fault("overflow")
            assert daemon.scrape().value("actions_total", action="rescale") == 3


def test_a_stall_is_noticed(tmp_path):
    with SyntheticRun(tmp_path) as run, serving(tmp_path, stall_seconds=0.2) as daemon:
        run.advance(1)
        eventually(lambda: daemon.scrape().value("run_status", status="stalled") == 1)


def test_runs_come_go_and_break_without_harming_each_other(tmp_path, caplog, monkeypatch):
    caplog.set_level("INFO", "fp8guard.daemon")
    monkeypatch.setattr(watch, "_SEARCH_SECONDS", 0)
    with serving(tmp_path) as daemon:
        assert not daemon.scrape().find("run_readable")
        for name in ("a", "b", "sweep/c"):
            build_run(tmp_path / name, steps=5)
        (tmp_path / "b/run.json").write_text('{"format": 2}')
        for _ in range(2):
            scrape = daemon.scrape()
        assert {s.labels["run"]: s.value for s in scrape.find("run_readable")} == {
            "a": 1,
            "b": 0,
            "sweep/c": 1,
        }
        assert caplog.text.count("newer format 2") == 1
        assert daemon.request("runs/b/")[0] == 503
        shutil.rmtree(tmp_path / "a")
        build_run(tmp_path / "a", steps=3)
        shutil.rmtree(tmp_path / "sweep")
        assert {s.labels["run"]: s.value for s in daemon.scrape().find("step")} == {"a": 2}


def test_runs_go_by_their_names_and_the_first_keeps_one_that_they_share(tmp_path):
    for place, name in (("z", "llama"), ("a", "llama"), ("sft/_fp8guard", None)):
        build_run(tmp_path / place, steps=2, started=None, name=name)
    with serving(tmp_path) as daemon:
        assert {s.labels["run"] for s in daemon.scrape().find("step")} == {"llama", "llama (a)", "sft"}
        assert daemon.request("runs/z/status.json")[0] == 200
    with serving(tmp_path / "sft/_fp8guard") as daemon:
        assert daemon.scrape().value("step", run="sft") == 1


def test_a_dead_run_has_no_speed(tmp_path):
    with serving(build_run(tmp_path, steps=5, status="failed", ranks=2)) as daemon:
        scrape = daemon.scrape()
    assert scrape.value("run_status", status="dead") == 1 and scrape.find("loss")
    assert not [s.name for s in scrape.samples if re.search("per_second|mfu|duration", s.name)]


def test_a_plain_layer_that_an_alert_names_is_exported_within_the_cap_but_is_not_in_fp8(tmp_path):
    tensors = [(layer, "weight", "") for layer in ("a", "b", "norm", "router")]
    signals = {
        "amax": np.array([1, 1, np.nan, np.nan]),
        "underflow_fraction": np.array([0.4, 0.5, np.nan, np.nan]),
        "layer_expert_usage": np.array([np.nan, np.nan, np.nan, 0.9]),
    }
    recorder = Recorder(tmp_path, info={}, tensors=tensors, warn=pytest.fail)
    recorder.update(layers=["a", "b"])
    for step, factor in enumerate((1, 0.25, 1)):
        recorder.record(
            step, {}, signals | {"layer_expert_usage": signals["layer_expert_usage"] * factor}, incident=False
        )
    recorder.event(1, "router-collapse", "alert", ["router"])
    recorder.close("finished")
    with serving(tmp_path, max_layers=2) as daemon:
        scrape = daemon.scrape()
    assert scrape.value("layer_expert_usage", layer="router") == pytest.approx(
        0.225
    )  # the lowest is the worst
    assert [sample.labels["layer"] for sample in scrape.find("layer_fp8")] == ["b"]
    assert (scrape.value("layers", precision="fp8"), scrape.value("omitted_layers")) == (2, 2)
