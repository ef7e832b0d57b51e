"""Models and loops off the beaten track: healthy ones are left alone, and broken ones are named."""

import math
import random

import pytest
import torch
import transformer_engine.pytorch as te
from torch.utils.checkpoint import checkpoint
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

from tests.support.toys import WIDTH, Toy, autocast, differing, interventions, journal

pytestmark = pytest.mark.te
RECIPES = pytest.mark.parametrize("recipe", [DelayedScaling, Float8CurrentScaling])
SWITCH = "extends: default\nrules: [{{name: switch, when: step == {}, layers: [b], action: bf16}}]"


class Wired(torch.nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.a, self.b, self.c, self.d = (te.Linear(WIDTH, WIDTH) for _ in range(4))
        self.head = torch.nn.Linear(WIDTH, 8, device=self.a.weight.device)
        self.wiring, self.gain = wiring, 1.0

    def forward(self, x):
        return self.head(x + self.wiring(self, x))


def wired(wiring=lambda m, x: m.d(m.c(m.b(m.a(x)))), **options):
    return Toy(model=lambda: Wired(wiring), **options)


def actions(run_dir):
    return [(rule, action) for _, rule, action in interventions(run_dir)]


def test_gradients_that_grow_from_zero_initialised_layers_are_no_overflow(attach, run_dir):
    toy = wired(lambda m, x: (y := m.b(m.a(x))) + m.d(m.c(x + y)))
    for layer in (toy.model.b, toy.model.d, toy.model.head):
        torch.nn.init.zeros_(layer.weight)
    guard = attach(toy, scheduler=torch.optim.lr_scheduler.LinearLR(toy.optimizer, 1e-8, 1.0, 100))
    toy.guarded(guard, 10)
    assert actions(run_dir) == []


def test_layers_between_a_frozen_first_and_an_idle_last_are_watched(attach, run_dir):
    def wiring(m, x):
        with torch.no_grad():
            x = x + m.a(x)
        return m.c(m.b(x * m.gain).tanh())

    toy = wired(wiring)
    guard = attach(toy)
    toy.guarded(guard, 6)
    toy.model.gain = 1e3
    toy.guarded(guard, 1)
    assert interventions(run_dir) == [(6, "overflow", "skip")]
    guard.close()
    assert not any(module._forward_pre_hooks for module in toy.model.modules())


@pytest.mark.parametrize("before_the_pass", [True, False])
def test_an_evaluation_without_no_grad_is_no_overflow(attach, run_dir, before_the_pass):
    toy = wired()
    guard = attach(toy)
    toy.guarded(guard, 6)
    loss = None if before_the_pass else toy.backward()
    with autocast(toy.recipe):
        toy.model.eval()(40 * toy.batch(99)[0])
    toy.model.train()
    guard.step(toy.backward() if before_the_pass else loss)
    assert actions(run_dir) == []


def test_a_model_that_goes_on_training_in_eval_mode_is_still_watched(attach, run_dir):
    toy = wired(lambda m, x: m.a(x * m.gain).tanh())
    guard = attach(toy)
    toy.guarded(guard, 6)
    toy.model.eval().gain = 1e3
    toy.guarded(guard, 1)
    assert actions(run_dir) == [("overflow", "skip")]


@RECIPES
def test_a_plain_checkpoint_around_part_of_the_model_is_one_alert(attach, run_dir, recipe, capsys):
    toy = wired(lambda m, x: m.d(m.c(checkpoint(m.b, m.a(x), use_reentrant=True))), recipe=recipe())
    toy.guarded(attach(toy), 8)
    assert actions(run_dir) == [("recomputed-outside-fp8", "alert")]
    assert "(b, for one)" in capsys.readouterr().err


@RECIPES
def test_a_layer_switched_inside_tes_checkpoint_is_no_alert(attach, run_dir, recipe):
    toy = wired(lambda m, x: m.d(m.c(te.checkpoint(m.b, m.a(x), use_reentrant=True))), recipe=recipe())
    toy.guarded(attach(toy, SWITCH.format(1)), 8)
    assert actions(run_dir) == [("switch", "bf16")]


def test_a_layer_called_past_its_hooks_is_reported_and_not_switched(attach, run_dir):
    toy = wired(lambda m, x: m.d(m.c(m.b.forward(m.a(x)))))
    guard = attach(toy, SWITCH.format(6))
    toy.guarded(guard, 7)
    assert actions(run_dir) == [("hooks-silent", "alert"), ("switch", "alert")]
    assert guard.bf16_layers == []


@RECIPES
def test_a_switch_that_was_removed_is_reported(attach, run_dir, recipe):
    toy = wired(recipe=recipe())
    guard = attach(toy, SWITCH.format(1))
    toy.guarded(guard, 3)
    del toy.model.b.forward
    toy.guarded(guard, 4)
    assert actions(run_dir) == [("switch", "bf16"), ("hooks-silent", "alert")]


def test_a_changed_history_length_is_named_and_its_readings_are_not_acted_on(
    attach, run_dir, monkeypatch, capsys
):
    # TE's own update now reads past the histories, where the reference kernel raises.
    update = FP8GlobalStateManager.reduce_and_update_fp8_tensors
    toy = wired()

    def until_changed(_, forward=True):
        if not forward or toy.recipe.amax_history_len == 64:
            update(forward)

    monkeypatch.setattr(FP8GlobalStateManager, "reduce_and_update_fp8_tensors", classmethod(until_changed))
    with attach(toy) as guard:
        toy.guarded(guard, 4)
        toy.recipe = DelayedScaling(amax_history_len=16)
        toy.guarded(guard, 4)
    assert actions(run_dir) == [("scales-frozen", "alert")]
    assert capsys.readouterr().err.count("amax_history_len has changed") == 1


def test_a_nan_does_not_linger_in_a_parameter_outside_the_optimizer(attach, run_dir):
    toy = wired()
    toy.optimizer = torch.optim.AdamW(toy.model.b.parameters())
    guard = attach(toy)
    toy.guarded(guard, 2)
    (loss := toy.loss() * math.nan).backward()
    guard.step(loss)
    toy.guarded(guard, 2)
    assert actions(run_dir) == [("nonfinite", "skip")]


def test_a_rollback_to_before_the_first_pass_has_lost_no_scales(attach, run_dir):
    toy = wired()
    guard = attach(toy)
    guard.snapshot()
    toy.guarded(guard, 3)
    guard.rollback()
    toy.guarded(guard, 2)
    assert actions(run_dir) == [("manual", "rollback")]


def test_the_models_own_checkpoint_keeps_its_scales_after_a_probe_or_an_evaluation_in_bf16(attach):
    toy = wired()
    guard = attach(toy, probe_every=2)
    toy.guarded(guard, 3, replay=True)
    assert toy.model.state_dict()["a._extra_state"].numel()
    with guard.bf16(), torch.no_grad():
        toy.loss()
    assert toy.model.state_dict()["a._extra_state"].numel()


@RECIPES
def test_a_replay_that_forgets_the_autocast_names_no_cause(attach, run_dir, recipe):
    toy = wired(recipe=recipe())
    guard = attach(toy)
    toy.guarded(guard, 3)
    x, labels = toy.batch(3)
    (loss := toy.loss() * math.nan).backward()
    decision = guard.step(loss, replay=lambda: torch.nn.functional.cross_entropy(toy.model(x), labels))
    assert decision.cause == "unknown"
    assert "autocast" in journal(run_dir)[-1]["evidence"]


def test_a_rerun_with_other_python_random_numbers_is_not_called_transient(attach):
    toy = wired(lambda m, x: m.a(x) * (math.nan if random.random() < m.gain else 1))
    toy.model.gain = 0.0
    guard = attach(toy)
    toy.guarded(guard, 3, replay=True)
    toy.model.gain = 0.5
    random.seed(1)  # draws 0.13, then 0.85
    assert toy.guarded(guard, 1, replay=True)[0].cause == "unknown"


def test_an_overflow_that_the_loss_scaler_cannot_see_reaches_no_weight(attach, run_dir):
    toy, scaler = wired(), torch.amp.GradScaler("cpu", init_scale=8.0)
    toy.optimizer = torch.optim.AdamW(toy.model.b.parameters())
    guard = attach(toy, scaler=scaler)
    updated = []
    for step in range(4):
        scaler.scale(loss := toy.loss(step)).backward()
        if step == 1:
            toy.model.head.bias.grad.fill_(math.nan)
        updated.append(guard.step(loss).updated)
    assert updated == [True, False, True, True]
    assert toy.model.b.weight.isfinite().all()
    assert actions(run_dir) == []


def test_a_snapshot_taken_during_an_evaluation_can_be_taken_again(attach):
    toy = wired()
    guard = attach(toy)
    with torch.inference_mode():
        guard.snapshot()
    toy.guarded(guard, 1)
    guard.snapshot()
    before = toy.state()
    toy.guarded(guard, 1)
    guard.rollback()
    assert differing(toy.state(), before) == []


def test_scales_that_only_one_layer_lost_on_a_resume_are_reported(attach, run_dir):
    toy = wired()
    toy.plain(3)
    toy.model.b.fp8_meta["scaling_fwd"].scale.fill_(1)
    toy.guarded(attach(toy), 3)
    assert actions(run_dir) == [("scales-reset", "alert")]
