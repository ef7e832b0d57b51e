import pytest
import torch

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

    assert first.losses == {} and interventions(runs.run_dir) == [(1, "nonfinite", "skip")]
    assert runs.series("loss")[0] == pytest.approx((last.losses[0] + last.losses[1]) / 2)
    assert runs.series("tokens") == [128] * 3
    assert float(first.state["0/step"]) == float(last.state["0/step"]) == 2
    assert {"stage0.task.first", "stage1.task.first"} <= set(runs.reader().layers())


def test_megatrons_own_fatal_check_is_taken_over(runs):
    runs.train(3, faults={1: "nan"}, how={"check_for_nan_in_grad": True})

    assert interventions(runs.run_dir) == [(1, "nonfinite", "skip")] and runs.status() == "finished"
    assert any("check_for_nan_in_grad" in event["message"] for event in journal(runs.run_dir))


def test_stages_hold_a_trial_together(runs):
    job = runs.job(36, faults={42: "ruin"}, accumulate=2)
    _, last = run_ranks(2, lambda _: train_here(job, stages=2))
    (rollback,) = (event for event in journal(runs.run_dir) if event["action"] == "rollback")
    lent = [event["step"] for event in journal(runs.run_dir) if "on trial" in event["message"]]
    then = last.weights[2 * rollback["restored_step"]]

    assert lent and all(last.weights[2 * step + part].equal(then) for step in lent for part in (0, 1))
    assert runs.series("loss")[22] > 10 > 2.5 > runs.series("loss")[-1]
