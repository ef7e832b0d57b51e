"""Megatron-LM's own pretrain_gpt.py through `fp8guard run`, on two ranks.

No wheel holds it. Set MEGATRON_LM to a checkout of 0.20 or later whose dataset helpers are built.
Before every pass of a layer, these jobs also make the check of hooks that Megatron's local graphs make.
"""

import os
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fp8guard.record import RunReader
from fp8guard.record.checkpoints import CheckpointRecord
from tests.support.launches import ROOT, RUN, launch
from tests.support.toys import interventions, journal

CHECKOUT = os.environ.get("MEGATRON_LM")
pytestmark = pytest.mark.skipif(not CHECKOUT, reason="needs MEGATRON_LM")
SHARDED = "--use-distributed-optimizer"
OVERLAPPED = f"{SHARDED} --overlap-grad-reduce --overlap-param-gather"
FSDP = "--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params --ckpt-format fsdp_dtensor"
LAYOUTS = {
    "overlapped": OVERLAPPED,
    "stages": f"{SHARDED} --pipeline-model-parallel-size 2 --ckpt-format torch",
    "fsdp": FSDP,
    "fsdp-2": f"{FSDP} --megatron-fsdp-version 2 --megatron-fsdp-main-grads-dtype bf16",
    "tensor": f"{SHARDED} --tensor-model-parallel-size 2",
    "interleaved": f"{OVERLAPPED} --pipeline-model-parallel-size 2 --num-layers 4 "
    "--num-layers-per-virtual-pipeline-stage 1",
    "experts": f"{OVERLAPPED} --num-experts 4 --expert-model-parallel-size 2 --moe-grouped-gemm "
    "--disable-bias-linear --moe-aux-loss-coeff 0.01 --moe-router-enable-expert-bias "
    "--moe-router-score-function sigmoid",
    "mxfp8": f"{OVERLAPPED} --fp8-recipe mxfp8 --fp8-format e4m3 --fp8-param-gather "
    "--reuse-grad-buf-for-mxfp8-param-ag --hidden-size 64 --lr 1e-3",
}


def pretrain(folder, jobs, *options, command=RUN):
    (folder / "jobs").write_bytes(pickle.dumps(jobs))
    script = ["-m", "tests.support.trainers.pretrain", f"{CHECKOUT}/pretrain_gpt.py", folder / "jobs"]
    done = launch(
        *options, *script, cwd=folder, command=command, path=[CHECKOUT, ROOT / "examples/without_gpu"]
    )
    assert done.returncode == 0, done.stderr[-6000:]
    outcomes = pickle.loads((folder / "jobs.out").read_bytes())
    return {name: [SimpleNamespace(**rank) for rank in ranks] for name, ranks in outcomes.items()}


def saving(folder, iterations, *more):
    return ["--train-iters", iterations, "--save", folder, "--load", folder, "--save-interval", 100, *more]


def actions(run_dir):
    return [(step, action) for step, _, action in interventions(run_dir) if action != "alert"]


def test_it_recovers_logs_saves_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", "1")
    names, jobs = ("overlapped", "stages", "fsdp"), {}
    for name in names:
        flags = [*LAYOUTS[name].split(), "--tensorboard-dir", tmp_path / name / "board"]
        jobs[name] = saving(tmp_path / name, 36, *flags), {5: "nan", 21: "ruin"}
        jobs[f"{name}-resumed"] = saving(tmp_path / name, 38, *flags), {}
    outcomes = pretrain(tmp_path, jobs, "--snapshot-every", 4)

    for name in names:
        run_dir = tmp_path / name / "fp8guard"
        reader, losses = RunReader(run_dir), outcomes[name][1].losses
        assert interventions(run_dir)[0] == (5, "nonfinite", "skip"), name
        assert [action for _, action in actions(run_dir)].count("rollback") == 1
        assert losses[21] > 3 * losses[20] > 3 * losses[35]
        assert list(outcomes[f"{name}-resumed"][1].losses) == [36, 37]
        assert reader.run_series("loss").steps.tolist() == list(range(38))
        assert reader.run_series("loss").values[0] == pytest.approx(losses[0])
        assert reader.run_series("val_loss").steps.tolist() == [8, 16, 24, 32]
        assert reader.run_series("fp8_layers").values.tolist() == [8] * 38
        assert reader.name == name and reader.state()["status"] == "finished"
        assert not any("afresh" in event["message"] for event in journal(run_dir))
    rollbacks = EventAccumulator(str(tmp_path / "overlapped/board")).Reload().Scalars("fp8guard/rollbacks")
    assert [(each.step, each.value) for each in (rollbacks[0], rollbacks[-1])] == [(1, 0), (38, 1)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ruined_weights_are_rolled_back_and_no_evaluation_meets_a_trials(layout, tmp_path):
    flags = [*LAYOUTS[layout].split(), "--train-iters", 46, "--eval-interval", 1]
    jobs = {"only": (flags, {5: "nan", 13: "nan-weights", 29: "ruin"})}
    run = pretrain(tmp_path, jobs, "--snapshot-every", 4, "--run-dir", "run", "--no-replay")["only"][1]
    first, second = (event for event in journal(tmp_path / "run") if event["action"] == "rollback")
    lent = [step for step in range(29, second["step"] + 1) if run.losses[step] < 2 * run.losses[28]]

    assert first["step"] == 13 and second["restored_step"] <= 29 and run.losses[29] > 3 * run.losses[28]
    for event in (first, second):
        assert run.losses[event["step"] + 1] == pytest.approx(run.losses[event["restored_step"]], abs=0.06)
    assert lent and all(
        run.losses[s] == pytest.approx(run.losses[second["restored_step"]], abs=0.06) for s in lent
    )
    assert all(run.evaluations[step] > 3 * run.losses[28] for step in range(29, second["step"] + 1))
    assert run.losses[45] < run.losses[28]
    assert not any("no optimizer holds" in event["message"] for event in journal(tmp_path / "run"))


@pytest.mark.parametrize("clip", [1, 0])
def test_a_nan_gradient_in_detached_prediction_heads_is_dropped(clip, tmp_path):
    flags = f"{SHARDED} --mtp-num-layers 1 --mtp-detach-heads --position-embedding-type rope --train-iters 4"
    jobs = {"only": ([*flags.split(), "--clip-grad", clip], {2: ("mtp", (0, 1))})}
    ranks = pretrain(tmp_path, jobs, "--run-dir", "run")["only"]

    assert set(actions(tmp_path / "run")) == {(2, "skip")}
    assert all(np.isfinite(weight).all() for run in ranks for weight in run.weights.values())


def test_an_interrupted_job_is_freed_and_is_not_recorded_as_finished(tmp_path):
    jobs = {
        name: (
            [*LAYOUTS["overlapped"].split(), "--train-iters", 9, "--tensorboard-dir", name],
            {at: "restart"},
        )
        for name, at in {"at-once": 0, "later": 6}.items()
    }
    for name, ranks in pretrain(tmp_path, jobs).items():
        assert [run.freed for run in ranks] == [True, True], name
        assert RunReader(tmp_path / name / "fp8guard").state()["status"] not in ("finished", "running")


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "fsdp-2"])
def test_observing_is_bit_identical_though_reruns_find_the_cause(layout, tmp_path):
    jobs = {"only": (["--train-iters", 22, *LAYOUTS[layout].split()], {19: "ruin"})}
    plain = pretrain(tmp_path, jobs, command=[sys.executable])
    observed = pretrain(tmp_path, jobs, "--mode", "observe", "--snapshot-every", 4, "--run-dir", "run")

    assert interventions(tmp_path / "run") and plain == observed and plain["only"][0].weights
    causes = {event["step"]: event.get("cause") for event in journal(tmp_path / "run") if event.get("cause")}
    assert causes.get(19) == (None if layout == "fsdp" else "weights")


def test_megatrons_own_error_injection_still_ends_the_job_with_its_code(tmp_path):
    flags = [*SHARDED.split(), "--train-iters", 30, "--error-injection-rate", 10]
    ranks = pretrain(tmp_path, {"only": (flags, {})}, "--run-dir", "run")["only"]

    assert [run.exit_code for run in ranks] == [17, 17]
    assert sum("may be faulty" in event["message"] for event in journal(tmp_path / "run")) >= 3


def listed(folder):
    return {each.step: each.verdict for each in CheckpointRecord.read(folder / "fp8guard").listed()}


NON_PERSISTENT = "--save-interval 100 --non-persistent-save-interval 10 --non-persistent-ckpt-type"
ROTATIONS = {
    "retained": f"{OVERLAPPED} --save-interval 10 --save-retain-interval 100",
    "torch-format": f"{SHARDED} --save-interval 10 --ckpt-format torch",
    "asynchronous": f"{SHARDED} --save-interval 10 --save-retain-interval 100 "
    "--async-save --async-strategy mcore",
    "non-persistent": f"{SHARDED} {NON_PERSISTENT} global",
    "local": f"{SHARDED} {NON_PERSISTENT} local --non-persistent-local-ckpt-dir local",
    "fsdp": f"{FSDP} --save-interval 10",
}


@pytest.mark.parametrize("kind", ROTATIONS)
def test_a_job_that_saved_ruined_weights_restarts_from_the_good_ones(kind, tmp_path, monkeypatch):
    if kind == "local":
        pytest.importorskip("nvidia_resiliency_ext")
    monkeypatch.setenv("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", "1")
    flags = saving(tmp_path, 44, *ROTATIONS[kind].split())
    jobs = {"first": (flags, {30: "nan-weights", 31: "exit"}), "again": (flags, {})}
    (tmp_path / "rules.yaml").write_text("rules: [{name: nan, when: nonfinite, action: skip}]")
    outcomes = pretrain(tmp_path, jobs, "--rules", "rules.yaml")
    first, again = outcomes["first"][1].losses, outcomes["again"][1].losses
    said = [event["message"] for event in journal(tmp_path / "fp8guard")]

    assert list(again) == list(range(20, 44)) and again[20] == pytest.approx(first[20], abs=1e-3)
    assert again[43] < again[20] and any("resuming from iter_0000020" in line for line in said)
    assert listed(tmp_path)[44] == "good" and "bad" not in listed(tmp_path).values()
    assert kind in ("torch-format", "fsdp") or 10 not in listed(tmp_path)


def test_a_non_persistent_save_does_not_rotate_the_newest_persistent_one_away(tmp_path):
    rotation = "--save-interval 4 --save-retain-interval 100 --non-persistent-save-interval 3"
    flags = saving(tmp_path, 16, *f"{SHARDED} {rotation} --non-persistent-ckpt-type global".split())
    pretrain(tmp_path, {"only": (flags, {10: "exit"})})

    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "8"
    assert (tmp_path / "iter_0000008").is_dir()


@pytest.mark.parametrize("layout", ["overlapped", "stages", "mxfp8"])
def test_with_no_snapshots_it_goes_back_to_its_own_checkpoint(layout, tmp_path, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", "1")
    flags = saving(tmp_path, 60, *LAYOUTS[layout].split(), "--save-interval", 10)
    run = pretrain(tmp_path, {"only": (flags, {23: "nan-weights", 45: "ruin"})}, "--snapshot-every", 0)[
        "only"
    ][1]
    events = [event for event in journal(tmp_path / "fp8guard") if event["action"] == "rollback"]

    assert list(run.losses) == list(range(60)) and len(events) == 2 and run.losses[45] > 3 * run.losses[44]
    assert events[0]["restored_step"] == 10 and run.losses[24] == pytest.approx(run.losses[10], abs=0.06)
    assert run.losses[59] < run.losses[44] + 0.06


def test_checkpoint_and_stop_save_in_megatrons_format_and_a_named_step_is_obeyed(tmp_path, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", "1")
    (tmp_path / "rules.yaml").write_text(
        "rules: [{name: save, when: step == 2, action: checkpoint},"
        " {name: end, when: step == 12, action: stop}]"
    )
    flags = saving(tmp_path, 21, *ROTATIONS["non-persistent"].split(), "--overlap-grad-reduce")
    jobs = {
        "first": (flags, {}),
        "again": (flags, {20: "exit"}),
        "named": ([*flags, "--ckpt-step", 3], {4: "exit"}),
    }
    outcomes = pretrain(tmp_path, jobs, "--rules", "rules.yaml")

    assert [run.exit_code for run in outcomes["first"]] == [93, 93]
    assert [min(ranks[1].losses) for ranks in outcomes.values()] == [0, 13, 3]


def test_a_lasting_nan_on_one_replica_is_saved_for_another_gpu_and_passed_on_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", "1")
    job = saving(tmp_path, 14, *SHARDED.split()), dict.fromkeys(range(2, 11), "nan")
    first, again = (ranks[1] for ranks in pretrain(tmp_path, {"first": job, "again": job}).values())

    assert (first.exit_code, max(first.losses)) == (16, 10)
    assert again.exit_code is None and list(again.losses) == [10, 11, 12, 13]
    assert np.isfinite(again.losses[13]) and (10, "skip") in actions(tmp_path / "fp8guard")
