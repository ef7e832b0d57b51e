"""Each action, and the ways to drive a step."""

import itertools
import re

import pytest
import torch

import fp8guard
from fp8guard.record import RunReader
from fp8guard.rules import RuleError
from tests.support.toys import Toy, differing, interventions, journal

pytestmark = pytest.mark.te


def rule(when, action, more=""):
    return f"rules:\n  - {{name: r, when: '{when}', action: {action}, {more}}}"


def rates_used(toy):
    rates = []
    toy.optimizer.register_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"]))
    return rates


def test_a_skip_keeps_every_bit_and_the_schedule_moves_on(attach):
    toy = Toy()
    scheduler = torch.optim.lr_scheduler.StepLR(toy.optimizer, 1, 0.5)
    guard = attach(toy, scheduler=scheduler)
    toy.guarded(guard, 3)
    before = toy.learned()
    loss = toy.backward()
    toy.model.head.weight.grad[0, 0] = float("nan")
    decision = guard.step(loss)
    assert (decision.updated, decision.actions) == (False, ("skip",))
    assert journal(guard.run_dir)[-1]["first_bad_layer"] == "head"
    assert differing(before, toy.learned()) == [] and scheduler.last_epoch == 4
    assert all(parameter.grad is None for parameter in toy.model.parameters())


def test_an_intervention_is_one_line_on_the_console_and_in_the_journal_before_it_acts(
    attach, run_dir, capsys
):
    toy = Toy()
    guard = attach(toy, rule("amax > 100", "bf16", "tensors: [input], layers: [first]"))
    assert re.search(r"3 FP8 layers.*snapshots of [\d.]+ kB", capsys.readouterr().err)
    toy.model.first.register_forward_pre_hook(lambda _, args: (args[0].clamp(-1, 1) * 500,))
    decision = guard.decide(toy.backward())
    event = journal(run_dir)[-1]
    assert [event[key] for key in ("step", "rule", "action", "layers")] == [0, "r", "bf16", ["first"]]
    assert capsys.readouterr().err == "fp8guard: step 0 [r] amax 500 > 100 in first/input -> bf16\n"
    assert guard.bf16_layers == []
    guard.finish(decision)
    toy.guarded(guard, 1)
    assert guard.bf16_layers == ["first"] and not toy.model.first.fp8 and toy.model.mlp.fp8


def test_a_poisoned_history_is_rescaled_before_any_cast_suffers(attach, run_dir):
    toy = Toy()
    guard = attach(toy)
    toy.guarded(guard, 5)
    healthy = toy.model.first.fp8_meta["scaling_fwd"].scale[0].item()
    toy.model.first.fp8_meta["scaling_fwd"].amax_history[-1, 0] = 1e7
    assert all(decision.updated for decision in toy.guarded(guard, 5))
    assert interventions(run_dir) == [(5, "scale-too-small", "rescale")]
    assert healthy / 4 < toy.model.first.fp8_meta["scaling_fwd"].scale[0] < healthy


def test_bf16_layers_return_on_probation_with_back_off(attach, run_dir):
    toy = Toy()
    guard = attach(toy, rule("amax > 0", "bf16", "layers: [mlp], bf16: {steps: 2}"))
    toy.guarded(guard, 18)
    steps = [(step, action) for step, _, action in interventions(run_dir)]
    assert steps == [(0, "bf16"), (2, "fp8"), (3, "bf16"), (7, "fp8"), (8, "bf16"), (16, "fp8"), (17, "bf16")]


def test_a_layer_returns_with_scales_for_its_present_values(attach, run_dir):
    def add_outlier(_, args):
        return (torch.cat([args[0][:, :-1], torch.full_like(args[0][:, :1], 1e6)], 1),)

    toy = Toy()
    toy.model.first.weight.data[:, -1] = 0
    toy.model.first.weight.requires_grad_(False)
    rules = rule("underflow_fraction > 0.6", "bf16", "tensors: [input], bf16: {steps: 6}")
    guard = attach(toy, "extends: default\n" + rules)
    toy.guarded(guard, 5)
    outlier = toy.model.first.register_forward_pre_hook(add_outlier)
    toy.guarded(guard, 4)
    outlier.remove()
    toy.guarded(guard, 10)
    assert interventions(run_dir) == [(5, "overflow", "skip"), (6, "r", "bf16"), (12, "r", "fp8")]


def test_a_phase_in_bf16_is_reported_once_and_ends_by_rule(attach, run_dir):
    toy = Toy()
    rules = rule("step >= 2 and step < 6", "bf16", "bf16: {steps: 1}")
    guard = attach(toy, rules + "\n  - {name: back, when: step >= 6, action: fp8}")
    in_fp8 = [toy.guarded(guard, 1)[0].signals["fp8_layers"] for _ in range(9)]
    assert in_fp8 == [3, 3, 3, 0, 0, 0, 0, 3, 3]
    assert interventions(run_dir) == [(2, "r", "bf16"), (6, "back", "fp8")]


@pytest.mark.parametrize("halves", [False, True])
def test_a_lower_rate_ramps_back_and_leaves_the_schedule_alone(attach, halves):
    toy = Toy(lr=1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(toy.optimizer, 0.9)
    guard = attach(toy, rule("step == 1", "lr", "lr: {factor: 0.25, steps: 2, ramp: 2}"), scheduler=scheduler)
    rates = rates_used(toy)
    for _ in range(7):
        if not halves:
            toy.guarded(guard, 1)
            continue
        decision = guard.decide(toy.backward())
        toy.optimizer.step()
        scheduler.step()
        toy.optimizer.zero_grad()
        guard.finish(decision)
    factors = [rate / (1e-3 * 0.9**step) for step, rate in enumerate(rates)]
    assert factors == pytest.approx([1, 0.25, 0.25, 0.5, 0.75, 1, 1])


def test_a_rollback_leaves_the_step_count_and_the_schedule(attach):
    toy = Toy()
    scheduler = torch.optim.lr_scheduler.StepLR(toy.optimizer, 1, 0.9)
    guard = attach(toy, rule("step == 9", "rollback"), scheduler=scheduler)
    assert [decision.step for decision in toy.guarded(guard, 11)] == list(range(11))
    assert toy.optimizer.param_groups[0]["lr"] == pytest.approx(3e-3 * 0.9**11)


def test_two_rules_that_ask_for_a_rollback_on_one_step_get_one(attach, run_dir):
    toy = Toy()
    guard = attach(toy, rule("step == 9", "rollback") + "\n  - {name: s, when: step == 9, action: rollback}")
    toy.guarded(guard, 11)
    (line,) = [line for line in journal(run_dir) if line["action"] == "rollback"]
    guard.close()
    health = RunReader(run_dir).health()
    assert (health.actions["rollback"], health.steps_lost) == (1, line["steps_lost"])
    assert line["steps_lost"] == 9 - line["restored_step"]


def test_the_figures_give_the_rate_that_was_applied(attach):
    toy = Toy()
    rates = rates_used(toy)
    guard = attach(toy, rule("step == 1", "lr", "lr: {factor: 0.25, steps: never}"))
    toy.guarded(guard, 3)
    figures = guard.figures()
    assert (figures["fp8guard/applied_lr"], figures["fp8guard/lr_factor"]) == (rates[-1], 0.25)
    assert rates[-1] == rates[0] / 4


def test_cooldown_and_escalation(attach, run_dir):
    toy = Toy()
    guard = attach(toy, rule("loss > 0", "alert", "cooldown: 3, escalate: {after: 2, within: 20, to: stop}"))
    with pytest.raises(fp8guard.TrainingStopped, match="by r: loss"):
        toy.guarded(guard, 20)
    found = interventions(run_dir)
    assert [action for *_, action in found] == ["alert", "alert", "stop"]
    assert all(later[0] - earlier[0] >= 3 for earlier, later in itertools.pairwise(found))


def test_micro_batches_make_one_step(attach):
    toy = Toy()
    guard = attach(toy)
    losses = [toy.backward() for _ in range(2)]
    guard.observe(losses[0], tokens=10)
    guard.observe(losses[1], tokens=torch.tensor(30))
    signals = guard.step().signals
    assert (
        signals["loss"] == pytest.approx((losses[0] + 3 * losses[1]).item() / 4) and signals["tokens"] == 40
    )
    guard.observe(toy.backward() * float("inf"), tokens=1)
    guard.observe(toy.backward(), tokens=10)
    assert guard.step().actions == ("skip",)


def test_logged_signals_last_one_step_and_unseen_ones_are_reported(attach, run_dir, capsys):
    toy = Toy()
    guard = attach(toy, rule("entropy > 1 or never_given > 1", "alert"))
    guard.log(entropy=torch.tensor(2.0))
    toy.guarded(guard, 2)
    guard.close()
    assert interventions(run_dir) == [(0, "r", "alert")]
    assert "`never_given`, which has not been given" in capsys.readouterr().err


def test_a_loss_scalers_search_is_no_incident_and_changes_no_bit(attach, run_dir):
    states, updates = [], []
    for guarded in (False, True):
        toy = Toy()
        scaler = torch.amp.GradScaler(toy.device.type, init_scale=2.0**20, growth_interval=4)
        # FP16's range, which is what makes a scaler back off.
        toy.model.head.weight.register_hook(lambda grad: grad.half().float())
        guard = attach(toy, scaler=scaler) if guarded else None
        for index in range(20):
            loss = toy.loss(index)
            scaler.scale(loss).backward()
            if guarded:
                updates.append(guard.step(loss))
                continue
            scaler.unscale_(toy.optimizer)
            torch.nn.utils.clip_grad_norm_(toy.model.parameters(), 1.0)
            scaler.step(toy.optimizer)
            scaler.update()
            toy.optimizer.zero_grad()
        states.append(toy.state())
    assert differing(*states) == [] and interventions(run_dir) == []
    assert 0 < sum(not decision.updated for decision in updates) < 20
    assert all(decision.signals["grad_norm"] < 10 for decision in updates if decision.updated)


def test_snapshots_that_cannot_fit_are_an_alert(attach, run_dir, monkeypatch):
    monkeypatch.setattr("fp8guard.training.distributed.host_memory.available", lambda: 1000)
    attach(Toy())
    assert interventions(run_dir) == [(0, "snapshots-do-not-fit", "alert")]


def test_snapshots_reuse_their_buffers(attach):
    toy = Toy()
    guard = attach(toy, snapshot_every=3)
    addresses = set()
    for _ in range(8):
        toy.guarded(guard, 3)
        addresses |= {s.host.tensors["model/first.weight"].data_ptr() for s in guard._parts.snapshots.trusted}
    assert len(addresses) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "watch"}, "mode must be 'enforce' or 'observe', not 'watch'"),
        ({"snapshot_evry": 3}, "Did you mean 'snapshot_every'"),
        ({"snapshot_every": -1}, "snapshot_every must be greater than or equal to 0"),
        ({"clip_grad_norm": "1"}, "clip_grad_norm must be a number"),
        ({"state": {"ema": 3}}, r"state\['ema'\] is a int"),
        (
            {"rules": "rules:\n  - name: r\n    when: loss > 1\n    action: rolback"},
            r"rules.yaml:4.*rollback",
        ),
    ],
)
def test_a_wrong_argument_names_its_cause_and_touches_nothing(attach, run_dir, options, message):
    toy = Toy()
    with pytest.raises((fp8guard.GuardError, RuleError), match=message):
        attach(toy, **options)
    assert not run_dir.exists() and not toy.model.first._forward_pre_hooks


def test_calls_in_the_wrong_order_are_explained(attach):
    toy = Toy()
    guard = attach(toy)
    with pytest.raises(fp8guard.GuardError, match="nothing to roll back to"):
        guard.rollback()
    with pytest.raises(fp8guard.GuardError, match=r"one number, not a tensor of shape \(2,\)"):
        guard.step(torch.ones(2))
    guard.decide(toy.backward())
    with pytest.raises(fp8guard.GuardError, match=r"guard\.finish"):
        guard.decide(1.0)
    guard.close()
    with pytest.raises(fp8guard.GuardError, match="closed"):
        guard.step(1.0)
