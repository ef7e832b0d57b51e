"""TE's operations API."""

import copy

import numpy as np
import pytest
import torch
import transformer_engine.pytorch as te
from transformer_engine.pytorch import ops

from fp8guard.hooks.te import private
from tests.support.readings import Seen
from tests.support.recipes import TE_RECIPES, te_recipe
from tests.support.toys import autocast

pytestmark = pytest.mark.te


def mlp():
    return ops.Sequential(
        ops.LayerNorm(32), ops.Linear(32, 128), ops.SwiGLU(), ops.BasicLinear(64, 32), ops.Bias(32)
    )


def recipe_for(name):
    if name not in ("delayed", "current") and private.version() < private.NEWEST:
        pytest.skip("older ops refuse some block recipes")
    return te_recipe(name)


def train(model, recipe, *extra):
    generator = torch.Generator().manual_seed(1)
    with autocast(recipe):
        y = model(torch.randn(32, 32, generator=generator).requires_grad_(), *extra)
    y.backward(torch.randn(y.shape, generator=generator))
    return y.detach()


@pytest.mark.parametrize("name", TE_RECIPES)
def test_each_linear_is_a_layer_whose_hidden_values_match_tes_own_amax(watching, name):
    model = mlp()
    twin = copy.deepcopy(model)
    watch, tapped, recipe = watching(model), watching(twin), recipe_for(name)
    assert watch.layers == ["1", "3"]
    for _ in range(3):
        train(twin, te_recipe("delayed"))
        recorded = Seen(tapped).signals["amax"]
    for _ in range(3):
        Seen(watch)
        train(model, recipe)
    seen = Seen(watch)
    assert seen.signals["amax"] == pytest.approx(recorded, rel=0.15)
    assert (seen.signals["quantization_error"] < 0.2).all() and seen.numerics.fp8_layers == 2


@pytest.mark.parametrize("name", TE_RECIPES)
def test_one_op_leaves_fp8_without_its_neighbour_and_comes_back(watching, name):
    model = ops.Sequential(ops.Linear(32, 32), ops.ReLU(), ops.Linear(32, 32))
    watch, recipe = watching(model), recipe_for(name)
    for _ in range(3):
        in_fp8 = train(model, recipe)
    registered = {key: len(buffer.scales) for key, buffer in private.buffers().items()}
    Seen(watch)
    assert watch.cannot_switch("0") is None
    watch.set_precision("0", fp8=False)
    assert not torch.equal(train(model, recipe), in_fp8)
    seen = Seen(watch)
    assert np.isnan(seen("amax", "input", "0")) and seen("amax", "input", "2") > 0
    assert seen.numerics.fp8_layers == 1
    watch.set_precision("2", fp8=False)
    assert torch.equal(train(model, recipe), exact(model))
    for layer in watch.layers:
        watch.set_precision(layer, fp8=True)
    assert torch.allclose(train(model, recipe), in_fp8, atol=0.05 if name == "delayed" else 0)
    assert {key: len(buffer.scales) for key, buffer in private.buffers().items()} == registered


def exact(model):
    with torch.no_grad():
        x = torch.randn(32, 32, generator=torch.Generator().manual_seed(1))
        return (
            torch.nn.functional.linear(x, model[0].weight, model[0].bias).relu() @ model[2].weight.T
            + model[2].bias
        )


def test_an_op_outside_any_sequential_is_read_and_switched(watching):
    model = torch.nn.Sequential(ops.Linear(32, 32), torch.nn.ReLU(), ops.Linear(32, 32))
    watch, recipe = watching(model), te_recipe("delayed")
    train(model, recipe)
    assert (Seen(watch).signals["amax"] > 0).all()
    scales = {name: scale.clone() for name, scale in watch.state().items()}
    with watch.outside_fp8(watch.layers):
        assert torch.equal(train(model, recipe), exact(model))
    assert len(scales) == 8 and all(torch.equal(watch.state()[name], scales[name]) for name in scales)
    assert "forward" not in vars(model[0])


def test_scales_are_rescaled_and_restored_into_a_model_that_has_not_run(watching):
    trained, fresh = mlp(), mlp()
    for target, source in zip(fresh.parameters(), trained.parameters(), strict=True):
        target.data.copy_(source)
    watch, recipe = watching(trained), te_recipe("delayed")
    train(trained, recipe)
    watch.rescale({3: 7.0})
    watching(fresh).restore(watch.state())
    Seen(watch)
    expected = train(trained, recipe)
    assert Seen(watch)("scale", "input", "3") == 32
    assert torch.equal(train(fresh, recipe), expected)


def test_values_behind_an_op_without_a_stand_in_are_missing(watching):
    model = ops.Sequential(ops.Linear(32, 32), torch.nn.Softplus(), ops.Linear(32, 32))
    watch = watching(model)
    train(model, te_recipe("current"))
    assert np.isnan(Seen(watch).signals["amax"]).tolist() == [False, False, True, True, False, False]


@pytest.mark.skipif(not hasattr(te.ops, "GroupedLinear"), reason="this Transformer Engine has no such op")
def test_a_grouped_op_has_a_part_for_each_expert(watching):
    model = ops.Sequential(ops.GroupedLinear(2, 32, 32, bias=False))
    watch = watching(model)
    train(model, te_recipe("delayed"), torch.tensor([16, 16]))
    seen = Seen(watch)
    assert seen("amax", "weight", "0", "1") == model[0].weight1.abs().max()
    assert (seen.signals["amax"] > 0).all()
    with watch.outside_fp8(["0"]):
        train(model, te_recipe("delayed"), torch.tensor([16, 16]))
    assert Seen(watch).numerics.fp8_layers == 0
