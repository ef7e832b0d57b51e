"""The adapter's readings, against TE's own Python layer."""

import copy

import numpy as np
import pytest
import torch
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling, Format
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

from fp8guard.hooks.formats import E4M3, E5M2
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.protocol import AdapterError
from tests.support.readings import Seen
from tests.support.toys import autocast

pytestmark = pytest.mark.te
RECIPE = DelayedScaling(amax_history_len=16)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def data(peak=1.0, rows=16):
    x = torch.rand(rows, 32, generator=torch.Generator().manual_seed(1)) - 0.5
    x[0, 0] = peak
    return x.to(DEVICE).requires_grad_()


def train(model, x, grad=1.0, recipe=RECIPE, **kwargs):
    with autocast(recipe):
        y = model(x, **kwargs)
    y.backward(torch.full_like(y, grad))


@pytest.mark.gpu
def test_the_adapter_reads_cuda_tensors(watching):
    test_overflow_ratio_uses_the_scale_of_the_cast(watching, Format.HYBRID, 57344)


@pytest.mark.parametrize(("format", "gradient_max"), [(Format.HYBRID, 57344), (Format.E4M3, 448)])
def test_overflow_ratio_uses_the_scale_of_the_cast(watching, format, gradient_max):
    model, recipe = te.Linear(32, 32), DelayedScaling(amax_history_len=16, fp8_format=format)
    watch = watching(model)
    train(model, data(2), grad=3, recipe=recipe)
    Seen(watch)
    train(model, data(20), grad=15, recipe=recipe)
    seen = Seen(watch)
    assert (seen("amax", "input"), seen("scale", "input")) == (20, 224)
    assert seen("scale", "grad_output") == pytest.approx(gradient_max / 3)
    ratios = [seen("overflow_ratio", kind) for kind in ("input", "weight", "grad_output")]
    assert ratios == pytest.approx([10, 1, 5])
    assert seen("next_overflow_ratio", "input") == pytest.approx(1)
    assert seen("overflow_fraction", "grad_output") == 1


def test_every_tensor_of_a_transformer_layer_is_read_on_every_step(watching):
    model = te.TransformerLayer(32, 64, 2)
    watch = watching(model)
    assert watch.layers == ["self_attention.layernorm_qkv", "self_attention.proj", "layernorm_mlp"]
    for _ in range(3):
        train(model, data().view(8, 2, 32))
        seen = Seen(watch)
        cast = [layer in watch.layers for layer, _, _ in watch.tensors]
        assert all(list(seen.signals[name] > 0) == cast for name in ("amax", "scale", "overflow_ratio"))
        watch.plan()
    assert seen("amax", "weight", "layernorm_mlp", "fc2") == model.layernorm_mlp.fc2_weight.abs().max()


def test_experts_are_read_apart_and_an_idle_one_is_missing(watching):
    model = te.GroupedLinear(3, 32, 32)
    watch = watching(model)
    train(model, torch.cat([data(2), data(3)]), m_splits=[16, 0, 16])
    seen = Seen(watch)
    assert [seen("amax", "input", part=part) for part in "02"] == [2, 3]
    assert seen("underflow_fraction", "input", part="2") < 0.1
    assert np.isnan([seen(name, "input", part="1") for name in ("amax", "scale", "underflow_fraction")]).all()


def test_a_step_shows_its_worst_micro_batch(watching):
    model, recipe = te.Linear(32, 32), DelayedScaling(amax_history_len=2, amax_compute_algo="most_recent")
    watch = watching(model)
    train(model, data(100), recipe=recipe)
    Seen(watch)
    for peak in (100, 1, 30, 2):
        train(model, data(peak), recipe=recipe)
    seen = Seen(watch)
    assert seen("amax", "input") == 100
    assert seen("overflow_ratio", "input") == pytest.approx(30)
    assert seen("range_bits", "input") == pytest.approx(np.log2(4.48 * 512))
    assert seen("next_overflow_ratio", "input") == pytest.approx(1)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_changes_no_reading(watching, reentrant):
    readings = []
    for checkpointed in (False, True):
        torch.manual_seed(0)
        model = torch.nn.Sequential(te.Linear(32, 32), te.LayerNormMLP(32, 64))
        watch = watching(model)

        def through_checkpoint(x, model=model):
            return te.checkpoint(model, x, use_reentrant=reentrant)

        for peak in (1, 5):
            train(through_checkpoint if checkpointed else model, data(peak))
            signals = Seen(watch).numerics.signals
        readings.append(signals)
    assert readings[0].keys() == readings[1].keys()
    for name, values in readings[0].items():
        assert not np.isnan(values).any()
        np.testing.assert_array_equal(values, readings[1][name], err_msg=name)


@pytest.mark.parametrize("no_grad_outside", [True, False])
def test_an_evaluation_is_no_overflow_but_its_mark_on_the_scale_shows(watching, no_grad_outside):
    scales = []
    for watched in (False, True):
        torch.manual_seed(0)
        model = te.Linear(32, 32)
        watch = watching(model) if watched else None
        train(model, data(1))
        watch and Seen(watch)
        outer, inner = (torch.no_grad(), autocast(RECIPE))[:: 1 if no_grad_outside else -1]
        with outer, inner:
            model(data(4096))
        train(model, data(1))
        scales.append(model.fp8_meta["scaling_fwd"].amax_history.clone())
    seen = Seen(watch)
    assert seen("amax", "input") == 1 and seen("overflow_ratio", "input") <= 1
    assert seen("next_overflow_ratio", "input") == pytest.approx(1 / 4096)
    assert torch.equal(*scales)


def test_another_models_layers_are_left_out(watching):
    other, model = te.Linear(32, 32), te.Linear(32, 32)
    train(other, data(7))
    first, second = watching(model), watching(other)
    for _ in range(300):  # more updates than are kept one by one
        with autocast(RECIPE):
            pass
    train(other, data(900))
    train(model, data(3))
    train(other, data(5))
    assert (Seen(first)("amax", "input"), Seen(second)("amax", "input")) == (3, 900)
    first.close()
    train(other, data(6))
    assert Seen(second)("amax", "input") == 6


@pytest.mark.parametrize(("format", "dtype"), [(E4M3, torch.float8_e4m3fn), (E5M2, torch.float8_e5m2)])
def test_rounding_equals_torchs(format, dtype):
    grid = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    grid = grid[grid.isfinite()]
    values = torch.cat([grid, (grid[1:] + grid[:-1]) / 2, torch.exp2(torch.rand(5000) * 50 - 30)])
    expected = values.clamp(max=format.largest).to(dtype).float()
    np.testing.assert_array_equal(format.round(values.numpy()), expected.numpy())


def test_sampled_signals_equal_those_of_tes_own_cast(watching):
    model = te.Linear(32, 32)
    watch = watching(model)
    train(model, data(3e4))
    Seen(watch)
    x = data(6e4)
    cast = copy.deepcopy(model.quantizers["scaling_fwd"][0])(x.detach()).dequantize()
    train(model, x)
    seen, x = Seen(watch), x.detach()
    assert 0.05 < seen("underflow_fraction", "input") == pytest.approx((cast == 0).float().mean().item())
    assert seen("quantization_error", "input") == pytest.approx(
        ((cast - x).norm() / x.norm()).item(), rel=1e-4
    )
    assert seen("overflow_fraction", "input") == pytest.approx(1 / x.numel())
    assert seen("kurtosis", "input") == pytest.approx(x.numel(), rel=1e-3)


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
def test_values_hidden_in_a_fused_module_match_what_te_casts(watching, activation, normalization):
    model = te.LayerNormMLP(
        32, 64, activation=activation, normalization=normalization, zero_centered_gamma=True
    )
    watch = watching(model)
    for _ in range(3):
        train(model, data())
        in_fp8 = Seen(watch)
    watch.set_precision("model", fp8=False)
    train(model, data())
    recomputed = Seen(watch).numerics.idle_amax
    assert [recomputed[index] for index in range(6)] == pytest.approx(
        in_fp8.numerics.signals["amax"], rel=0.1
    )


def test_every_layer_is_sampled_in_turn_and_only_a_few_at_once(watching):
    model = torch.nn.Sequential(*(te.Linear(32, 32) for _ in range(9)))
    watch, sampled = watching(model), []
    for _ in range(5):
        train(model, data())
        sampled.append(~np.isnan(Seen(watch).numerics.signals["kurtosis"][1::3]))
        watch.plan()
    assert np.sum(sampled, axis=1).tolist() == [2] * 5 and np.any(sampled, axis=0).all()


def test_a_rescale_outlasts_the_next_update(watching):
    model = te.Linear(32, 32)
    watch = watching(model)
    train(model, data(1e6))
    watch.rescale({0: 1.0})
    for _ in range(2):
        Seen(watch)
        train(model, data(1))
    assert Seen(watch)("overflow_ratio", "input") == pytest.approx(0.5)


def test_a_switched_layer_is_exact_and_comes_back(watching):
    model = te.Linear(32, 32, bias=False)
    watch, x = watching(model), data()
    for fp8 in (False, True):
        watch.set_precision("model", fp8=fp8)
        with autocast(RECIPE):
            assert torch.allclose(model(x), x @ model.weight.T, atol=1e-3 if x.is_cuda else 1e-6) != fp8


def test_a_deep_copy_whose_scales_never_update_is_noticed(watching):
    original = te.Linear(32, 32)
    train(original, data())
    model = copy.deepcopy(original)
    watch = watching(model)
    train(model, data(4))
    seen = Seen(watch)
    assert seen.numerics.scales_frozen and seen("next_overflow_ratio", "input") == pytest.approx(4)


def test_attach_names_what_no_longer_fits(monkeypatch):
    model = te.Linear(32, 32)
    monkeypatch.delattr(FP8GlobalStateManager, "reduce_and_update_fp8_tensors")
    with pytest.raises(AdapterError, match=r"lacks reduce_and_update_fp8_tensors.*2\.5 to 2\.21"):
        Fp8Layers(model, warn=print)
