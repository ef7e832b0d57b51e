"""Megatron-Bridge's own `pretrain()` through `fp8guard run`, on two ranks.

Set MEGATRON_LM as for test_pretrain.py, and MEGATRON_BRIDGE to the `src` folder of a checkout of 0.7. Its
dependencies must be importable.
"""

import os
import pickle

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fp8guard.record import RunReader
from fp8guard.record.checkpoints import CheckpointRecord
from tests.support.launches import ROOT, launch
from tests.support.toys import interventions, journal

CHECKOUTS = [os.environ.get("MEGATRON_LM"), os.environ.get("MEGATRON_BRIDGE")]
pytestmark = pytest.mark.skipif(not all(CHECKOUTS), reason="needs MEGATRON_LM and MEGATRON_BRIDGE")


@pytest.fixture
def pretrain(tmp_path, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", "1")

    def run(jobs, *options):
        (tmp_path / "jobs").write_bytes(pickle.dumps({key: (tmp_path, *job) for key, job in jobs.items()}))
        script, path = (
            ["-m", "tests.support.trainers.bridge", "jobs"],
            [*CHECKOUTS, ROOT / "examples/without_gpu"],
        )
        done = launch(*options, *script, cwd=tmp_path, path=path)
        assert done.returncode == 0, done.stderr[-6000:]
        return {key: ranks[1] for key, ranks in pickle.loads((tmp_path / "jobs.out").read_bytes()).items()}

    return run


def test_it_drops_a_nan_goes_back_to_its_checkpoint_and_resumes_in_one_run_directory(pretrain, tmp_path):
    saving = {"save_interval": 10, "most_recent_k": 1}
    runs = pretrain(
        {"first": (44, saving, {5: "nan", 35: "ruin"}), "more": (46, saving, {})}, "--snapshot-every", 0
    )
    run_dir, losses = tmp_path / "fp8guard", runs["first"]["losses"]
    reader, events = RunReader(run_dir), journal(run_dir)
    (rollback,) = (event for event in events if event["action"] == "rollback")
    board = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("fp8guard/rollbacks")

    assert interventions(run_dir)[0] == (5, "nonfinite", "skip")
    assert "rerun: loss nan; outside FP8: loss nan" in next(e["evidence"] for e in events if e["action"])
    assert rollback["restored_step"] == 30 and losses[35] > 3 * losses[34] and losses[43] < losses[30]
    assert list(losses) == list(range(44)) and list(runs["more"]["losses"]) == [44, 45]
    assert reader.run_series("loss").steps.tolist() == list(range(46))
    assert reader.run_series("val_loss").steps.tolist() == [8, 16, 24, 32, 40]
    assert (board[-1].step, board[-1].value) == (46, 1) and reader.state()["status"] == "finished"
    assert not any("afresh" in event["message"] for event in events)


def test_it_restarts_from_the_good_checkpoint_that_its_rotation_wanted_gone_and_stops(pretrain, tmp_path):
    (tmp_path / "rules.yaml").write_text(
        "rules: [{name: nan, when: nonfinite, action: skip}, {name: end, when: step == 42, action: stop}]"
    )
    saving = {"save_interval": 10, "most_recent_k": 1}
    jobs = {"first": (50, saving, {30: "nan-weights", 31: "exit"}), "again": (50, saving, {})}
    runs = pretrain(jobs, "--rules", "rules.yaml")
    kept = CheckpointRecord.read(tmp_path / "fp8guard").listed()

    assert list(runs["again"]["losses"]) == list(range(20, 43)) and runs["again"]["exit_code"] == 93
    assert runs["again"]["losses"][20] == pytest.approx(runs["first"]["losses"][20], abs=1e-3)
    assert len(kept) == len(list(tmp_path.glob("iter_*"))) <= 2 and kept[-1].step == 43
