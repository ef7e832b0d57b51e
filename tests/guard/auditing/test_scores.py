"""`fp8guard.audit` on one rank: what it finds, and that it leaves no trace."""

import contextlib
import functools
import gc
import logging
import math
import random
import weakref

import numpy as np
import pytest
import torch
import transformer_engine.pytorch as te
from torch.utils.checkpoint import checkpoint

import fp8guard
from fp8guard.auditing import procedure, scores
from fp8guard.hooks.layers import Fp8Layers
from tests.support.recipes import DYNAMIC, Stack, converted, fp8_weights, te_recipe, toy_of
from tests.support.toys import WIDTH, Net, Toy, autocast, differing

RECIPES = ["delayed", *DYNAMIC]


def audit(toy, budget=0.3, batches=1):
    return fp8guard.audit(toy.model, [functools.partial(toy.loss, at) for at in range(batches)], budget)


def nvfp4_toy(model=lambda: Stack(te.Linear)):
    return Toy(recipe=te_recipe("nvfp4"), model=model)


def spoil(layer, size=1e7):
    """An input channel that the weight ignores sets the scale of the others."""
    with torch.no_grad():
        layer.weight.mul_(20)[:, ::16] = 0
    outliers = size * (torch.arange(layer.weight.shape[1]) % 16 == 0)
    layer.register_forward_pre_hook(lambda _, args: (args[0] + outliers,))


def figures(plan):
    return {
        layer.name: pytest.approx((layer.flops, layer.loss, layer.gradient), abs=1e-5)
        for layer in plan.layers
    }


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_spoilt_layer_comes_first_in_every_recipe(recipe):
    toy = toy_of(recipe)
    spoil(toy.model.blocks[1].up)
    plan = audit(toy)
    assert (plan.verdict, plan.keep, plan.flops_share) == ("plan", ["blocks.1.up"], 0.25)
    assert plan.layers[0].loss > 0.5 and len(plan.layers) == 4
    assert plan.after.gradient < plan.before.gradient / 2


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "nvfp4"])
def test_healthy_fp8_has_no_gap(recipe):
    """A new model's delayed scales are 1, under which a small loss's gradients would vanish."""
    toy = toy_of(recipe)
    plan = fp8guard.audit(toy.model, [lambda at=at: 1e-6 * toy.loss(at) for at in range(2)], budget=1)
    assert (plan.verdict, plan.keep, plan.after) == ("no_gap", [], None)
    assert "No measurable gap" in str(plan) and 0.01 < plan.cast_error < 0.08


def test_the_gap_is_the_measured_one():
    toy = Toy(recipe=te_recipe("nvfp4", disable_stochastic_rounding=True), model=lambda: Stack(te.Linear))
    toy.model.eval()
    plan, layers = audit(toy, 0.5), Fp8Layers(toy.model, print)

    def run(high):
        with layers.outside_fp8(high):
            gradients = torch.autograd.grad(loss := toy.loss(0), list(toy.model.parameters()))
        return loss.item(), torch.cat([each.flatten() for each in gradients])

    exact, gradient = run(layers.layers)
    for gap, high in ((plan.before, []), (plan.after, plan.keep)):
        loss, other = run(high)
        assert gap.loss == pytest.approx(loss - exact, abs=1e-6) and gap.loss_error > 0
        distance = float((other - gradient).norm() / gradient.norm())
        assert abs(gap.gradient - distance) < 4 * gap.gradient_error < distance / 2
    layers.close()


def test_harm_to_the_gradients_alone_is_told_apart():
    toy = toy_of("current")
    layer = toy.model.blocks[0].down

    def swamp(_module, _args, output):
        # The loss ignores a huge gradient in one channel, which sets the scale of the others.
        return output + 1e12 * (output - output.detach()) * (torch.arange(WIDTH) == 0)

    with torch.no_grad():
        layer.weight[0] = 0
    layer.weight.requires_grad_(False)
    layer.register_forward_hook(swamp)
    plan = fp8guard.audit(toy.model, lambda: toy.loss(0), 0.3)
    assert plan.keep == ["blocks.0.down"] and plan.layers[0].gradient > 0.9


@pytest.mark.parametrize("recipe", ["delayed", "nvfp4", "tensorwise"])
def test_training_goes_on_bit_for_bit(recipe):
    def train(audited):
        toy = toy_of(recipe) if recipe == "tensorwise" else Toy(recipe=te_recipe(recipe))
        for _ in range(3):  # before the first pass, and then between the backward pass and the update
            if audited:
                saved, sizes = toy.state(), [value.shape for value in toy.model.state_dict().values()]
                others = random.getstate(), np.random.get_state()[1].tolist()
                fp8guard.audit(toy.model, lambda: toy.loss(99) * (random.random() + np.random.rand()), 1)
                assert not set(differing(saved, toy.state())) & saved.keys()
                assert sizes == [value.shape for value in toy.model.state_dict().values()]
                assert others == (random.getstate(), np.random.get_state()[1].tolist())
            toy.optimizer.step()
            toy.optimizer.zero_grad()
            toy.backward()
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in toy.model.modules())
        return toy.state()

    assert not differing(train(False), train(True))


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.idle = Net(), te.Linear(WIDTH, WIDTH)
        self.experts = te.GroupedLinear(2, WIDTH, WIDTH)
        self.biased = te.Linear(WIDTH, WIDTH, return_bias=True)
        self.chain = te.ops.Sequential(
            te.ops.Linear(WIDTH, 2 * WIDTH), te.ops.GELU(), te.ops.Linear(2 * WIDTH, WIDTH)
        )
        self.op, self.exact = te.ops.Linear(WIDTH, WIDTH), te.Linear(WIDTH, WIDTH)
        self.ao = converted(torch.nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        x = x + self.experts(x, [32, 32]) + sum(self.biased(inp=x))
        x = x + self.chain(x) + self.op(x) + self.ao(x).relu_()
        with autocast(enabled=False):
            x = x + self.exact(x)
        return self.net(x)


@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
def test_every_kind_of_layer_is_scored_and_counted(recipe):
    toy = Toy(recipe=te_recipe(recipe), model=Mixed)
    plan = audit(toy, budget=1)
    squares = dict.fromkeys(["net.first", "net.normed", "experts", "biased", "op", "ao"], 1)
    squares |= {"net.mlp": 4, "chain.0": 2, "chain.2": 2}
    assert {layer.name: round(14 * layer.flops, 6) for layer in plan.layers} == squares
    assert all(layer.loss > 0 and layer.gradient > 0 for layer in plan.layers)
    assert sorted(plan.unscored) == ["exact", "idle"] and "Not scored: idle and 1 more" in str(plan)
    assert plan.verdict == "no_gap" if recipe == "delayed" else plan.after.loss == plan.after.gradient == 0
    toy.plain(2)
    after = toy.state()
    twin = Toy(recipe=te_recipe(recipe), model=Mixed)
    twin.plain(2)
    assert not differing(after, twin.state())


@pytest.mark.parametrize("way", ["te", "torch", "compiled", "main_grad"])
def test_how_the_model_runs_does_not_change_the_scores(way):
    recipe = te_recipe("current")
    linear = functools.partial(te.Linear, fuse_wgrad_accumulation=way == "main_grad")
    plain, toy = (Toy(recipe=recipe, model=functools.partial(Stack, kind)) for kind in (te.Linear, linear))
    for each in (plain, toy):  # or a reentrant checkpoint would give no gradients
        each.model.blocks.register_forward_pre_hook(lambda _, args: (args[0].requires_grad_(),))
    expected = audit(plain)
    weights = [module.weight for module in toy.model.modules() if isinstance(module, te.Linear)]
    for block in toy.model.blocks:
        if way == "te":
            block.forward = functools.partial(te.checkpoint, block.forward)
        elif way == "torch":
            contexts = lambda: (contextlib.nullcontext(), autocast(recipe))  # noqa: E731
            block.forward = functools.partial(
                checkpoint, block.forward, use_reentrant=False, context_fn=contexts
            )
    if way == "compiled":
        toy.model = torch.compile(toy.model, backend="eager")
    for weight in weights if way == "main_grad" else ():
        weight.main_grad = torch.ones_like(weight)
    plan = audit(toy)
    assert figures(plan) == {each.name: (each.flops, each.loss, each.gradient) for each in expected.layers}
    assert plan.before.gradient == pytest.approx(expected.before.gradient, rel=1e-3)
    assert all((weight.main_grad == 1).all() for weight in weights if way == "main_grad")


def test_micro_batches_keep_their_dropout_under_stochastic_rounding():
    toy = nvfp4_toy()
    masks = []
    toy.model.dropout.register_forward_hook(lambda *call: masks.append(call[-1] == 0))

    def accumulate():
        losses = []
        for index in range(2):
            (loss := toy.loss(index) / 2).backward()
            losses.append(loss)
        return sum(losses)

    assert fp8guard.audit(toy.model, accumulate, 0.5).verdict == "plan"
    assert len(masks) == 6 and all(torch.equal(mask, masks[at % 2]) for at, mask in enumerate(masks))


def test_frozen_layers_and_stored_fp8_weights_are_scored():
    with fp8_weights(recipe := te_recipe("delayed")):
        toy = Toy(recipe=recipe, model=lambda: Stack(te.Linear))
    toy.model.blocks[0].requires_grad_(False)
    before, plan = toy.state(), audit(toy)
    assert not [name for name in differing(before, toy.state()) if "scaling" in name]
    assert len(plan.layers) == 4 and all(layer.loss > 0 for layer in plan.layers)
    assert "store their weights in FP8" in str(plan)


def test_bf16_autocast_is_repeated_too():
    toy = Toy(model=lambda: converted(Stack()).bfloat16())
    x, labels = toy.batch(0)

    @torch.autocast("cpu", torch.bfloat16)
    def loss():
        return torch.nn.functional.cross_entropy(toy.model(x.bfloat16()).float(), labels)

    assert 0.01 < fp8guard.audit(toy.model, loss).cast_error < 0.08


def test_a_cast_that_gives_nan_takes_the_blame():
    toy = toy_of("tensorwise")
    layer = toy.model.blocks[0].down
    with pytest.MonkeyPatch.context() as patch:
        forward = type(layer).forward
        patch.setattr(
            type(layer), "forward", lambda self, x: forward(self, x) * (math.nan if self is layer else 1)
        )
        plan = audit(toy)
    assert (plan.keep, plan.before.loss) == (["blocks.0.down"], math.inf) and math.isfinite(plan.after.loss)
    assert type(plan).from_dict(plan.to_dict()).before.loss == math.inf and "inf" in str(plan) and plan.plot()


@pytest.mark.parametrize("depth", [1, 4])
def test_passes_and_extra_tensors_do_not_grow_with_the_layers(depth, monkeypatch):
    toy, calls, extras, most = nvfp4_toy(lambda: Stack(te.Linear, depth)), [], [], []
    repeat = scores.Scores._repeat

    def watched(*args, **kwargs):
        output, gradients = found = repeat(*args, **kwargs)
        extras.extend(weakref.ref(each) for each in (output, *gradients) if each is not None)
        most.append(sum(each() is not None for each in extras))
        return found

    monkeypatch.setattr(scores.Scores, "_repeat", watched)
    toy.model.register_forward_hook(lambda *_: calls.append(1))
    gc.disable()
    try:
        assert audit(toy, 0.5, batches=2).keep
    finally:
        gc.enable()
    assert (len(calls), len(most)) == (3 * 2, 2 * 2 * 2 * depth) and max(most) <= 6


def test_a_long_audit_shows_progress(monkeypatch, caplog):
    monkeypatch.setattr(procedure, "_QUIET_SECONDS", 0)
    with caplog.at_level(logging.INFO, "fp8guard"):
        audit(nvfp4_toy(), batches=2)
    assert "scored batch 2 of 2; 75% done" in caplog.text


def test_a_budget_that_fits_nothing_says_so():
    plan = audit(nvfp4_toy(), budget=0.1)
    assert (plan.verdict, plan.keep) == ("nothing_fits", []) and "the least takes 25.0%" in plan.summary


def test_mistakes_are_named_and_leave_no_trace():
    toy = Toy()
    toy.backward()
    before, gradient, batches = toy.state(), toy.model.first.weight.grad, iter(range(9))
    mistakes = {
        "from 0 to 1": (toy.model, toy.loss, 15),
        "must be a function": (toy.model, torch.ones(()), 0.1),
        "or a list of them": (toy.model, [], 0.1),
        "torch.nn.Module": (toy.optimizer, toy.loss, 0.1),
        "no low-precision layer": (toy.model.head, toy.loss, 0.1),
        "Enter the FP8 or FP4 autocast": (toy.model, lambda: toy.model(toy.batch(0)[0]).sum(), 0.1),
        "as one number": (toy.model, lambda: toy.loss().repeat(2), 0.1),
        "returned no loss": (toy.model, lambda: toy.loss().backward(), 0.1),
        "another batch": (toy.model, lambda: toy.loss(next(batches)), 0.1),
        "in high precision too": (toy.model, lambda: toy.loss() * math.nan, 0.1),
    }
    for message, arguments in mistakes.items():
        with pytest.raises(fp8guard.GuardError, match=message):
            fp8guard.audit(*arguments)
    with pytest.raises(ZeroDivisionError):
        fp8guard.audit(toy.model, lambda: toy.loss().item() / 0)
    assert not differing(before, toy.state()) and toy.model.first.weight.grad is gradient


def test_an_optimizer_in_the_backward_pass_is_refused():
    toy = Toy()
    optimizer = toy.optimizer
    toy.model.first.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with pytest.raises(fp8guard.GuardError, match="would train the model"):
        audit(toy)


def test_a_wrapped_megatron_model_has_the_names_that_its_guard_uses():
    module = pytest.importorskip("megatron.core.transformer.module")
    toy = toy_of("current")
    spoil(toy.model.blocks[1].up)
    wrapped = module.Float16Module.__new__(module.Float16Module)  # its constructor would cast the model
    torch.nn.Module.__init__(wrapped)
    wrapped.module = toy.model
    assert "- blocks.1.up\n" in fp8guard.audit([wrapped], functools.partial(toy.loss, 0), 0.3).rule_file()


def test_megatrons_generators_are_rewound(monkeypatch):
    megatron = pytest.importorskip("megatron.core.tensor_parallel.random")
    monkeypatch.setattr(megatron, "_CUDA_RNG_STATE_TRACKER", tracker := megatron.CudaRNGStatesTracker())
    tracker.set_states({"dropout": torch.Generator().manual_seed(1)})
    toy, drawn = nvfp4_toy(), []

    def draw(*_):
        drawn.append(torch.rand((), generator=tracker.get_states()["dropout"]).item())

    toy.model.register_forward_hook(draw)
    audit(toy)
    draw()
    assert len(drawn) == 4 and len(set(drawn)) == 1
