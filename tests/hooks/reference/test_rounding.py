"""The casts against other people's implementations: TE's Python references and dequantizers, and torchao."""

import pytest
import torch

from fp8guard.hooks import reference

pytestmark = pytest.mark.skipif(not reference.install(), reason="Transformer Engine is compiled")

import transformer_engine.pytorch as te  # noqa: E402
import transformer_engine_torch as tex  # noqa: E402
from transformer_engine.pytorch.tensor.float8_blockwise_tensor import Float8BlockQuantizer  # noqa: E402
from transformer_engine.pytorch.tensor.float8_tensor import Float8Quantizer  # noqa: E402

from fp8guard.hooks.reference.casts import load  # noqa: E402

E4M3, E5M2 = tex.DType.kFloat8E4M3, tex.DType.kFloat8E5M2
FORMATS = [(E4M3, torch.float8_e4m3fn), (E5M2, torch.float8_e5m2)]
INF, NAN = float("inf"), float("nan")


def wide(*shape):
    """Values over many binades, with a block of zeros."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(shape, generator=generator) * 2.0 ** torch.randint(-12, 6, shape, generator=generator)
    x[..., :32, :32] = 0
    return x.bfloat16()


def references(name):
    return pytest.importorskip(f"transformer_engine.pytorch.custom_recipes.reference_{name}")


@pytest.mark.te
@pytest.mark.parametrize(("code", "limit"), [(E4M3, 448), (E5M2, 57344)])
def test_delayed_casts_saturate_and_amax_ignores_nan(code, limit):
    quantizer = Float8Quantizer(torch.tensor([2.0]), torch.zeros(1), code)
    values = quantizer(torch.tensor([[1e6, -1e7, NAN, 1e-9, 1.01]])).dequantize()
    torch.testing.assert_close(values, torch.tensor([[limit / 2, -limit / 2, NAN, 0, 1]]), equal_nan=True)
    assert quantizer.amax == 1e7
    assert quantizer(torch.tensor([[INF]])).dequantize() == limit / 2 and quantizer.amax == INF


@pytest.mark.te
def test_a_gemm_refuses_an_operand_without_the_layout_that_hopper_reads():
    x = Float8Quantizer(torch.ones(1), torch.zeros(1), E4M3, columnwise=False)(torch.ones(16, 16))
    with pytest.raises(RuntimeError, match="column-wise"):
        tex.generic_gemm(x, False, x, False, *[None] * 9, 0, False, False)


@pytest.mark.parametrize(("code", "dtype"), FORMATS)
@pytest.mark.parametrize("power_of_two", [False, True])
def test_current_scaling_equals_tes_reference(code, dtype, power_of_two):
    x = wide(64, 96)
    ours = te.Float8CurrentScalingQuantizer(code, "cpu", force_pow_2_scales=power_of_two)(x)
    theirs = (
        references("current_scaling").CurrentScalingQuantizerRef(dtype, pow_2_scales=power_of_two).quantize(x)
    )
    assert torch.equal(ours._data, theirs.data.view(torch.uint8))
    assert torch.equal(ours._transpose, theirs.data_t.view(torch.uint8))
    assert ours._scale_inv.item() == theirs.scale.item()


@pytest.mark.te
@pytest.mark.parametrize("dimensions", [1, 2])
@pytest.mark.parametrize("columnwise", [False, True])
def test_block_scaling_is_read_by_tes_dequantizer_and_rounds_each_block_alone(dimensions, columnwise):
    x = wide(2, 100, 272).float()
    x[0, 0, 0] = 1e9
    options = {"rowwise": not columnwise, "columnwise": columnwise, "block_scaling_dim": dimensions}
    quantized = Float8BlockQuantizer(E4M3, **options)(x)
    expected = x.flatten(0, 1).clone()
    for band in (expected.T if columnwise else expected).split(1 if dimensions == 1 else 128):
        for block in band.split(128, dim=1):
            scale = 2 ** torch.log2(448 / block.abs().max().clamp(min=1e-20)).floor()
            block.copy_((block * scale).to(torch.float8_e4m3fn).float() / scale)
    assert torch.equal(quantized.dequantize(), expected.view(x.shape))  # TE's own Python
    assert torch.equal(load(quantized), expected.view(x.shape))


@pytest.mark.parametrize(("code", "dtype"), FORMATS)
def test_mxfp8_equals_torchao(code, dtype):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    x = wide(64, 160)
    ours = te.MXFP8Quantizer(code)(x)
    assert (ours._rowwise_scale_inv.shape, ours._columnwise_scale_inv.shape) == ((128, 8), (4, 256))
    for matrix, data, scales in (
        (x, ours._rowwise_data, ours._rowwise_scale_inv[:64, :5]),
        (x.T.contiguous(), ours._columnwise_data.T, ours._columnwise_scale_inv[:2, :160].T),
    ):
        their_scales, their_data = to_mx(matrix, dtype, 32, ScaleCalculationMode.RCEIL)
        assert torch.equal(scales, their_scales.view(torch.uint8).view(scales.shape))
        assert torch.equal(data, their_data.view(torch.uint8))
    for columnwise in (False, True):
        assert (load(ours, columnwise) - x).norm() < 0.07 * x.float().norm()


@pytest.mark.parametrize(("square", "hadamard"), [(False, False), (True, False), (False, True)])
def test_nvfp4_equals_tes_reference(square, hadamard):
    module, x = references("nvfp4"), wide(64, 160)
    ours = te.NVFP4Quantizer(with_2d_quantization=square, with_rht=hadamard, with_post_rht_amax=hadamard)(x)
    tile = (16 if square else 1, 16)
    quantizer = module.NVFP4QuantizerRef(
        references("utils").Fp4Formats.E2M1, quant_tile_shape=tile, with_rht=hadamard
    )
    theirs = quantizer.quantize(x)
    assert torch.equal(ours._rowwise_data, theirs.data) and torch.equal(ours._columnwise_data, theirs.data_t)
    assert torch.equal(ours._rowwise_scale_inv[:64, :10], theirs.scale.view(torch.uint8))
    assert torch.equal(ours._columnwise_scale_inv[:160, :4], theirs.scale_t.view(torch.uint8))
    assert (ours._amax_rowwise, ours._amax_columnwise) == (theirs.global_amax_row, theirs.global_amax_col)


def test_nvfp4_stochastic_rounding_is_unbiased_and_follows_torchs_seed():
    x = torch.full((256, 256), 2.3)
    x[:, ::16] = 6
    quantizer = te.NVFP4Quantizer(stochastic_rounding=True)
    draws = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        draws.append(quantizer(x).dequantize()[x < 6])
    assert draws[0].unique().tolist() == pytest.approx([2, 3])
    assert draws[0].mean().item() == pytest.approx(2.3, abs=0.01)
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])


def test_nvfp4_weights_can_be_transposed_after_the_cast():
    x = wide(64, 160)
    late = te.NVFP4Quantizer(with_2d_quantization=True, columnwise=False)(x)
    late.update_usage(rowwise_usage=True, columnwise_usage=True)
    assert torch.equal(load(late, True), load(late, False))


def test_an_nvfp4_variant_is_refused_rather_than_rounded_wrongly():
    with pytest.raises(NotImplementedError, match="4over6"):
        te.NVFP4Quantizer(nvfp4_use_4over6=True)(wide(64, 64))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["current", "block", "mxfp8", "nvfp4"])
def test_reference_casts_on_the_gpu_equal_those_on_the_cpu(recipe):
    x = wide(128, 256)
    quantizer = {
        "current": lambda: te.Float8CurrentScalingQuantizer(E4M3, "cuda"),
        "block": lambda: Float8BlockQuantizer(E4M3, rowwise=True, columnwise=True),
        "mxfp8": lambda: te.MXFP8Quantizer(E4M3),
        "nvfp4": lambda: te.NVFP4Quantizer(),
    }[recipe]()
    on_gpu = load(tex.quantize(x.cuda(), quantizer))
    assert on_gpu.is_cuda
    torch.testing.assert_close(on_gpu.cpu(), load(tex.quantize(x, quantizer)))
