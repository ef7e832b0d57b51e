import pytest
import torch
from megatron.core.rerun_state_machine import RerunMode

from tests.support.processes import run_ranks
from tests.support.toys import differing, interventions, journal
from tests.support.trainers.megatron import train_here


@pytest.fixture
def trainer():
    return "megatron"


GO_BACK = "rules:\n  - {name: back, when: step == 7, action: rollback}\n"


@pytest.mark.parametrize(
    ("ranks", "how"),
    [(1, {"chained": False}), (1, {"chained": False, "dtype": torch.float32}), (2, {"sharded": True})],
    ids=["bf16", "fp32", "distributed-optimizer"],
)
def test_a_rollback_restores_weights_masters_and_moments(runs, ranks, how):
    def train(job):
        return run_ranks(ranks, lambda _: train_here(job, **how))

    rolled_back = train(runs.job(8, GO_BACK))
    restored = next(event["restored_step"] for event in journal(runs.run_dir) if event["action"])
    then = train(runs.job(restored, guard=False))

    assert 0 < restored < 7
    assert [differing(a.state, b.state) for a, b in zip(then, rolled_back, strict=True)] == [[]] * ranks


def test_a_loss_on_the_last_stage_alone_moves_every_stage(runs):
    job = runs.job(3, faults={2: "nan"}, accumulate=2)
    first, last = run_ranks(2, lambda _: train_here(job, stages=2))

    assert first.losses == {} and interventions(runs.run_dir)[0] == (1, "nonfinite", "skip")
    assert runs.causes() == {1: "data"}
    assert runs.series("loss")[0] == pytest.approx((last.losses[0] + last.losses[1]) / 2)
    assert runs.series("tokens") == [128] * 3
    assert float(first.state["0/step"]) == float(last.state["0/step"]) == 2
    assert {"stage0.task.first", "stage1.task.first"} <= set(runs.reader().layers())


def checked(job, ranks=1, **machine):
    how = {"check_for_nan_in_grad": True, "machine": {"mode": RerunMode.VALIDATE_RESULTS, **machine}}
    return run_ranks(ranks, lambda _: train_here(job, **how))


@pytest.mark.parametrize("mode", [RerunMode.DISABLED, RerunMode.VALIDATE_RESULTS])
def test_megatrons_own_check_no_longer_ends_the_job(runs, mode):
    checked(runs.job(3, faults={1: "nan"}), mode=mode)

    assert interventions(runs.run_dir)[0] == (1, "nonfinite", "skip") and runs.status() == "finished"
    assert runs.series("tokens") == [64] * 3 and runs.causes() == {1: "data"}


def test_megatron_still_names_a_gpu_with_transient_errors_and_exits_at_the_third(runs, tmp_path, monkeypatch):
    def ask(action, *_):
        (tmp_path / f"{action}-{torch.distributed.get_rank()}").touch()

    monkeypatch.setattr("fp8guard.training.launcher.ask_fault_tolerant_launcher", ask)
    job = runs.job(9, faults={3: "glitch", 7: "glitch", 11: "glitch"})
    codes = checked(job, 2, result_rejected_tracker_filename=tmp_path / "rejected")
    named = [event for event in journal(runs.run_dir) if "may be faulty" in event["message"]]

    assert [event["step"] for event in named] == [1, 3, 5] and "on rank 1 (" in named[0]["message"]
    assert [path.name for path in tmp_path.glob("Exclude*")] == ["ExcludeThisNode-1"]
    assert codes == [17, 17] and len(runs.series("loss")) == 5
    assert (tmp_path / "rejected").read_text().upper().count("FIRST_RERUN_NOT_REPRODUCIBLE") == 3


def test_nans_that_come_and_go_on_all_replicas_at_once_are_not_blamed_on_a_gpu(runs):
    job = runs.job(7, faults=dict.fromkeys((2, 3, 6, 7, 10, 11), "glitch"), guard={"replay": False})
    checked(job, 2)

    assert len(runs.series("loss")) == 7 and runs.status() == "finished"
    assert not any("may be faulty" in event["message"] for event in journal(runs.run_dir))


@pytest.mark.parametrize(("stride", "code"), [(2, 16), (1, None)], ids=["one-replica", "all"])
def test_a_lasting_nan_on_one_replica_alone_is_left_to_megatron_to_try_on_another_gpu(runs, stride, code):
    faults = dict.fromkeys(range(3 - stride % 2, 22, stride), "nan")
    job = runs.job(11, "rules: [{name: nan, when: nonfinite, action: skip}]", faults=faults)
    job.guard["replay"] = False
    ranks = checked(job, 2)

    assert [each if isinstance(each, int) else None for each in ranks] == [code] * 2
    assert len(runs.series("loss")) == (9 if code else 11)


def test_stages_hold_a_trial_together(runs):
    job = runs.job(36, faults={42: "ruin"}, accumulate=2, guard={"replay": False})
    _, last = run_ranks(2, lambda _: train_here(job, stages=2))
    (rollback,) = (event for event in journal(runs.run_dir) if event["action"] == "rollback")
    lent = [event["step"] for event in journal(runs.run_dir) if "on trial" in event["message"]]
    then = last.weights[2 * rollback["restored_step"]]

    assert lent and all(last.weights[2 * step + part].equal(then) for step in lent for part in (0, 1))
    assert runs.series("loss")[22] > 10 > 2.5 > runs.series("loss")[-1]
