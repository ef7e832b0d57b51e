"""The guard's promises and actions under the recipes that store no scale."""

import pytest
import torch
import transformer_engine.pytorch as te

from tests.support.recipes import (
    DYNAMIC,
    TE_RECIPES,
    Block,
    Stack,
    converted,
    fp8_weights,
    plant_outlier,
    te_recipe,
    toy_of,
)
from tests.support.toys import Net, Toy, autocast, differing, interventions, journal

pytestmark = pytest.mark.te


def rule(**fields):
    return "rules:\n  - name: mine\n" + "".join(f"    {key}: {value}\n" for key, value in fields.items())


def losses(toy, guard, batches):
    found = []
    for index in batches:
        loss = toy.backward(index)
        found.append(loss.item())
        guard.step(loss)
    return found


@pytest.mark.parametrize("name", DYNAMIC)
def test_a_healthy_run_is_left_alone_and_bit_identical(attach, run_dir, name):
    plain = toy_of(name)
    plain.plain(24)
    expected, toy = plain.state(), toy_of(name)
    toy.guarded(attach(toy), 24)
    assert differing(toy.state(), expected) == [] and interventions(run_dir) == []


@pytest.mark.parametrize("name", [*DYNAMIC, "fnuz"])
def test_a_nan_batch_is_skipped_and_a_rollback_is_exact(attach, run_dir, name):
    toy = toy_of(name)
    guard = attach(toy)
    toy.guarded(guard, 3)
    guard.snapshot()
    before = toy.learned()
    poison = toy.model.register_forward_pre_hook(lambda _, args: (args[0] * torch.nan,))
    toy.guarded(guard, 1)
    poison.remove()
    assert differing(toy.learned(), before) == []
    assert interventions(run_dir) == [(3, "nonfinite", "skip")]
    runs = []
    for _ in range(2):
        guard.rollback()
        assert differing(toy.learned(), before) == []
        runs.append(losses(toy, guard, range(3)))
    assert runs[0] == runs[1]


@pytest.mark.parametrize("name", [*DYNAMIC, "fnuz"])
def test_layers_leave_fp8_and_return(attach, run_dir, name):
    toy, reference = toy_of(name), Stack()
    guard = attach(toy, rule(when="step == 0", action="bf16", bf16="{steps: 3}"))

    def is_exact():
        weights = {key: value for key, value in toy.model.state_dict().items() if "extra" not in key}
        reference.load_state_dict(weights)
        x = toy.batch(0)[0]
        with torch.no_grad(), autocast(toy.recipe):
            return torch.allclose(toy.model.blocks(x), reference.blocks(x), atol=1e-6)

    exact = []
    for _ in range(5):
        toy.guarded(guard, 1)
        exact.append(is_exact())
    assert exact == [True, True, True, False, False]
    assert interventions(run_dir) == [(0, "mine", "bf16"), (3, "mine", "fp8")]


@pytest.mark.parametrize("name", DYNAMIC)
def test_a_lasting_outlier_ends_in_bf16_only_under_one_scale_for_the_tensor(attach, run_dir, name):
    toy = toy_of(name)
    guard = attach(toy)
    toy.guarded(guard, 18)
    plant_outlier(toy.model.blocks[1].up, 1e4 if name == "nvfp4" else 1e7, rows=slice(8))
    toy.guarded(guard, 6)
    ruined = name in ("current", "tensorwise")
    assert guard.bf16_layers == (["blocks.1.up"] if ruined else [])
    assert [event[1:] for event in interventions(run_dir)] == ([("underflow", "bf16")] if ruined else [])


def test_a_layer_that_returns_to_a_lasting_outlier_does_not_wait_for_its_turn(attach, run_dir):
    toy = toy_of("tensorwise", depth=8)
    guard = attach(toy, rule(when="underflow_fraction > 0.6", action="bf16", bf16="{steps: 2}"))
    plant_outlier(toy.model.blocks[0].up, 1e7)
    toy.guarded(guard, 4)
    assert interventions(run_dir) == [(0, "mine", "bf16"), (2, "mine", "fp8"), (3, "mine", "bf16")]


@pytest.mark.parametrize("name", ["current", "rowwise"])
def test_a_rescale_rule_escalates_or_alerts_with_one_warning(attach, run_dir, capsys, name):
    toy = toy_of(name, depth=1)
    rules = rule(when="amax > 0 and step < 3", action="rescale")
    rules += "  - {name: next, when: amax > 0 and step == 4, action: rescale, "
    rules += "escalate: {after: 9, within: 99, to: bf16}}\n"
    toy.guarded(attach(toy, rules), 5)
    assert {event[1:] for event in interventions(run_dir)} == {("mine", "alert"), ("next", "bf16")}
    assert capsys.readouterr().err.count("alerts in place of rescale") == 1


@pytest.mark.parametrize("name", DYNAMIC)
def test_reruns_blame_precision_and_leave_no_trace(attach, run_dir, name):
    states = []
    for replay in (True, False):
        toy = toy_of(name)
        with attach(toy, rule(when="underflow_fraction > 0.9", tensors="[input]", action="skip")) as guard:
            hook = plant_outlier(toy.model.blocks[0].up, 1e9)
            (decision,) = toy.guarded(guard, 1, replay=replay)
            hook.remove()
            toy.guarded(guard, 2, replay=replay)
        assert decision.cause == ("precision" if replay else None)
        states.append(toy.state())
    assert differing(*states) == []


@pytest.mark.parametrize("name", ["mxfp8", "tensorwise"])
def test_a_guard_on_another_model_says_so_and_reports_no_switch(attach, run_dir, name):
    toy, idle = toy_of(name), toy_of(name)
    toy.guarded(attach(idle, "extends: default\n" + rule(when="step == 4", action="bf16")), 5)
    assert [event[1:] for event in interventions(run_dir)] == [("hooks-silent", "alert"), ("mine", "alert")]


def test_fp8_that_is_turned_off_mid_run_is_reported(attach, run_dir):
    toy = toy_of("block", depth=4)
    guard = attach(toy)
    toy.guarded(guard, 2)
    for index in range(4):
        loss = torch.nn.functional.cross_entropy(toy.model(toy.batch(index)[0]), toy.batch(index)[1])
        loss.backward()
        guard.step(loss)
    assert interventions(run_dir) == [(4, "fp8-inactive", "alert")]


@pytest.mark.parametrize("name", TE_RECIPES)
def test_fp8_only_weights_roll_back_exactly_and_switch_in_part(attach, run_dir, capsys, name):
    recipe = te_recipe(name)
    with fp8_weights(recipe):
        toy = Toy(recipe=recipe, model=Net, lr=3e-2)
    toy.optimizer = torch.optim.AdamW(toy.model.parameters(), lr=3e-2)
    guard = attach(toy, rule(when="step == 40", action="bf16"))
    assert "store their weights in FP8" in capsys.readouterr().err
    for _ in range(2):  # before the first pass, and after some
        guard.snapshot()
        first = losses(toy, guard, range(3))
        guard.rollback()
        assert losses(toy, guard, range(3)) == first
    assert "warning" not in capsys.readouterr().err
    x, layer = toy.batch(0)[0], toy.model.first
    with guard.bf16(), autocast(recipe):
        y = layer(x)
    y.sum().backward()
    assert torch.allclose(y, x @ layer.weight.dequantize().T + layer.bias, atol=1e-5)


def test_a_rule_on_an_fp8_only_weight_reports_no_switch(attach, run_dir):
    with fp8_weights(te_recipe("current")):
        toy = toy_of("current", depth=1)
    toy.optimizer = torch.optim.AdamW(toy.model.parameters())
    toy.guarded(attach(toy, rule(when="amax > 0", tensors="[weight]", action="bf16")), 1)
    assert interventions(run_dir) == [(0, "mine", "alert")]


class Mixed(Stack):
    def __init__(self):
        super().__init__(te.Linear, 1)
        self.blocks.append(converted(Block()))


@pytest.mark.parametrize("name", ["delayed", "current"])
def test_one_model_may_hold_layers_of_both_libraries(attach, run_dir, name):
    toy = Toy(recipe=te_recipe(name), model=Mixed)
    guard = attach(toy)
    assert toy.guarded(guard, 4)[-1].signals["fp8_layers"] == 4
    plant_outlier(toy.model.blocks[1].up, 1e7)
    toy.guarded(guard, 4)
    assert guard.bf16_layers == ["blocks.1.up"] and len(interventions(run_dir)) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_without_fp8_gets_the_loss_and_gradient_rules(attach, run_dir, dtype):
    toy = Toy(model=Stack)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, enabled=dtype is torch.float16)
    guard = attach(toy, expect_fp8=False, scaler=scaler if scaler.is_enabled() else None)
    for step in range(30):
        if step == 26:
            toy.model.head.weight.data[0, 0] = torch.nan
        with torch.autocast("cpu", dtype):
            loss = toy.loss(step) * (30 if step == 20 else 1)
        scaler.scale(loss).backward()
        guard.step(loss)
    assert interventions(run_dir) == [
        (20, "loss-spike", "alert"),
        (26, "corrupt-state", "rollback"),
        (26, "nonfinite", "skip"),
    ]
    assert loss.isfinite()
    assert not any(event.get("kind") == "warning" for event in journal(run_dir))
