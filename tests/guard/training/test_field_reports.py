"""Public FP8 bug reports, each reduced to its mechanism. Those on several ranks are in test_ranks*.py."""

import copy

import pytest
import torch
import transformer_engine.pytorch as te
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

import fp8guard
from tests.support.toys import Toy, autocast, differing, interventions, journal

pytestmark = pytest.mark.te


def alerts(run_dir):
    return [rule for _, rule, action in interventions(run_dir) if action == "alert"]


def reloaded(toy):
    """A new process's model, from a checkpoint without TE's extra state."""
    rng = torch.get_rng_state()
    FP8GlobalStateManager.reset()
    new = Toy()
    weights = {name: value for name, value in toy.model.state_dict().items() if "_extra_state" not in name}
    new.model.load_state_dict(weights, strict=False)
    new.optimizer.load_state_dict(copy.deepcopy(toy.optimizer.state_dict()))
    new.step = toy.step
    torch.set_rng_state(rng)
    return new


@pytest.mark.parametrize("with_guard_state", [True, False])
def test_a_resume_is_exact_or_its_lost_scales_are_reported(attach, run_dir, with_guard_state):
    """NVIDIA/TransformerEngine issue 759: resumed FP8 drifts while BF16 matches."""
    straight = Toy()
    straight.plain(20)
    expected = straight.state()
    first = Toy()
    with attach(first) as guard:
        first.guarded(guard, 10)
        saved = guard.state_dict()
    second = reloaded(first)
    guard = attach(second)
    if with_guard_state:
        guard.load_state_dict(saved)
    second.guarded(guard, 10)
    assert (differing(expected, second.state()) == []) == with_guard_state
    assert alerts(run_dir) == ([] if with_guard_state else ["scales-reset"])


def test_scales_that_are_stale_after_a_load_are_reported(attach, run_dir):
    toy = Toy()
    guard = attach(toy)
    toy.guarded(guard, 10)
    weights = {name: value.clone() for name, value in toy.model.state_dict().items() if "_extra" not in name}
    toy.model.load_state_dict(weights, strict=False)
    toy.guarded(guard, 3)
    assert alerts(run_dir) == ["scales-stale"]


@pytest.mark.parametrize("lost", ["backward", "forward"])
def test_a_scale_update_that_is_never_reached_is_reported(attach, run_dir, monkeypatch, lost):
    """TransformerEngine issue 1190: recompute lost the flag that triggers the backward update."""
    toy = Toy()
    guard = attach(toy)
    if lost == "backward":
        monkeypatch.setattr(FP8GlobalStateManager, "is_first_fp8_module", classmethod(lambda _: False))
    for index in range(8):
        with autocast(enabled=False) if lost == "forward" else torch.enable_grad():
            loss = toy.loss(index)
        (loss * 1e-4).backward()
        guard.step(loss)
    assert alerts(run_dir) == ["scales-frozen"]
    if lost == "backward":  # at scale 1 these gradients round to zero
        assert toy.model.mlp.fp8_meta["scaling_bwd"].scale[2] > 1e6


@pytest.mark.parametrize("action", ["rescale", "rollback"])
def test_no_action_leaves_a_cached_weight_behind(attach, action):
    """TransformerEngine issue 1047: a cached FP8 weight paired with a newer scale."""
    toy = Toy(model=lambda: te.Linear(32, 32))
    guard = attach(toy, f"rules: [{{name: r, when: step == 7, action: {action}}}]")
    x = toy.batch(0)[0]
    for _ in range(8):
        for first in (True, False):
            with autocast(toy.recipe):
                loss = (toy.model(x, is_first_microbatch=first) - 1).square().mean()
            loss.backward()
        guard.step(loss)
    with torch.no_grad(), autocast(toy.recipe):
        assert torch.equal(toy.model(x, is_first_microbatch=False), toy.model(x, is_first_microbatch=True))


def test_a_nan_from_a_cache_is_blocked_named_and_stops_the_run(attach, run_dir):
    """TransformerEngine issue 539: the second micro-batch read an unfilled weight cache."""

    def fill_with_nan(module, _):
        for cached in module._fp8_workspaces.values():
            cached._scale_inv.fill_(float("nan"))

    toy = Toy(model=lambda: torch.nn.Sequential(*(te.Linear(32, 32) for _ in range(6))))
    guard = attach(toy)

    def step():
        for first in (True, False):
            x = toy.batch(0)[0]
            with autocast(toy.recipe):
                for layer in toy.model:
                    x = layer(x, is_first_microbatch=first)
            loss = (x - 1).square().mean()
            loss.backward()
            guard.observe(loss)
        guard.step()

    for _ in range(6):
        step()
    toy.model[3].register_forward_pre_hook(fill_with_nan)
    with pytest.raises(fp8guard.TrainingStopped):
        for _ in range(80):
            step()
    assert all(tensor.isfinite().all() for tensor in toy.learned().values())
    assert journal(run_dir)[-1]["first_bad_layer"] == "3" and "output of 3" in journal(run_dir)[-1]["message"]


def test_a_model_that_relies_on_clipping_is_not_switched(attach, run_dir):
    """TransformerEngine issue 564: a healthy FP8 model fails in BF16."""

    def pin_scale_under_an_outlier(module, args):
        if "scaling_fwd" in module.fp8_meta:
            module.fp8_meta["scaling_fwd"].scale[0] = 100
            return (args[0].index_fill(1, torch.tensor([0]), 1e4),)

    toy = Toy()
    toy.model.first.register_forward_pre_hook(pin_scale_under_an_outlier)
    guard = attach(toy, "rules: [{name: r, when: step == 15, action: bf16}]")
    toy.guarded(guard, 17, replay=True)
    assert guard.bf16_layers == [] and interventions(run_dir) == [(15, "r", "alert")]
    assert "loss would go from" in journal(run_dir)[-1]["message"]


def test_a_switch_that_spikes_the_loss_is_undone_without_replay(attach, run_dir):
    """The same report, in a loop that cannot rerun a batch."""
    toy = Toy()
    toy.model.first.register_forward_hook(lambda layer, _, output: output if layer.fp8 else output + 300)
    guard = attach(toy, "{extends: default, rules: [{name: r, when: step == 20, action: bf16}]}")
    decisions = toy.guarded(guard, 40)
    assert guard.bf16_layers == [] and all(decision.updated for decision in decisions[-10:])
    assert [action for *_, action in interventions(run_dir) if action != "skip"] == ["bf16", "alert", "fp8"]


def test_zero_padding_and_idle_experts_are_no_fault(attach, run_dir):
    """pytorch/ao issue 3356, under delayed scaling: all-zero rows."""
    toy = Toy(model=lambda: te.GroupedLinear(3, 32, 32))
    guard = attach(toy)
    for index in range(30):
        x = toy.batch(index)[0]
        x[16:] = 0
        with autocast(toy.recipe):
            loss = (toy.model(x, [16, 48, 0] if index % 7 else [0, 48, 16]) - x.roll(1, 0)).square().mean()
        loss.backward()
        guard.step(loss)
    assert interventions(run_dir) == []


def test_a_failure_that_returns_after_each_rollback_ends(attach, run_dir):
    """pytorch/torchtitan issue 1056: FP8 stalls and reaches NaN at the same point each time."""

    def fail_late(layer, _, output):
        return output * float("nan") if layer.fp8 and toy.model.passes > 17 else output

    toy = Toy()
    toy.model.normed.register_forward_hook(fail_late)
    guard = attach(toy)
    with pytest.raises(fp8guard.TrainingStopped):
        toy.guarded(guard, 200)
    assert all(tensor.isfinite().all() for tensor in toy.learned().values())


def test_with_replay_that_failure_ends_in_bf16(attach, run_dir):
    toy = Toy()
    toy.model.normed.register_forward_hook(lambda m, _, y: y * float("nan") if m.fp8 and toy.step > 17 else y)
    guard = attach(toy)
    assert toy.guarded(guard, 30, replay=True)[-1].updated and guard.bf16_layers == ["normed"]


def test_a_nan_step_is_counted_and_changes_neither_weights_nor_baseline(attach, run_dir):
    """huggingface/trl issue 6702: NaN steps vanish from the logs while their update lands."""
    toy = Toy()
    guard = attach(toy)
    toy.guarded(guard, 20)
    before = toy.learned()
    loss = toy.loss() * float("nan")
    loss.backward()
    assert guard.step(loss).signals["nonfinite"] == 1 and differing(before, toy.learned()) == []
    assert toy.guarded(guard, 1)[0].updated
    assert guard.step(toy.backward() * 5).actions == ("alert",)
    assert interventions(run_dir)[0] == (20, "nonfinite", "skip")


def test_fp8_that_was_never_enabled_is_not_called_healthy(attach, run_dir):
    """huggingface/accelerate issue 3360."""
    toy = Toy()
    guard = attach(toy)
    for index in range(6):
        loss = toy.model(toy.batch(index)[0]).square().mean()
        loss.backward()
        signals = guard.step(loss).signals
    assert signals["fp8_layers"] == 0 and alerts(run_dir) == ["fp8-inactive"]


def test_a_second_moment_that_falls_behind_only_alerts(attach, run_dir):
    toy = Toy()
    guard = attach(toy, clip_grad_norm=None)
    for _ in range(160):
        loss = toy.loss()
        (loss * (1 if toy.step < 140 else 1.5 ** (toy.step - 135))).backward()
        toy.step += 1
        guard.step(loss)
    assert [(rule, action) for _, rule, action in interventions(run_dir)] == [("adam-lag", "alert")]
