"""A real Prometheus scrapes the real daemon, which follows guarded TE training with injected faults.

Every query that the toy model has readings for must return data, and those that matter must show the
faults. The GPUs are the fake NVML library's.
"""

import contextlib
import math
import multiprocessing
import re
import threading
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

import fp8guard
from fp8guard.dashboards import bundle
from fp8guard.record import RunReader
from fp8guard.rules.catalog import CHECK_SIGNALS
from tests.support.daemons import serve_process
from tests.support.monitoring import SCRAPE_SECONDS, View, panels, prometheus, queries
from tests.support.nvml import build_fake_nvml
from tests.support.processes import Job
from tests.support.toys import WIDTH, Toy, journal

DASHBOARDS = {dashboard["uid"]: dashboard for dashboard in bundle.dashboards()}
QUERIES = {query.place: query for dashboard in DASHBOARDS.values() for query in queries(dashboard)}
RUN, OBSERVED_RUN = "lr=3e-3 (a+b)", "a-baseline"  # a name that is no pattern for itself
OBSERVED_ACTIONS = [f"fp8guard-{uid}/Actions per minute/B" for uid in ("run", "incidents")]
OVERFLOW_STEP, DAMAGE_STEP, BF16_STEP, LAST_STEP = 40, 80, 110, 135
PAUSES = (OVERFLOW_STEP - 1, OVERFLOW_STEP, DAMAGE_STEP, LAST_STEP)  # until Prometheus has scraped these


def overflow(toy):
    """One layer's input is a thousand times too large, and its output is scaled back."""
    return [
        toy.model.first.register_forward_pre_hook(lambda _, args: (args[0] * 1e3,), prepend=True),
        toy.model.first.register_forward_hook(lambda _, args, output: output / 1e3),
    ]


def add_outlier(toy):
    """From now on a channel that the weight ignores is so large that the others round to zero."""
    layer, channel = toy.model.first, torch.arange(WIDTH) == 0
    layer.weight.data[:, 0] = 0
    toy.optimizer.state[layer.weight]["exp_avg"][:, 0] = 0
    layer.weight.register_hook(lambda gradient: gradient.masked_fill(channel, 0))
    layer.register_forward_pre_hook(lambda _, args: (args[0].masked_fill(channel, 1e7),), prepend=True)


def train(rank, run_dir, gate):
    toy = Toy()
    options = {"snapshot_every": 5, "checkpoint_every": 50, "probe_every": 25, "clip_grad_norm": 1.0}
    with mock.patch("fp8guard.training.distributed.topology._gpu_uuid", return_value=f"GPU-fake-{rank}"):
        guard = fp8guard.attach(
            toy.model, toy.optimizer, run_dir=run_dir, flops_per_token=1e5, peak_flops=1e10, **options
        )
    with guard:
        for step in range(LAST_STEP + 1):
            hooks = overflow(toy) if step == OVERFLOW_STEP else []
            if step == DAMAGE_STEP:
                toy.model.normed.weight.data[0, 0] = 1e4
            if step == BF16_STEP:
                add_outlier(toy)
            guard.observe(loss := toy.backward(), tokens=64)
            guard.log(val_loss=loss)
            guard.step(replay=lambda step=step: toy.loss(step))
            for hook in hooks:
                hook.remove()
            if step in PAUSES:
                gate.wait(120)  # arrived
                gate.wait(120)  # released


def observe(run_dir, server):
    toy = Toy()
    with fp8guard.attach(toy.model, toy.optimizer, run_dir=run_dir, mode="observe") as guard:
        toy.guarded(guard, 8)
        server.wait_for(f'fp8guard_step{{run="{OBSERVED_RUN}"}}')
        overflow(toy)
        toy.guarded(guard, 1)


def follow(run_dir, server):
    """Train on two ranks, and return a time at which the run was live and all of it had been scraped."""
    gate = multiprocessing.Barrier(3)

    def rank_main(rank):
        FP8GlobalStateManager.reset()  # the fork inherits this process's layers
        try:
            train(rank, run_dir, gate)
        except BaseException:
            gate.abort()
            raise

    with Job(2, rank_main, group_timeout=150) as job:
        with contextlib.suppress(threading.BrokenBarrierError):  # `results` has the cause
            for step in PAUSES:
                gate.wait(120)
                server.wait_for(f'fp8guard_step{{run="{RUN}"}} == {step}')
                server.wait_for("count(fp8guard_gpu_rank_info) == 2")
                if step == LAST_STEP:
                    time.sleep(2 * SCRAPE_SECONDS)  # a range's last point may be a step before its end
                end = time.time()
                gate.wait(120)
        job.results()
    return end


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    (runs := folder / "runs").mkdir()
    nvml = build_fake_nvml(folder)
    with (
        serve_process(runs, "--stall-seconds", "600", env=nvml.env) as daemon,
        prometheus(folder / "monitoring", daemon.url) as server,
    ):
        start = math.floor(time.time()) - 60
        server.wait_for("fp8guard_gpu_xid_errors_total")
        observe(runs / OBSERVED_RUN, server)
        nvml.set(0, xid=13, xids=1)  # a job's own fault
        nvml.set(1, temperature=91, throttle=0x20, xid=48, xids=1, uncorrected=1)
        end = follow(runs / RUN, server)

        def view(uid, **chosen):
            return View(server, DASHBOARDS[uid], start, end, **chosen)

        def ask(place, **chosen):
            return view(place.partition("/")[0], **chosen).ask(QUERIES[place])

        yield SimpleNamespace(
            runs=runs, server=server, daemon=daemon, view=view, ask=ask, events=journal(runs / RUN)
        )


def by(label, series, reduce=max):
    return {labels[label]: reduce(values) for labels, values in series}


def only(series):
    ((_, values),) = series
    return values


@pytest.mark.parametrize("uid", DASHBOARDS)
def test_every_query_returns_data_with_the_labels_that_it_shows(scene, uid):
    view, observed = scene.view(uid), scene.view(uid, run=OBSERVED_RUN)
    empty = []
    for query in queries(DASHBOARDS[uid]):
        series = (observed if query.place in OBSERVED_ACTIONS else view).ask(query)
        if not any(math.isfinite(value) for _, values in series for value in values):
            empty.append(query.place)
        assert not series or set(query.labels) <= {name for labels, _ in series for name in labels}, (
            query.place
        )
    # The toy has no attention, experts or master weights, so some checks never run on it.
    reader = RunReader(scene.runs / RUN)
    unmeasured = [name for name in CHECK_SIGNALS if np.isnan(reader.tensor_series(name).values).all()]
    assert "layer_output_error" not in unmeasured
    excused = re.compile("|".join(f"fp8guard_{name}{{" for name in unmeasured))
    assert [place for place in empty if not excused.search(QUERIES[place].expr)] == []


@pytest.mark.parametrize("uid", DASHBOARDS)
def test_every_column_of_every_table_has_a_source(scene, uid):
    view = scene.view(uid)
    for panel in (panel for panel in panels(DASHBOARDS[uid]) if panel["type"] == "table"):
        names = [target["refId"] for target in panel["targets"]]
        fields = {f"Value #{name}" for name in names} if len(names) > 1 else {"Value"}
        for name in names:
            fields.update(*(labels for labels, _ in view.ask(QUERIES[f"{uid}/{panel['title']}/{name}"])))
        titles = panel["transformations"][-1]["options"]["renameByName"]
        assert titles.keys() <= fields, panel["title"]
        assert panel["options"]["sortBy"][0]["displayName"] in titles.values()


def test_the_variables_offer_the_runs_layers_and_open_on_the_latest_run(scene):
    options = scene.view("fp8guard-layers").options
    assert options["run"] == [RUN, OBSERVED_RUN]
    assert set(options["layer"]) == {"first", "normed", "mlp", "head"}
    assert set(options["tensor"]) == {"input", "weight", "grad_output"}


@pytest.mark.parametrize("uid", [uid for uid in DASHBOARDS if uid != "fp8guard-compare"])
def test_each_incident_is_one_annotation_at_its_time(scene, uid):
    series = scene.ask(f"{uid}/annotation/Incidents")
    assert sorted(int(labels["step"]) for labels, _ in series) == [OVERFLOW_STEP, DAMAGE_STEP, BF16_STEP]
    for labels, values in series:
        first = next(
            event for event in scene.events if event["action"] and event["step"] == int(labels["step"])
        )
        assert values == pytest.approx([1000 * first["time"]] * len(values), abs=1)


def test_the_first_screen_says_which_layer_went_wrong_and_what_the_guard_did(scene):
    table = "fp8guard-run/What went wrong, and what the guard did"
    rows = {int(labels["step"]): labels for labels, _ in scene.ask(f"{table}/A")}
    for step, layer, action, cause in (
        (OVERFLOW_STEP, "first", "skip", "precision"),
        (DAMAGE_STEP, "normed", "rollback", "weights"),
        (BF16_STEP, "first", "bf16", "precision"),
    ):
        row = rows[step]
        assert row["layer"].startswith(layer) and action in row["actions"], row
        assert (row["cause"], row["outcome"]) == (cause, "recovered"), row
    lost = sum(event.get("steps_lost", 0) for event in scene.events if event["action"] == "rollback")
    assert by("incident", scene.ask(f"{table}/B"))[rows[DAMAGE_STEP]["incident"]] == lost > 0
    assert only(scene.ask("fp8guard-incidents/Steps lost/A")) == [lost]
    assert only(scene.ask("fp8guard-run/Incidents/A")) == [3]
    assert by("cause", scene.ask("fp8guard-incidents/By cause/A")) == {"precision": 2, "weights": 1}
    assert {"skip", "rollback", "bf16"} <= by("action", scene.ask("fp8guard-run/Actions per minute/A")).keys()


def test_the_status_is_healthy_now_and_was_an_incident(scene):
    (status,) = (panel for panel in panels(DASHBOARDS["fp8guard-run"]) if panel["title"] == "Status")
    names = status["fieldConfig"]["defaults"]["mappings"][0]["options"]

    def shown(title, **chosen):
        return {names[f"{code:.0f}"]["text"] for code in only(scene.ask(f"fp8guard-run/{title}/A", **chosen))}

    assert shown("Status") == {"healthy"}
    assert shown("Status", run=OBSERVED_RUN) == {"finished, needs a look"}
    assert "incident" in shown("Status history")


def test_the_layer_panels_single_out_the_faults(scene):
    overflowed = by("layer", scene.ask("fp8guard-layers/Overflow, in doublings/A", tensor="input"))
    assert overflowed["first"] > math.log2(100)
    underflowed = by("layer", scene.ask("fp8guard-layers/Underflow/A", tensor="input"))
    assert underflowed["first"] > 0.6 > underflowed["normed"]
    assert by("layer", scene.ask("fp8guard-layers/Precision/A"), min) == {"first": 0}
    assert by("layer", scene.ask("fp8guard-layers/In BF16 now/A")) == {"first": 0}
    assert by("layer", scene.ask("fp8guard-layers/Quantization error/A", layer="mlp")).keys() == {"mlp"}


def test_runs_are_compared_by_step_and_a_line_ends_with_its_run(scene):
    steps, losses = (by("run", scene.ask(f"fp8guard-compare/Loss/{query}"), list) for query in "AB")
    for run, last in ((RUN, LAST_STEP), (OBSERVED_RUN, 8)):
        recorded = RunReader(scene.runs / run).run_series("loss").values
        assert steps[run][-1] == last and losses[run] == pytest.approx(
            [recorded[int(at)] for at in steps[run]]
        )
    drawn = only(scene.ask("fp8guard-run/Loss/A", run=OBSERVED_RUN))
    assert 0 < len(drawn) < len(losses[OBSERVED_RUN])


def test_the_gpu_panels_and_alerts_single_out_the_sick_gpu(scene):
    assert by("gpu", scene.ask("fp8guard-gpus/Temperature/A")) == {"0": 61, "1": 91}
    assert by("gpu", scene.ask("fp8guard-gpus/Throttling/A")) == {"0": 0, "1": 2}
    assert by("gpu", scene.ask("fp8guard-gpus/Faults/A")) == {"0": 0, "1": 1}
    ranks = scene.ask("fp8guard-gpus/GPUs of this run/A")
    assert {labels["rank"]: labels["uuid"] for labels, _ in ranks} == {"0": "GPU-fake-0", "1": "GPU-fake-1"}
    assert by("gpu", ranks) == {"0": 0, "1": 1}
    fired = scene.server.wait_for(
        'count by (alertname, gpu) (last_over_time(ALERTS{alertstate="firing"}[1h]))'
    )
    assert {(each["metric"]["alertname"], each["metric"].get("gpu")) for each in fired} == {
        ("Fp8guardGpuFatalXid", "1"),
        ("Fp8guardGpuUncorrectedEcc", "1"),
    }
    groups = scene.server.get("rules")["groups"]
    assert {rule["health"] for group in groups for rule in group["rules"]} == {"ok"}


def test_an_incident_that_changed_its_labels_counts_once_after_the_daemon_has_gone(scene):
    ongoing = 'last_over_time(fp8guard_incident_start_timestamp_seconds{outcome="ongoing"}[1h])'
    assert scene.server.get("query", query=ongoing)["result"]
    scene.daemon.process.kill()
    scene.server.wait_for("absent(fp8guard_daemon_info)")
    now = time.time()
    later = View(scene.server, DASHBOARDS["fp8guard-run"], now - 900, now)
    series = later.ask(QUERIES["fp8guard-run/What went wrong, and what the guard did/A"])
    assert [labels["outcome"] for labels, _ in series] == ["recovered"] * 3
    assert only(later.ask(QUERIES["fp8guard-run/Status/A"])) == [1]  # finished
    assert by("run", later.ask(QUERIES["fp8guard-run/Runs/B"])) == {RUN: LAST_STEP, OBSERVED_RUN: 8}
