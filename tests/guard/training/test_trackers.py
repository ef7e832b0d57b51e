"""`name`, `on_event`, `figures` and the trackers, with the real clients working offline."""

import math
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

import fp8guard
from fp8guard.record import Recorder, RunReader
from fp8guard.trackers import digest, tracking
from fp8guard.trackers.protocol import LAYERS, RUN, Row
from fp8guard.training.recording import listener
from tests.support.daemons import eventually, script
from tests.support.processes import run_ranks
from tests.support.runs import SyntheticRun, build_run
from tests.support.toys import Toy, differing, journal
from tests.support.trackers import offline, read_mlflow, read_tensorboard, read_wandb, wandb_records

STEPS, OVERFLOW_STEP = 40, 23


@pytest.fixture(scope="module", autouse=True)
def _offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in offline(tmp_path_factory.mktemp("trackers")).items():
            patch.setenv(name, value)
        yield
        if wandb := sys.modules.get("wandb"):
            wandb.teardown()


def train(toy, guard):
    first = toy.model.first
    decisions = toy.guarded(guard, OVERFLOW_STEP)
    with (
        first.register_forward_pre_hook(lambda _, args: (args[0] * 1e3,), prepend=True),
        first.register_forward_hook(lambda _, args, output: output / 1e3),
    ):
        decisions += toy.guarded(guard, 1)
    return decisions + toy.guarded(guard, STEPS - OVERFLOW_STEP - 1)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """One run with all three trackers, none of which the user has started."""
    import mlflow
    import wandb

    run_dir, entries, toy = tmp_path_factory.mktemp("tracked"), [], Toy()
    before = random.getstate()
    options = {"name": "llama 8b", "trackers": ["tensorboard", "wandb", "mlflow"], "on_event": entries.append}
    with fp8guard.attach(toy.model, toy.optimizer, run_dir=run_dir, snapshot_every=5, **options) as guard:
        decisions, so_far = train(toy, guard), list(entries)
    assert random.getstate() == before and wandb.run is None and mlflow.active_run() is None
    (own,) = mlflow.search_runs(filter_string="run_name = 'llama 8b'", output_format="list")
    written = {
        "tensorboard": read_tensorboard(run_dir),
        "wandb": read_wandb(run_dir),
        "mlflow": read_mlflow(own.info.run_id),
    }
    return SimpleNamespace(**locals())


@pytest.mark.parametrize("tracker", ["tensorboard", "wandb", "mlflow"])
def test_a_tracker_has_the_signals_the_worst_layers_and_the_incident_by_step(scene, tracker):
    series, texts = scene.written[tracker]
    assert series["fp8guard/loss"] == pytest.approx(
        {one.step: one.signals["loss"] for one in scene.decisions}
    )
    assert series["fp8guard/actions/skip"] == {OVERFLOW_STEP: 1}
    assert series["fp8guard/skipped_steps"][STEPS - 1] == 1
    for layer in ("first", "worst_layer"):
        ratios = series[f"fp8guard_layers/{layer}/overflow_ratio"]
        assert len(ratios) == STEPS // digest.STRETCH and ratios[OVERFLOW_STEP] > 100
    assert series["fp8guard_layers/worst_layer/scale"] and series["fp8guard_layers/first/quantization_error"]
    assert series["fp8guard_layers/worst_layer/layer_update_ratio"]
    (incident,) = RunReader(scene.run_dir).incidents()
    assert series[f"fp8guard_incidents/{incident.rule}"] == {OVERFLOW_STEP: 1}
    story = texts[f"fp8guard_incidents/step {OVERFLOW_STEP}"]
    assert "first" in story and "Recovered" in story


def test_the_runs_that_the_guard_starts_have_its_name_and_are_ended(scene):
    records = list(wandb_records(scene.run_dir))
    assert {each.run.display_name for each in records if each.HasField("run")} == {"llama 8b"}
    assert [each.exit.exit_code for each in records if each.HasField("exit")] == [0]
    assert scene.own.info.status == "FINISHED" and RunReader(scene.run_dir).health().run == "llama 8b"


def test_on_event_gets_the_journal_as_it_is_written(scene):
    assert scene.entries == journal(scene.run_dir)
    assert "skip" in [entry["action"] for entry in scene.so_far] and scene.entries[-1]["kind"] == "close"


def test_figures_in_a_plain_loop_go_on_after_a_resume(scene, tmp_path):
    figures = scene.guard.figures()
    flagged = sum(bool(one.proposed) for one in scene.decisions)
    expected = {
        "flagged_steps": flagged,
        "skipped_steps": 1,
        "rollbacks": 0,
        "fp8_layers": 3,
        "bf16_layers": 0,
    }
    assert {name: figures[f"fp8guard/{name}"] for name in expected} == expected
    for resumed in (0, 1):
        toy = Toy()
        with fp8guard.attach(toy.model, toy.optimizer, run_dir=tmp_path, checkpoint_every=100) as guard:
            guard.resume()
            assert guard.figures()["fp8guard/nonfinite_steps"] == resumed
            toy.guarded(guard, 3)
            guard.step(toy.backward() * math.nan)
            toy.guarded(guard, 12)


def test_the_users_own_runs_get_the_rows_and_lose_none_of_their_own(tmp_path):
    import mlflow
    import wandb

    toy = Toy()
    guard = fp8guard.attach(toy.model, toy.optimizer, run_dir=tmp_path / "run", trackers=["wandb", "mlflow"])
    # Trainers start their runs after the guard, and give every key an axis of their own.
    with wandb.init(dir=tmp_path) as theirs, mlflow.start_run() as active:
        theirs.define_metric("*", step_metric="epoch")
        theirs.define_metric("mine", step_metric="_step")
        with guard:
            for epoch in range(3):
                toy.guarded(guard, 5)
                wandb.log({"mine": epoch}, step=epoch)
        assert wandb.run is theirs and mlflow.get_run(active.info.run_id).info.status == "RUNNING"
        wandb.log({"mine": 3}, step=3)
    series, _ = read_wandb(tmp_path)
    assert series["mine"] == {0: 0, 1: 1, 2: 2, 3: 3}
    assert 14 in series["fp8guard/loss"] and series["fp8guard_layers/worst_layer/amax"]
    assert list(read_mlflow(active.info.run_id)[0]["fp8guard/loss"]) == list(range(15))


def test_a_wandb_row_keeps_the_step_that_the_guard_acted_on(tmp_path):
    import wandb

    from fp8guard.trackers.wandb import WandbTracker

    client = WandbTracker("run", tmp_path, pytest.fail)
    with wandb.init(dir=tmp_path):
        client.follow()
        for first in (0, 10):
            wandb.log({"mine": 1})
            if not first:
                client.write([Row(LAYERS, step, 0.0, {"a/amax": step}) for step in (1, 2)])
            for step in range(first, first + 10):
                client.write([Row(RUN, step, 0.0, {"loss": step}, notable=step == 4)])
    series, _ = read_wandb(tmp_path)
    assert series["fp8guard/loss"] == {4: 4, 19: 19} and series["fp8guard_layers/a/amax"] == {1: 1, 2: 2}


def test_a_wandb_run_that_the_user_never_logs_to_gets_every_step_at_the_end(tmp_path):
    import wandb

    toy = Toy()
    with (
        wandb.init(dir=tmp_path),
        fp8guard.attach(toy.model, toy.optimizer, run_dir=tmp_path / "run", trackers="wandb") as guard,
    ):
        toy.guarded(guard, 6)
    assert list(read_wandb(tmp_path)[0]["fp8guard/loss"]) == list(range(6))


def job(client, *steps):
    client.follow()
    with ThreadPoolExecutor(1) as feed:
        feed.submit(client.write, [Row(RUN, step, 1.0, {"loss": step}) for step in steps]).result()
        feed.submit(client.close, failed=False).result()


def test_mlflow_leaves_the_run_in_the_variable_as_the_user_made_it(tmp_path, monkeypatch):
    import mlflow

    from fp8guard.trackers.mlflow import MlflowTracker

    theirs = mlflow.MlflowClient().create_run("0", run_name="theirs").info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", theirs)
    job(MlflowTracker("ours", tmp_path, pytest.fail), 0, 1)
    info = mlflow.get_run(theirs).info
    assert (info.run_name, info.status, os.environ["MLFLOW_RUN_ID"]) == ("theirs", "RUNNING", theirs)
    assert read_mlflow(theirs)[0] == {"fp8guard/loss": {0: 0, 1: 1}}


def test_a_restart_continues_the_mlflow_run_unless_that_is_gone(tmp_path):
    import mlflow

    from fp8guard.trackers.mlflow import MlflowTracker

    def runs_after(*steps):
        job(MlflowTracker("restarted", tmp_path, pytest.fail), *steps)
        found = mlflow.search_runs(filter_string="run_name = 'restarted'", output_format="list")
        assert {run.info.status for run in found} == {"FINISHED"}
        return {run.info.run_id: list(read_mlflow(run.info.run_id)[0]["fp8guard/loss"]) for run in found}

    runs_after(0, 1)
    ((first, steps),) = runs_after(2, 3).items()
    assert steps == [0, 1, 2, 3]
    mlflow.delete_run(first)
    assert list(runs_after(4).values()) == [[4]]
    assert sorted(runs_after(0).values()) == [[0], [4]]


def test_a_restart_continues_the_wandb_run_and_never_takes_the_users_id(tmp_path, monkeypatch):
    import wandb

    from fp8guard.trackers.wandb import WandbTracker

    asked = []
    monkeypatch.setenv("WANDB_RUN_ID", "theirs")
    monkeypatch.setattr(wandb, "init", lambda **given: asked.append(given) or MagicMock(id=given["id"]))
    for step in (0, 5, 0):
        job(WandbTracker("run", tmp_path, pytest.fail), step)
    first, resumed, afresh = (given["id"] for given in asked)
    assert first == resumed != afresh and "theirs" not in (first, afresh) and asked[1]["resume"] == "allow"


def test_wandb_is_written_on_the_rank_that_has_the_users_run(tmp_path):
    import wandb

    def train_on(rank):
        if rank == 1:
            wandb.init(dir=tmp_path / "theirs")
        toy = Toy()
        with fp8guard.attach(toy.model, toy.optimizer, run_dir=tmp_path / "run", trackers="wandb") as guard:
            toy.guarded(guard, 4)
        wandb.teardown()

    wandb.teardown()
    run_ranks(2, train_on)
    assert list(read_wandb(tmp_path)[0]["fp8guard/loss"]) == list(range(4))


def test_a_long_run_stays_under_the_cap_of_databricks_with_its_peaks_and_actions(tmp_path, monkeypatch):
    import mlflow

    from fp8guard.trackers.mlflow import MlflowTracker

    points = []
    monkeypatch.setenv("MLFLOW_RUN_ID", "theirs")
    monkeypatch.setattr(mlflow, "get_tracking_uri", lambda: "databricks")
    monkeypatch.setattr(mlflow, "MlflowClient", MagicMock())
    mlflow.MlflowClient().log_batch = lambda _, metrics, **__: points.extend(metrics)
    client = MlflowTracker("run", tmp_path, pytest.fail)
    for first in range(0, 32_000, 500):
        steps = range(first, first + 500)
        rows = [Row(RUN, step, 0.0, {"loss": 2.0}, notable=step == 20_001) for step in steps]
        client.write(rows + [Row(LAYERS, at, 0.0, {"a/amax": float(at == 20_010)}) for at in steps[::10]])
    client.close(failed=False)
    steps = [point.step for point in points if point.key == "fp8guard/loss"]
    assert len(steps) == 1000 + 5 * 500 and {20_001, 31_999} <= set(steps)
    peaks = [point.value for point in points if point.key.endswith("amax")]
    assert len(peaks) <= 360 and sum(peaks) == 1


def test_tensorboard_gets_an_earlier_point_for_each_mark_that_a_restart_took_back(tmp_path):
    from fp8guard.trackers.tensorboard import TensorBoardTracker

    build_run(tmp_path, steps=90, faults={10: ("underflow", 0), 70: ("nan", 0)})
    (tmp_path / "tensorboard").mkdir()
    job(TensorBoardTracker("run", tmp_path, pytest.fail), 40)
    series, texts = read_tensorboard(tmp_path)
    del series["fp8guard/loss"]
    assert series == {"fp8guard/actions/skip": {40: 0}, "fp8guard_incidents/nonfinite": {40: 0}}
    assert list(texts) == ["fp8guard_incidents/step 70"]


def test_mlflow_takes_any_name_and_any_number(tmp_path):
    import mlflow

    from fp8guard.trackers.mlflow import MlflowTracker

    client = MlflowTracker("run", tmp_path, pytest.fail)
    values = {"experts[3]/amax": math.inf, "/../a=b": math.nan, "x." * 200 + "y/amax": 1.0, "a//": 2.0}
    with mlflow.start_run() as active:
        client.follow()
        client.write([Row(RUN, 7, 1.0, values)])
    assert len(read_mlflow(active.info.run_id)[0]) == len(values)


def test_trackers_and_a_callback_that_fail_or_hang_leave_training_as_it_was(tmp_path, monkeypatch, caplog):
    import wandb

    released, calls = threading.Event(), []

    def on_event(entry):
        calls.append(entry)
        sys.exit("bad") if len(calls) == 1 else released.wait()

    (tmp_path / "tensorboard").write_text("a file in the folder's place")
    monkeypatch.setattr(wandb, "init", lambda **_: threading.Event().wait())
    monkeypatch.setattr(tracking, "CLOSE_SECONDS", 1.0)
    monkeypatch.setattr(listener, "_CLOSE_SECONDS", 0.1)
    plain = Toy()
    plain.plain(12)
    expected, toy = plain.state(), Toy()
    options = {"clip_grad_norm": 1.0, "trackers": ["tensorboard", "wandb"], "on_event": on_event}
    with fp8guard.attach(toy.model, toy.optimizer, run_dir=tmp_path, **options) as guard:
        toy.guarded(guard, 12)
    assert differing(toy.state(), expected) == []
    for text in (
        "cannot write to tensorboard",
        "wandb is still busy",
        "raised SystemExit",
        "has not returned",
    ):
        eventually(lambda text=text: caplog.text.count(text) == 1)
    released.set()


def test_layers_of_other_ranks_are_digested_and_their_series_are_bounded(tmp_path):
    import numpy as np

    reader = digest.Digest(tmp_path)
    with SyntheticRun(tmp_path, layers=40) as run:
        stage = Recorder(tmp_path, info={}, tensors=[("late", "input", "")], rank=1, lead=False, warn=print)
        stage.record(3, {}, {"overflow_ratio": np.array([1e9])}, incident=False)
        stage.close("finished")
        for layer in range(30):
            run.advance(9)
            run.fault("overflow", layer)
            run.recover()
    rows = reader.rows(0, 300)
    layers = {key.partition("/")[0] for row in rows if row.section == "fp8guard_layers" for key in row.values}
    assert len(layers - {digest.ALL_LAYERS}) == digest.MAX_LAYERS
    assert [row.values["worst_layer/overflow_ratio"] for row in rows if row.step == 3] == [1e9]
    assert sum(bool(row.texts) for row in rows) == 30 and reader.rows(300, 300) == []


def test_a_script_that_never_closes_its_guard_still_writes_its_last_steps(tmp_path):
    code = """
import sys, torch, fp8guard
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
guard = fp8guard.attach(model, optimizer, run_dir=sys.argv[1], expect_fp8=False, trackers=["tensorboard"])
for _ in range(5):
    (loss := model(torch.ones(2)).square().sum()).backward()
    guard.step(loss)
"""
    with script(code, tmp_path) as process:
        assert process.wait(120) == 0
    assert list(read_tensorboard(tmp_path)[0]["fp8guard/loss"]) == list(range(5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trackers": ["comet"]}, "tensorboard, wandb, mlflow, and not 'comet'"),
        ({"trackers": ["mlflow"]}, "pip install mlflow"),
        ({"on_event": "print"}, "on_event must be callable"),
        ({"name": " "}, "name must match pattern"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(tmp_path, monkeypatch, options, message):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    toy = Toy()
    with pytest.raises(fp8guard.GuardError, match=message):
        fp8guard.attach(toy.model, toy.optimizer, run_dir=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
