"""What the guard makes of the loss, apart from trials: spikes, baselines, the start and the rate."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fp8guard
from benchmarks.healthy import train_guarded
from fp8guard.record import jsonfiles
from fp8guard.rules import load_rules
from fp8guard.trainers.micro_batches import MicroBatches
from fp8guard.training.recording.run_directory import lasting_cuts
from tests.support.classifier import Classifier, lines
from tests.support.runs import SyntheticRun
from tests.support.toys import Toy, autocast, differing, interventions

either_way = pytest.mark.parametrize("replay", [False, True])


@either_way
@pytest.mark.parametrize(
    "kind",
    [
        "conflicting-labels",
        "returning-source",
        "re-warm",
        "warm-restarts",
        "rare-mistakes",
        "dpo",
        "reinforce",
    ],
)
def test_healthy_training_is_left_alone(run_dir, kind, replay):
    assert train_guarded(kind, 0, replay, run_dir, snapshot_every=100).misses() == []


def test_every_spike_is_diagnosed_and_keeps_its_update_but_only_the_first_alerts(trained, run_dir):
    job, guard = trained()
    spikes = []
    for _ in range(3):
        job.noise = 20
        spikes += job.train(guard, 1, replay=True)
        job.noise = 1
        job.train(guard, 20, replay=True)
    assert [(each.cause, each.actions) for each in spikes] == [
        ("data", ("alert",)),
        ("data", ()),
        ("data", ()),
    ]
    assert job.updates == 163 and [line["step"] for line in lines(run_dir, kind="repeat")] == [121, 142]


def test_a_spike_that_a_rerun_does_not_repeat_is_skipped(trained):
    job, guard = trained()
    loss = 30 * job.loss()
    loss.backward()
    decision = guard.step(loss, replay=job.loss)
    assert (decision.cause, decision.updated) == ("transient", False)


def test_the_weights_are_not_blamed_for_a_batch_on_which_the_snapshot_is_worse(trained):
    job, guard = trained(snapshot_every=1000)
    job.noise = 3
    assert job.train(guard, 1, replay=True)[0].cause == "data"


def test_a_slow_lasting_rise_alerts_and_costs_nothing(trained, run_dir):
    job, guard = trained()
    for _ in range(300):
        job.noise += 0.005
        job.train(guard, 1)
    assert [(rule, action) for _, rule, action in interventions(run_dir)] == [("loss-rising", "alert")]


@pytest.mark.parametrize("rules", [None, "extends: strict"])
def test_a_rollback_restores_the_baselines_of_its_weights(trained, run_dir, rules):
    job, guard = trained(4, rules)
    guard.snapshot()
    assert job.train(guard, 150)[-1].signals["loss"] < 0.7
    guard.rollback()
    after = job.train(guard, 40)
    assert after[0].signals["loss"] > 1.7 and not any(each.actions for each in after)


def test_arming_keeps_the_baselines(trained, run_dir, ctl):
    job, guard = trained(mode="observe", snapshot_every=None)
    assert ctl(lambda: lines(run_dir, kind="mode") or job.train(guard, 1), "arm") == 0
    job.noise = 20
    assert job.train(guard, 1)[0].actions == ("alert",)


@pytest.mark.parametrize("rules", [None, "extends: strict"])
@pytest.mark.parametrize(("within", "after"), [(0, 0), (20, 0), (20, 11), (20, 20)])
def test_an_announced_change_is_accepted_with_no_trial_and_no_alert(trained, run_dir, rules, within, after):
    job, guard = trained(rules=rules)
    guard.expect_change(steps=within, reason="prose")
    job.train(guard, after)
    job.noise = 8
    job.train(guard, 200)
    assert interventions(run_dir) == [] and lines(run_dir, kind="expect-change")[0]["reason"] == "prose"
    job.ruin()
    job.model[2].weight.data.mul_(10)
    job.train(guard, 20)
    assert lines(run_dir, action="rollback")


def test_an_operator_can_announce_a_change(trained, run_dir, ctl):
    job, guard = trained()
    assert ctl(lambda: job.train(guard, 1), "expect-change", "--steps", "50", "--reason", "stage 2") == 0
    job.noise = 8
    job.train(guard, 100)
    assert interventions(run_dir) == [] and lines(run_dir, kind="expect-change")[0]["within"] == 50
    with pytest.raises(fp8guard.GuardError, match="whole number from 0"):
        guard.expect_change(-1)


@pytest.mark.te
@pytest.mark.parametrize("loaded", [False, True])
def test_the_state_from_before_the_first_update_is_kept(attach, run_dir, loaded):
    toy = Toy()
    guard = attach(toy)
    if loaded:
        toy.guarded(guard, 12)
        guard.load_state_dict(guard.state_dict())
    toy.model.head.bias.data.add_(1)  # weights that are put in after attach count
    before = toy.learned()
    toy.guarded(guard, 1)
    toy.model.head.weight.data[0, 0] = math.nan
    assert "rollback" in toy.guarded(guard, 1)[0].actions
    assert differing(before, toy.learned()) == []


def test_a_young_run_takes_snapshots_at_doubling_intervals(trained):
    job, guard = trained(0, snapshot_every=100)
    trusted = {each.step - each.signals["snapshot_age"] for each in job.train(guard, 250)}
    assert sorted(trusted) == [0, 4, 8, 16, 32, 64, 100, 200]


@pytest.mark.parametrize("rules", ["extends: strict", "rules: [{name: r, when: loss > 1, action: rollback}]"])
def test_having_nowhere_to_roll_back_to_does_not_stop_a_sane_run(trained, run_dir, rules):
    job, guard = trained(rules=rules, snapshot_every=0)
    job.noise = 3
    job.train(guard, 30)
    assert "cannot rollback" in lines(run_dir, action="alert")[-1]["message"]


def test_having_nowhere_to_roll_back_to_stops_a_corrupt_run(trained):
    job, guard = trained(snapshot_every=0)
    job.model[0].weight.data[0, 0] = math.nan
    with pytest.raises(fp8guard.TrainingStopped, match="cannot rollback"):
        job.train(guard, 1)


@pytest.mark.parametrize("summed", [False, True])
def test_a_micro_batch_with_no_tokens_carries_no_weight(trained, summed):
    job, guard = trained(5)
    empty = F.cross_entropy(job.model(torch.randn(4, 16)), torch.full((4,), -100))
    loss = job.loss()
    (empty + loss).backward()
    guard.observe(empty, tokens=0)
    guard.observe(loss, tokens=256)
    decision = guard.step(empty + loss if summed else None)
    assert decision.updated and decision.signals["loss"] == loss.item()
    guard.observe(empty, tokens=0)
    assert guard.step().actions == ()


def in_fp8(model, x):
    with autocast():
        return model(x)


def warming_up(**options):
    job = Classifier(**options)
    job.schedule = lambda step: min(1e-4 * (step + 1), 0.02) * min(1, 2 - step / 400)
    return job


@either_way
def test_divergence_under_a_rising_rate_cuts_it_for_good_and_the_run_still_anneals(
    trained, run_dir, replay, capsys
):
    job, guard = trained(150, job=warming_up())
    job.ruin()
    job.train(guard, 451, replay)
    (cut,) = lines(run_dir, action="lr")
    ceiling = cut["lasting_cut"]["ceiling"]
    assert ceiling == pytest.approx(0.015 / 3, rel=0.05) and "restore-lr" in capsys.readouterr().err
    assert [job.rates[step] for step in (cut["step"], 300, 600)] == pytest.approx(
        [ceiling, ceiling, ceiling / 2]
    )


def test_a_second_divergence_cuts_a_steady_rate_and_a_third_cuts_it_again(trained):
    job, guard = trained()
    rates = []
    for _ in range(3):
        job.ruin()
        job.train(guard, 100)
        rates.append(job.rates[job.step - 1])
    assert rates == pytest.approx([1e-2, 1e-2 / 3, 1e-2 / 9])


def test_corruption_is_no_divergence(trained, run_dir):
    job, guard = trained(60, job=warming_up())
    for _ in range(2):
        job.model[0].weight.data[0, 0] = math.inf
        job.train(guard, 50, replay=True)
    assert len(lines(run_dir, action="rollback")) == 2 and not lines(run_dir, action="lr")


@pytest.mark.parametrize("way", ["resume", "state from before the cut", "state elsewhere"])
def test_the_cut_outlasts_a_restart_and_so_does_its_undoing(trained, run_dir, ctl, way):
    def restarted(state):
        elsewhere = {"run_dir": run_dir / "b"} if way == "state elsewhere" else {}
        job, guard = trained(0, job=warming_up(), checkpoint_every=50, **elsewhere)
        job.step = 300
        guard.resume() if way == "resume" else guard.load_state_dict(state)
        return job, guard, job.train(guard, 1)[0].signals["lr_factor"]

    job, guard = trained(150, job=warming_up(), checkpoint_every=50)
    state = guard.state_dict()
    job.ruin()
    job.train(guard, 20)
    state = guard.state_dict() if way == "state elsewhere" else state
    guard.close()
    job, guard, factor = restarted(state)
    assert factor == pytest.approx(0.25, rel=0.05)
    if way != "state elsewhere":
        assert "holds the learning rate" in lines(run_dir, kind="warning")[-1]["message"]
        state = guard.state_dict()
        assert [ctl(lambda: job.train(guard, 1), "restore-lr") for _ in range(2)] == [0, 1]
        assert job.rates[job.step - 1] == 0.02
        guard.close()
        assert restarted(state)[2] == 1


def test_attaching_parses_only_the_cuts_in_the_journal_and_finds_those_in_an_open_fold(run_dir, monkeypatch):
    SyntheticRun(run_dir).close()
    other, cut, folded = {"kind": "checkpoint"}, {"lasting_cut": {}}, {"lasting_cut": {}, "fold": "a"}
    (run_dir / "events.jsonl").write_bytes(b"".join(map(jsonfiles.encode, [other, cut, other])))
    jsonfiles.write_json(run_dir / "state.json", {"folds": [other, folded]})
    monkeypatch.setattr(jsonfiles, "decode", decode := mock.Mock(wraps=jsonfiles.decode))
    assert lasting_cuts(run_dir, mock.Mock(all_gather_object=lambda own: [own])) == [cut, folded]
    assert mock.call(jsonfiles.encode(other).strip()) not in decode.mock_calls


CUT_AT_5 = "rules: [{name: cut, when: step == 5, action: lr, lr: {ceiling: lr / 3, steps: never}}]"


@pytest.mark.parametrize("restart_at", [None, 15, 21, 32, 36])
def test_the_cut_follows_step_decays_but_not_a_burst_and_a_restart_changes_nothing(trained, restart_at):
    def start(steps, first=0, state=None):
        job = Classifier()
        job.step, job.schedule = (
            first,
            lambda step: 9e-3 * 0.316 ** (step // 20) * (100 if 30 <= step < 35 else 1),
        )
        job, guard = trained(0, job=job, rules=CUT_AT_5)
        state and guard.load_state_dict(state)
        job.train(guard, steps - first)
        return job, guard

    job, guard = start(restart_at or 30)
    rates, state = job.rates, guard.state_dict()
    if restart_at:
        guard.close()
        job, guard = start(50, restart_at, state)
    else:
        job.train(guard, 20)
    rates |= job.rates
    assert [rates[step] for step in (10, 25, 32)] == pytest.approx([3e-3, 3e-3 * 0.316, 3e-3])
    assert rates[37] == pytest.approx(9e-3 * 0.316) and rates[45] == pytest.approx(rates[37] * 0.316)


@pytest.mark.parametrize("cut", ["ceiling: lr / 3", "factor: 0.33333333"])
@pytest.mark.parametrize("lowered, applied", [(3e-3, 3e-3), (6e-3, 3e-3), (1e-3, 1e-3), (9e-3, 3e-3)])
def test_a_schedule_that_the_user_has_lowered_is_not_cut_again(trained, cut, lowered, applied):
    rules = CUT_AT_5.replace("ceiling: lr / 3", cut)
    job, guard = trained(10, job=Classifier(lr=9e-3), rules=rules)
    state = guard.state_dict()
    guard.close()
    job, guard = trained(0, job=Classifier(lr=lowered), rules=rules)
    guard.load_state_dict(state)
    job.train(guard, 3)
    assert job.rates[2] == pytest.approx(applied)


@pytest.mark.te
@pytest.mark.parametrize("remedy_at, lifted", [(10, False), (170, True)])
def test_the_rate_rises_again_after_a_remedy_that_the_diverging_steps_lacked(
    trained, run_dir, remedy_at, lifted
):
    import transformer_engine.pytorch as te

    job = Classifier()
    job.model[0] = te.Linear(16, 32)
    job.optimizer.param_groups[0]["params"] = list(job.model.parameters())
    job.forward = lambda x: in_fp8(job.model, x)
    job.schedule = lambda step: 1e-2 * min((step + 1) / 200, 1)
    remedy = f"{{name: cure, when: step == {remedy_at} and amax > 0, action: bf16, bf16: {{steps: 5000}}}}"
    job, guard = trained(150, job=job, rules=f"extends: default\nrules: [{remedy}]")
    job.ruin()
    job.train(guard, 450)
    assert job.rates[360] < 3e-3 and (job.rates[599] == 1e-2) == lifted
    assert (4e-3 < job.rates[470] < 8e-3) == lifted


@either_way
def test_a_re_warm_under_a_new_guard_is_left_alone(trained, run_dir, replay):
    job, guard = trained(300, run_dir=run_dir / "first stage")
    guard.close()
    job.schedule = lambda step: 0.1 * min((step - 299) / 60, 1)
    job, guard = trained(0, job=job)
    losses = [each.signals["loss"] for each in job.train(guard, 150, replay)]
    assert np.median(losses[50:90]) > 1.15 * np.median(losses[:16])
    assert not lines(run_dir, action="rollback") and not lines(run_dir, action="lr")


def test_a_threshold_of_the_default_pack_changes_in_one_place(trained, run_dir):
    job, guard = trained(rules="extends: default\nlet: {spike_share: 100}")
    job.noise = 20
    assert job.train(guard, 1)[0].actions == ()


def test_the_numerics_pack_never_reads_the_loss():
    assert "loss" not in load_rules("numerics").signals
    assert {rule.name for rule in load_rules("numerics").rules} < {r.name for r in load_rules().rules}


def test_a_rate_that_is_a_numpy_number_leaves_the_state_safe_to_load(trained, tmp_path):
    job = Classifier()
    job.schedule = lambda step: np.float64(0.01)
    torch.save(trained(10, job=job)[1].state_dict(), tmp_path / "guard.pt")
    assert torch.load(tmp_path / "guard.pt", weights_only=True)["progress"]["peak_lr"] == 0.01


@pytest.mark.parametrize("summed", [False, True])
def test_a_trainers_micro_batch_with_no_label_carries_no_weight(summed):
    window = MicroBatches(summed=summed)
    for labels, loss in (([-100, -100], math.nan), ([-100, 3], 2.0), ([1, 3], 4.0)):
        window.begin({"labels": torch.tensor(labels)}, None, lambda loss=loss: torch.tensor(loss))
        window.add(torch.tensor(loss))
    assert window.loss == window.replay() == (6 if summed else 3)
