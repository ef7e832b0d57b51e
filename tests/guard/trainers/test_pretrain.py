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
