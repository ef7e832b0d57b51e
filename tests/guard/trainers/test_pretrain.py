"""Megatron-LM's own pretrain_gpt.py through `fp8guard run`, on two ranks.

No wheel for this Python holds it. Set MEGATRON_LM to a checkout whose dataset helpers are built.
"""

import os
import pickle
import sys
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fp8guard.record import RunReader
from tests.support.launches import ROOT, RUN, launch
from tests.support.toys import interventions, journal

CHECKOUT = os.environ.get("MEGATRON_LM")
pytestmark = pytest.mark.skipif(not CHECKOUT, reason="needs MEGATRON_LM")
OVERLAPPED = ("--overlap-grad-reduce", "--overlap-param-gather")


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


def test_it_recovers_logs_saves_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", "1")
    layouts = {
        "overlapped": [*OVERLAPPED, "--tensorboard-dir", tmp_path / "board"],
        "stages": ["--pipeline-model-parallel-size", 2, "--ckpt-format", "torch"],
    }
    jobs = {}
    for name, flags in layouts.items():
        jobs[name] = saving(tmp_path / name, 36, *flags), {5: "nan", 20: "ruin"}
        jobs[f"{name}-resumed"] = saving(tmp_path / name, 38, *flags), {}
    outcomes = pretrain(tmp_path, jobs, "--snapshot-every", 4)

    for name in layouts:
        reader, (losses, _) = RunReader(tmp_path / name / "fp8guard"), outcomes[name][1]
        actions = [action for _, _, action in interventions(tmp_path / name / "fp8guard")]
        assert interventions(tmp_path / name / "fp8guard")[0] == (5, "nonfinite", "skip")
        assert actions.count("rollback") == 1 and losses[20] > 3 * losses[19] > 3 * losses[35]
        assert list(outcomes[f"{name}-resumed"][1][0]) == [36, 37]
        assert reader.run_series("loss").steps.tolist() == list(range(38))
        assert reader.run_series("loss").values[0] == pytest.approx(losses[0])
        assert reader.run_series("val_loss").steps.tolist() == [8, 16, 24, 32]
        assert reader.run_series("fp8_layers").values.tolist() == [8] * 38
        assert reader.name == name and reader.state()["status"] == "finished"
        assert not any("afresh" in event["message"] for event in journal(tmp_path / name / "fp8guard"))
    rollbacks = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("fp8guard/rollbacks")
    assert [(each.step, each.value) for each in (rollbacks[0], rollbacks[-1])] == [(1, 0), (38, 1)]


def test_observing_is_bit_identical(tmp_path):
    jobs = {"only": (["--train-iters", 22, *OVERLAPPED], {19: "ruin"})}
    plain = pretrain(tmp_path, jobs, command=[sys.executable])["only"]
    observed = pretrain(tmp_path, jobs, "--mode", "observe", "--snapshot-every", 4, "--run-dir", "run")[
        "only"
    ]

    assert interventions(tmp_path / "run")
    for (losses, weights), (same_losses, same_weights) in zip(plain, observed, strict=True):
        assert losses == same_losses and weights == same_weights
