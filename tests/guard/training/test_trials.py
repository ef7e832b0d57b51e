"""A rollback on the loss needs a trial that the snapshot wins."""

import copy

import pytest
import torch
import torch.nn.functional as F

import fp8guard
from fp8guard.hooks.storage import plain_parts
from fp8guard.record.checkpoints import CheckpointRecord
from fp8guard.rules.loss_threshold import LossThreshold
from fp8guard.training.decide.trial.comparison import Comparison
from fp8guard.training.distributed import host_memory
from tests.support.classifier import Classifier, lines
from tests.support.parallel import LAYOUTS
from tests.support.processes import run_ranks
from tests.support.toys import Toy, differing, interventions

either_way = pytest.mark.parametrize("replay", [False, True])


def until_on_snapshot(job, guard):
    """Train until the next step's passes belong to the snapshot. Returns the present weights."""
    seen = []
    with job.optimizer.register_step_post_hook(lambda *_: seen.append(job.weights())):
        while not lines(guard.run_dir, kind="trial"):
            assert job.train(guard, 1)[0].step < 120
    return seen[-1]


def compiled():
    job = Classifier()
    job.model.compile(backend="eager")
    return job


@either_way
def test_ruined_weights_lose_their_trial_and_the_journal_gives_both_losses(trained, run_dir, replay):
    job, guard = trained(95)
    job.ruin()
    decisions = job.train(guard, 20, replay)
    (rollback,) = lines(run_dir, action="rollback")
    assert (rollback["restored_step"], rollback["cause"]) == (90, "weights")
    assert rollback["snapshot_loss"] < 0.8 and rollback["present_loss"] > 5
    assert decisions[-1].signals["loss"] < 0.8 and not lines(run_dir, action="lr")


@either_way
def test_harder_data_wins_its_trial_and_is_accepted_with_one_more_alert(trained, run_dir, replay):
    job, guard = trained()
    job.noise = 8
    job.train(guard, 300, replay)
    spike, accepted = lines(run_dir, action="alert")
    assert (spike["rule"], accepted["cause"]) == ("loss-spike", "data")
    assert accepted["snapshot_loss"] > 2 and accepted["present_loss"] > 2
    assert job.updates == 400 - (0 if replay else 2) and not lines(run_dir, action="rollback")


@either_way
def test_the_weights_are_still_guarded_soon_after_a_change_of_data(trained, run_dir, replay):
    job, guard = trained()
    job.noise = 4
    job.train(guard, 30, replay)
    job.ruin()
    assert job.train(guard, 40, replay)[-1].signals["loss"] < 1.7
    assert [line["restored_step"] > 100 for line in lines(run_dir, action="rollback")] == [True]


@either_way
def test_older_weights_that_are_merely_less_sure_do_not_win(trained, run_dir, replay):
    job, guard = trained(250, snapshot_every=1000)
    job.teacher = job.teacher.roll(1, 1)
    job.train(guard, 60, replay)
    assert job.updates >= 306 and not lines(run_dir, action="rollback")


@pytest.mark.parametrize("length", range(1, 12))
def test_a_burst_of_hard_data_is_never_rolled_back_wherever_it_ends(trained, run_dir, length):
    job, guard = trained()
    job.noise = 20
    job.train(guard, length)
    job.noise = 1
    job.train(guard, 40)
    assert job.updates >= 136 + length and not lines(run_dir, action="rollback")


def test_bursts_that_keep_coming_cost_one_trial(trained):
    job, guard = trained()
    for _ in range(6):
        job.noise = 20
        job.train(guard, 10)
        job.noise = 1
        job.train(guard, 70)
    assert job.updates == 578


@either_way
def test_weights_that_a_burst_has_unsettled_are_left_to_mend(trained, run_dir, replay):
    job, guard = trained()
    for length in (3, 8, 20, 30, 12):
        job.noise = 20
        job.train(guard, length, replay)
        job.noise = 1
        job.train(guard, 60, replay)
    assert not lines(run_dir, action="rollback")


@pytest.mark.te
def test_a_lost_trial_leaves_every_bit_as_if_its_batches_had_been_skipped(attach, run_dir):
    def train(name, rules):
        toy = Toy()
        guard = attach(toy, rules, run_dir=run_dir / name)
        toy.guarded(guard, 40)
        dropped = []
        for index in range(40, 52):
            if rules and index in skipped:  # with no pass, so that FP8 state and buffers stay too
                continue
            torch.manual_seed(index)
            dropped += [index] * (not guard.step(toy.backward(index) + 5).updated)
        return toy.state(), dropped

    tried, skipped = train("tried", None)
    assert len(skipped) == 2 and differing(tried, train("plain", "rules: []")[0]) == []


def save(job, guard):
    return {name: tensor.clone() for name, tensor in job.model.state_dict().items()}


def evaluate(job, guard):
    with torch.no_grad():
        job.loss()
    return job.weights()


def save_the_guard(job, guard):
    guard.state_dict()
    return job.weights()


def close(job, guard):
    guard.close()
    assert not job.model._forward_pre_hooks and not job.model[0]._state_dict_pre_hooks
    return job.weights()


def copy_the_model(job, guard):
    return {name: parameter.detach() for name, parameter in copy.deepcopy(job.model).named_parameters()}


@pytest.mark.parametrize("look", [save, evaluate, save_the_guard, close, copy_the_model])
def test_whoever_looks_between_the_steps_of_a_trial_sees_the_present_weights(trained, look):
    job, guard = trained()
    job.noise = 8
    present = until_on_snapshot(job, guard)
    assert differing(present, look(job, guard)) == []


@pytest.mark.parametrize("make", [Classifier, compiled])
def test_a_trial_saves_the_present_weights_and_never_overwrites_those_that_the_user_loads(trained, make):
    job, guard = trained(job=make())
    best = save(job, guard)
    job.noise = 8
    assert differing(until_on_snapshot(job, guard), save(job, guard)) == []
    job.train(guard, 1)
    job.model.load_state_dict(best)
    guard.close()
    assert differing(best, job.weights()) == []


def test_a_model_that_is_never_called_gets_no_trial_and_loses_no_update(trained, run_dir):
    job, guard = trained()
    first, _, last = job.model
    job.forward = lambda x: F.linear(F.gelu(F.linear(x, first.weight, first.bias)), last.weight, last.bias)
    job.ruin()
    job.train(guard, 20)
    assert job.updates == 120 and "Pass replay=" in lines(run_dir, action="alert")[-1]["reason"]


@pytest.mark.parametrize(("hard", "easy"), [(3, 2), (3, 3), (3, 4), (3, 5), (5, 5), (6, 4)])
def test_easy_and_hard_data_that_take_turns_do_not_fool_a_trial(trained, run_dir, hard, easy):
    job, guard = trained()
    for step in range(200):
        job.noise = 5 if step % (hard + easy) < hard else 1
        job.train(guard, 1)
    assert job.updates >= 294 and not lines(run_dir, action="rollback")


@either_way
@pytest.mark.parametrize("block", [30, 50, 100])
def test_forgetting_a_source_that_then_returns_is_no_divergence(trained, run_dir, replay, block):
    job, guard = trained(snapshot_every=150)
    sources = job.teacher + torch.randn(16, 8), job.teacher
    for step in range(500):
        job.teacher = sources[step // block % 2]
        job.train(guard, 1, replay)
    assert not lines(run_dir, action="rollback")


def test_a_loop_that_saves_and_evaluates_after_every_step_still_gets_its_trial(trained, run_dir):
    job, guard = trained()
    job.ruin()
    for _ in range(20):
        job.train(guard, 1)
        save(job, guard)
        evaluate(job, guard)
    assert len(lines(run_dir, action="rollback")) == 1


def test_a_loop_that_saves_within_every_step_still_gets_its_trial(trained, run_dir):
    job, guard = trained()
    job.ruin()
    for _ in range(20):
        loss = job.loss()
        loss.backward()
        save(job, guard)
        guard.step(loss)
    assert len(lines(run_dir, action="rollback")) == 1


def test_without_room_for_a_trial_training_goes_on_and_the_last_sound_checkpoint_is_kept(
    trained, run_dir, monkeypatch
):
    job, guard = trained(108, checkpoint_every=6, keep_checkpoints=1)
    monkeypatch.setattr(host_memory, "available", lambda: 0)
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Full", (), {"free": 0}))
    job.ruin()
    job.schedule = lambda step: 1e-4  # so that it does not mend
    job.train(guard, 40)
    guard.close()
    (alert,) = lines(run_dir, rule="loss-diverged")
    kept = sorted(path.name for path in (run_dir / "checkpoints").iterdir())
    assert alert["action"] == "alert" and "no room" in alert["reason"]
    assert job.updates == 148 and len(kept) == 2 and f"{kept[0]} is kept" in alert["reason"]
    assert [each.verdict for each in CheckpointRecord.read(run_dir).listed()] == ["good", "suspect"]


def test_a_replay_that_fails_leaves_the_trial_to_batches_of_its_own(trained, run_dir):
    job, guard = trained()
    job.ruin()
    for job.step in range(100, 120):
        loss = job.loss()
        loss.backward()
        guard.step(loss, replay=lambda: 1 / 0)
    assert len(lines(run_dir, action="rollback")) == 1


@pytest.mark.parametrize("rules", [None, "rule"])
def test_observing_says_that_it_would_try_a_rollback_and_changes_nothing(trained, run_dir, rules):
    own = (
        "rules: [{name: r, when: loss > 5, for: 3, action: rollback, rollback: {trial: true}, mode: observe}]"
    )
    job, guard = trained(rules=own) if rules else trained(mode="observe")
    job.ruin()
    decisions = job.train(guard, 10, replay=True)
    assert lines(run_dir, action="rollback")[0]["message"].endswith("-> would try a rollback")
    assert any("rollback" in each.proposed for each in decisions)
    assert job.updates == 110 and not any(each.actions for each in decisions)


def test_an_observing_rule_spends_no_budget_and_holds_back_no_snapshot(trained, run_dir):
    rules = "rules: [{name: r, when: loss > 0, action: [skip, stop], mode: observe}]"
    job, guard = trained(120, rules)
    assert job.updates == 120 and job.train(guard, 1)[0].signals["snapshot_age"] <= 10
    assert {(line["action"], line["applied"]) for line in lines(run_dir, rule="r")} == {
        ("skip", False),
        ("stop", False),
    }


@either_way
@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
def test_all_ranks_hold_a_trial_together(layout, tmp_path, replay):
    def train(rank):
        trainer = layout(rank)
        with trainer.attach(tmp_path, snapshot_every=5, clip_grad_norm=1.0) as guard:
            decisions = trainer.guarded(guard, 14, replay)
            for name, parameter in trainer.net.named_parameters():
                if name.endswith("head.weight"):
                    plain_parts(parameter)[""].mul_(-12)
            for _ in range(15):
                decisions += trainer.guarded(guard, 1, replay)
                if rank == 0:  # as a trainer saves
                    guard.state_dict()
        return [(each.actions, each.signals["loss"]) for each in decisions], trainer.replicas()

    (decisions, replicas), (others, other_replicas) = run_ranks(2, train)
    assert decisions == others and differing(replicas, other_replicas) == []
    (rollback,) = lines(tmp_path, action="rollback")
    assert rollback["restored_step"] == 10 and rollback["present_loss"] > 2 * rollback["snapshot_loss"]
    assert decisions[-1][1] < 2.3


def test_a_change_announced_on_one_rank_is_accepted_on_all(tmp_path):
    def train(rank):
        job = Classifier()
        job.model = torch.nn.parallel.DistributedDataParallel(job.model)
        with fp8guard.attach(job.model, job.optimizer, run_dir=tmp_path, expect_fp8=False) as guard:
            job.train(guard, 60)
            if rank == 1:
                guard.expect_change()
            job.noise = 8
            job.train(guard, 30)

    run_ranks(2, train)
    assert interventions(tmp_path) == []


def test_a_loss_that_has_fallen_a_long_way_still_counts_while_it_is_many_times_its_level():
    comparison = Comparison(LossThreshold(), level=0.006, spread=0.001, raised=12.0)
    assert comparison.snapshot_wins(3.2, 0.006, 3) and not comparison.snapshot_wins(0.3, 0.006, 3)
