"""The signals of recipes without a stored scale, against each library's own quantizer."""

import numpy as np
import pytest
import torch
import transformer_engine.pytorch as te
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torchao.float8 import CastConfig, ScalingType, float8_utils
from torchao.float8.float8_scaling_utils import get_maybe_axiswise_dim, hp_tensor_to_float8_dynamic

from fp8guard.hooks import samples
from fp8guard.hooks.protocol import KINDS
from tests.support.readings import Seen
from tests.support.recipes import (
    DYNAMIC,
    TE_DYNAMIC,
    TE_RECIPES,
    TORCHAO,
    converted,
    layer_of,
    te_recipe,
)
from tests.support.toys import autocast

pytestmark = pytest.mark.te
TE_SLOTS = {"input": ("scaling_fwd", 0), "weight": ("scaling_fwd", 1), "grad_output": ("scaling_bwd", 0)}


def wide(rows, columns, spread=4.0):
    """Values over enough binades that every recipe loses some."""
    return torch.randn(rows, columns) * torch.exp(spread * torch.randn(rows, columns))


def train(layer, context, x, grad=None):
    with context():
        y = layer(x.clone().requires_grad_())
    y.backward(torch.randn_like(y) if grad is None else grad)


def own_cast(layer, name, kind, tensor):
    if name in TE_RECIPES:
        direction, slot = TE_SLOTS[kind]
        quantizer = layer.quantizers[direction][slot].copy()
        quantizer.internal = False
        quantizer.set_usage(rowwise=True, columnwise=False)
        return quantizer(tensor).dequantize()
    cast = getattr(layer.config, f"cast_config_{kind}")
    return hp_tensor_to_float8_dynamic(
        tensor,
        cast.target_dtype,
        layer.linear_mm_config,
        scaling_granularity=cast.scaling_granularity,
        axiswise_dim=get_maybe_axiswise_dim(-1, cast.scaling_granularity),
        round_scales_to_power_of_2=layer.config.round_scales_to_power_of_2,
    ).to_original_precision()


@pytest.mark.parametrize("name", [*DYNAMIC, "fnuz", "rowwise_with_gw_hp"])
def test_signals_equal_those_of_the_librarys_own_cast(watching, name):
    # Neither dimension is a multiple of 128, and each tensor is far larger than a sample.
    layer, context = layer_of(name, 320, 160)
    layer.weight.data.copy_(wide(160, 320, 3))
    tensors = {"input": wide(96, 320), "weight": layer.weight.detach(), "grad_output": wide(96, 160, 7)}
    watch = watching(layer)
    train(layer, context, tensors["input"], tensors["grad_output"])
    seen = Seen(watch)
    for kind, tensor in tensors.items():
        exact, cast = samples.pick(tensor), samples.pick(own_cast(layer, name, kind, tensor))
        lost = (cast == 0).float().mean().item()
        assert seen("amax", kind) == tensor.abs().max()
        assert seen("nonfinite_scale", kind) == 0
        if (name, kind) == ("nvfp4", "grad_output"):  # one random draw, against our expectation
            assert seen("underflow_fraction", kind) == pytest.approx(lost, abs=0.01)
            continue
        assert 0.02 < lost == pytest.approx(seen("underflow_fraction", kind))
        error = ((cast - exact).double().norm() / exact.double().norm()).item()
        assert seen("quantization_error", kind) == pytest.approx(error, rel=1e-3)
    assert not {"scale", "range_bits", "next_range_bits", "overflow_ratio"} & seen.signals.keys()


def test_stochastic_rounding_is_judged_by_its_expectation(watching):
    layer, context = layer_of("nvfp4", 64)
    watch, grad = watching(layer), torch.randn(64, 64)
    train(layer, context, torch.randn(64, 64), grad)
    seen = Seen(watch)
    casts = torch.stack([own_cast(layer, "nvfp4", "grad_output", grad) for _ in range(16)])
    error = (casts - grad).square().mean().sqrt() / grad.square().mean().sqrt()
    assert seen("quantization_error", "grad_output") == pytest.approx(error.item(), rel=0.02)
    lost = (casts == 0).float().mean().item()
    assert seen("underflow_fraction", "grad_output") == pytest.approx(lost, rel=0.05)
    assert (seen("format_bits", "grad_output"), seen("block_size", "grad_output")) == (4, 16)
    assert seen("block_size", "weight") == 256


@pytest.mark.parametrize(
    ("name", "size", "ruined"),
    [
        *((name, 1e6, name in ("current", "tensorwise")) for name in DYNAMIC if name != "nvfp4"),
        ("nvfp4", 1e4, False),
        ("nvfp4", 1e8, True),  # its block scales are themselves FP8 numbers under one scale
    ],
)
def test_a_block_scale_contains_an_outlier_that_the_sample_misses(watching, name, size, ruined):
    layer, context = layer_of(name, 256, 32)
    watch, x = watching(layer), torch.randn(128, 256)
    x[0, 1] = size
    assert samples.pick(x).max() < 10
    train(layer, context, x)
    seen = Seen(watch)
    assert seen("amax", "input") == size
    assert seen("underflow_fraction", "input") > 0.9 if ruined else seen("underflow_fraction", "input") < 0.1


@pytest.mark.parametrize("name", DYNAMIC)
def test_padding_and_all_zero_tensors_are_harmless(watching, name):
    layer, context = layer_of(name, 64)
    watch, x = watching(layer), torch.randn(64, 64)
    x[8:] = 0
    train(layer, context, x, torch.zeros(64, 64))
    seen = Seen(watch)
    assert seen("underflow_fraction", "input") < 0.12 and seen("quantization_error", "input") < 0.12
    assert seen("amax", "grad_output") == 0 and np.isnan(seen("underflow_fraction", "grad_output"))
    assert not seen.signals["nonfinite_scale"].any()


@pytest.mark.parametrize("name", DYNAMIC)
def test_nonfinite_scale_shows_where_the_cast_of_an_inf_is_not_finite(watching, name):
    layer, context = layer_of(name, 64)
    watch, x = watching(layer), torch.randn(64, 64)
    x[3, 3] = -torch.inf
    train(layer, context, x)
    seen = Seen(watch)
    assert seen("amax", "input") == np.inf
    assert seen("nonfinite_scale", "input") == own_cast(layer, name, "input", x).isnan().any()


def test_a_nan_micro_batch_beside_a_finite_one_is_not_the_scales_fault(watching):
    layer, context = layer_of("rowwise", 32)
    watch = watching(layer)
    for x in (torch.full((32, 32), torch.nan), torch.randn(32, 32)):
        train(layer, context, x)
    assert not Seen(watch).signals["nonfinite_scale"].any()


def test_a_zero_row_without_torchaos_floor_is_a_nonfinite_scale(watching, monkeypatch):
    monkeypatch.setattr(float8_utils, "EPS", 0.0)
    layer, context = layer_of("rowwise", 32)
    watch, x = watching(layer), torch.randn(32, 32)
    x[5] = 0
    train(layer, context, x)
    assert own_cast(layer, "rowwise", "input", x).isnan().any()
    assert Seen(watch).signals["nonfinite_scale"].tolist() == [1, 0, 0]


def test_an_operand_is_judged_by_its_first_cast_that_is_not_disabled(watching):
    off = CastConfig(scaling_type=ScalingType.DISABLED)
    options = {"cast_config_input": off, "cast_config_weight": off, "cast_config_weight_for_grad_input": off}
    options["cast_config_grad_output"] = CastConfig(ScalingType.DISABLED, target_dtype=torch.float8_e4m3fn)
    layer = converted(torch.nn.Linear(32, 32), "rowwise", **options)  # only the weight gradient is in FP8
    watch, x = watching(layer), torch.randn(64, 32)
    x[:, 0] = 1e7
    layer(x).backward(torch.randn(64, 32))
    seen = Seen(watch)
    assert seen("underflow_fraction", "input") < 0.01 and seen("block_size", "input") == 64
    assert np.isnan(seen("amax", "weight"))


@pytest.mark.parametrize("name", ["current", "rowwise"])
def test_a_step_shows_its_worst_micro_batch_and_no_evaluation(watching, name):
    layer, context = layer_of(name, 32)
    watch = watching(layer)
    for peak in (10, 1e7, 100):
        train(layer, context, torch.randn(32, 32).index_fill(1, torch.tensor(0), peak))
    with torch.no_grad(), context():
        layer(torch.full((32, 32), 1e9))
    seen = Seen(watch)
    assert seen("amax", "input") == 1e7 and seen("underflow_fraction", "input") > 0.9


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("name", ["mxfp8", "rowwise"])
def test_checkpointing_changes_no_reading(watching, name, reentrant):
    layer, context = layer_of(name, 32)
    watch, x, grad = watching(layer), wide(32, 32), wide(32, 32)
    train(layer, context, x, grad)
    plain = Seen(watch)
    wrap = checkpoint if name in TORCHAO else te.checkpoint
    train(lambda x: wrap(layer, x, use_reentrant=reentrant), context, x, grad)
    again = Seen(watch)
    np.testing.assert_equal(again.signals, plain.signals)
    assert again.numerics.fp8_layers == 1 and not np.isnan(again.signals["kurtosis"]).any()


def test_selective_checkpointing_never_replays_one_of_our_results(watching):
    layer, _ = layer_of("rowwise", 32)
    x, gradients = torch.randn(32, 32), []

    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.amax.default])

    for watched in (False, True):
        watch = watched and watching(layer)
        y = checkpoint(lambda x: layer(layer(x)).square(), x, use_reentrant=False, context_fn=contexts)
        gradients += torch.autograd.grad(y.sum(), layer.weight)
    assert torch.equal(*gradients) and Seen(watch)("amax", "grad_output") > 0


@pytest.mark.parametrize("name", TE_DYNAMIC)
def test_every_kind_of_te_module_is_read(watching, name):
    model = torch.nn.ModuleList([te.TransformerLayer(32, 64, 2), te.GroupedLinear(3, 32, 32)])
    watch = watching(model)
    watch.plan(sweep=True)
    with autocast(te_recipe(name)):
        y = model[1](model[0](torch.randn(32, 2, 32, requires_grad=True)).view(64, 32), [32, 0, 32])
    y.square().sum().backward()
    seen = Seen(watch)
    missing = [
        tensor for tensor, x in zip(watch.tensors, seen.signals["kurtosis"], strict=True) if np.isnan(x)
    ]
    assert watch.unused == {"0.self_attention.core_attention"}
    assert [tensor for tensor in missing if tensor[0] not in watch.unused] == [
        ("1", "input", "1"),
        ("1", "grad_output", "1"),
    ]
    assert (seen.numerics.fp8_layers, seen.numerics.recipe) == (4, TE_RECIPES[name])


@pytest.mark.parametrize("name", ["delayed", "current", "tensorwise"])
@pytest.mark.parametrize("ignored", [True, False])
def test_the_weighted_error_is_that_of_the_output_and_follows_much_underflow(watching, name, ignored):
    layer, context = layer_of(name, 64)
    watch, x = watching(layer), torch.randn(512, 64)
    x[:, 3] = 3e5
    layer.weight.data[:, 3] = 0 if ignored else 0.1
    errors = []
    for _ in range(3):
        train(layer, context, x)
        watch.remember((seen := Seen(watch)).numerics)
        watch.plan()
        errors.append(seen("weighted_quantization_error", "input"))
    with torch.no_grad(), context():
        exact = x @ layer.weight.T
        real = float((layer(x) - exact).norm() / exact.norm())
    assert np.isnan(errors[0]) and seen("underflow_fraction", "input") > 0.4
    assert seen("quantization_error", "input") < 0.01
    assert errors[-1] == pytest.approx(real, abs=0.05) and (errors[-1] > 0.3) == ignored


def test_an_outlier_hidden_in_one_token_of_a_fused_mlp_is_found(watching):
    model = te.LayerNormMLP(32, 32, activation="srelu", normalization="RMSNorm", bias=False)
    model.fc1_weight.data[0, 0] = 10
    watch, x = watching(model), torch.randn(512, 32)
    x[:, 0], x[77, 0] = 0, 100
    train(model, lambda: autocast(te_recipe("current")), x)
    seen = Seen(watch)
    assert seen("amax", "input", part="fc2") == pytest.approx(3200, rel=0.02)
    assert seen("underflow_fraction", "input", part="fc2") > 0.5


@pytest.mark.parametrize("name", ["current", "tensorwise"])
def test_a_sweep_larger_than_the_queue_loses_nothing(watching, monkeypatch, name):
    monkeypatch.setattr(samples, "MOST_PENDING", 5)
    layers = [layer_of(name, 32) for _ in range(4)]
    model = torch.nn.Sequential(*(layer for layer, _ in layers))
    watch = watching(model)
    watch.plan(sweep=True)
    for peak in (1e4, 1):
        train(model, layers[0][1], torch.full((32, 32), float(peak)))
    seen = Seen(watch)
    assert seen("amax", "input", "0") == 1e4
    assert all(seen("kurtosis", kind, layer) > 0 for layer in watch.layers for kind in KINDS)


def test_layers_that_the_user_keeps_out_of_fp8_do_not_hide_the_others(watching):
    model = torch.nn.Sequential(*(te.Linear(32, 32) for _ in range(6)))
    watch, recipe, counts = watching(model), te_recipe("current"), []
    for step in range(5):
        hidden = model[:2](torch.randn(32, 32))
        with autocast(recipe, enabled=step < 4):
            model[2:](hidden).sum().backward()
        counts.append(Seen(watch).numerics.fp8_layers)
        watch.plan()
    assert counts == [4, 4, 4, 4, 0]
