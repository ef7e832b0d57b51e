"""The MXFP8 and NVFP4 layers of torchao and torchtitan. Without a Blackwell GPU, their kernels are replaced.

The classes, their autograd functions and their FSDP hooks are the libraries' own. Import this before
`torchtitan.quantization`, which needs names from torchao's nightly builds.
"""

import contextlib
import functools
import importlib
import importlib.util
import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torchao.prototype.moe_training import config as configs
from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear
from torchao.prototype.moe_training.nvfp4_training import nvfp4_linear
from torchao.prototype.moe_training.nvfp4_training.nvfp4_training import NVFP4TrainingConfig
from torchao.prototype.mx_formats import kernels
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.quantization import quantize_
from torchao.quantization.quantize_.common import KernelPreference

REAL = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (10, 0)
DEVICE = "cuda" if REAL else "cpu"
PREFERENCE = KernelPreference.AUTO if REAL else KernelPreference.EMULATED
WIDTH, EXPERTS = 128, 2
DENSE = ["ao-mxfp8", "ao-nvfp4", "ao-wrapped", "titan-mxfp8", "titan-nvfp4"]
GROUPED = ["ao-wrapped-grouped", "titan-mxfp8-grouped", "titan-nvfp4-grouped"]


# A stand-in's scales have one value for each element, so that a transposed operand needs no other layout.


def _spread(peaks_of, x, tile):
    tiles = x.float().unflatten(1, (-1, tile[1])).unflatten(0, (-1, tile[0]))
    return peaks_of(tiles.abs().amax((1, 3), keepdim=True)).expand_as(tiles).reshape(x.shape)


def _mx(x, tile=(1, 32)):
    def scale(peaks):
        padded = peaks.reshape(-1, 1).expand(-1, 32).contiguous()
        return to_mx(padded, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)[0].float().view_as(peaks)

    scales = _spread(scale, x, tile)
    return (x / scales).to(torch.float8_e4m3fn), scales.clone()


def _mxfp8_quantize_cuda(x, rowwise, colwise, scaling_mode):
    (rows, row_scales), (columns, column_scales) = _mx(x), _mx(x.T)
    return rows, columns.T, row_scales, column_scales


def _mxfp8_weight(weight):
    data, scales = _mx(weight, (32, 32))
    return data, scales, scales.T.contiguous()


def _nvfp4(x, tile=(1, 16)):
    overall = x.abs().max().float() / (448 * 6)
    scales = _spread(
        lambda peaks: (peaks / 6 / overall).nan_to_num().to(torch.float8_e4m3fn).float(), x, tile
    )
    scaled = (x / (scales * overall)).nan_to_num(posinf=0, neginf=0).clamp(-6, 6)
    return kernels.pack_uint4(kernels.f32_to_f4_unpacked(scaled.contiguous())), scales.contiguous()


def _rht_amax(x, *_, **__):
    """These leave out the Hadamard transform and the stochastic rounding."""
    return x.abs().max().float(), x.abs().max().float()


def _rht_quantize_row_col(x, *_, **__):
    return *_nvfp4(x.T), *_nvfp4(x)


def _nvfp4_weight(weight, *_):
    return *_nvfp4(weight, (16, 16)), *_nvfp4(weight.T, (16, 16))


def _values(data, scales):
    """An operand whose rows are summed over."""
    if data.dtype not in (torch.float4_e2m1fn_x2, torch.uint8):
        return data.float() * scales
    values = kernels.f4_unpacked_to_f32(kernels.unpack_uint4(data.view(torch.uint8)))
    return values * scales[0].view_as(values) * scales[1]


def _scaled_mm(a, b, *, scale_a, scale_b, output_dtype, bias=None, **_):
    product = _values(a, scale_a) @ _values(b.T, scale_b).T
    return (product if bias is None else product + bias).to(output_dtype)


def _scaled_mm_out(a, a_blocks, a_overall, b, b_blocks, b_overall, *, out):
    out.copy_(_values(a, (a_blocks, a_overall)) @ _values(b.T, (b_blocks, b_overall)).T)


def _nvfp4_grouped_mm(a, weights, sign_vector, sr_seed, offs, **_):
    def rounded(x, tile):
        data, scales = _nvfp4(x.detach(), tile)
        return x + (_values(data, (scales, x.detach().abs().max() / (448 * 6))) - x).detach()

    groups = zip([0, *offs.tolist()], offs.tolist(), weights, strict=False)
    parts = [rounded(a[start:end], (1, 16)) @ rounded(weight, (16, 16)).T for start, end, weight in groups]
    return F.pad(torch.cat(parts), (0, 0, 0, len(a) - int(offs[-1]))).bfloat16()


_NIGHTLY_GROUPED = "torchao.prototype.moe_training.nvfp4_training.nvfp4_grouped_mm"


@functools.cache
def titan():
    """The package `torchtitan.quantization`, with all four kinds of layer."""
    if importlib.util.find_spec("torchtitan") is None:
        pytest.skip("needs torchtitan")
    if REAL:
        package = importlib.import_module("torchtitan.quantization")
        if None in (package.MXFP8Linear, package.NVFP4Linear):
            pytest.skip("torchtitan's layers need a nightly torchao")
        return package
    importlib.import_module("examples.without_gpu.for_torchtitan")
    grouped = types.ModuleType(_NIGHTLY_GROUPED)
    grouped._to_nvfp4_rht_rs_then_scaled_grouped_mm = _nvfp4_grouped_mm
    sys.modules[_NIGHTLY_GROUPED] = grouped
    with (
        mock.patch.multiple(
            kernels,
            create=True,
            mxfp8_quantize_cuda=_mxfp8_quantize_cuda,
            triton_mx_block_rearrange=lambda scales: scales,
            triton_to_mxfp8_32x32_swizzle_dim0_qdata_dim01_scale=_mxfp8_weight,
        ),
        mock.patch.multiple(
            nvfp4_linear,
            create=True,
            _resolve_use_cutedsl=lambda _: False,
            _rht_amax=_rht_amax,
            _rht_quantize_row_col=_rht_quantize_row_col,
            _weight_quantize_2d=lambda weight, _: nvfp4_linear._triton_weight_quantize_2d(weight),
        ),
    ):
        # Another test may have imported these already, and so have found the layers missing.
        names = [f"torchtitan.quantization{part}" for part in (".mxfp8", ".nvfp4", "")]
        for name in (*names, "torchtitan.config.transform.quantization"):
            importlib.reload(importlib.import_module(name))
    sys.modules["torchtitan.quantization.nvfp4.linear"]._nvfp4_scaled_mm_out = _scaled_mm_out
    return sys.modules["torchtitan.quantization"]


@contextlib.contextmanager
def kernels_here():
    """Run the layers inside this."""
    if REAL:
        yield
        return

    def add_product(total, a, b, **scales):
        total += _scaled_mm(a, b, output_dtype=total.dtype, **scales)

    emulated = configs.MXFP8TrainingOpConfig(kernel_preference=PREFERENCE)
    with (
        mock.patch.multiple(F, create=True, scaled_mm=_scaled_mm, scaled_addmm_=add_product),
        mock.patch.multiple(
            nvfp4_linear,
            triton_rht_amax=_rht_amax,
            triton_rht_quantize_row_col=_rht_quantize_row_col,
            triton_weight_quantize_2d=_nvfp4_weight,
        ),
        # torch_remat words an error through this function of torch's nightly builds.
        mock.patch.object(torch._C, "_set_storage_data_ptr_access_error_msg", lambda *_: None, create=True),
        mock.patch.object(configs.MXFP8TrainingOpConfig, "from_recipe", lambda _: emulated),
    ):
        yield


class Experts(torch.nn.Module):
    """As models write them for `quantize_`."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(EXPERTS, WIDTH, WIDTH))

    def forward(self, x, ends):
        return torch._grouped_mm(x, self.weight.transpose(-2, -1), offs=ends)


def layer_of(name, dtype=torch.bfloat16, **options):
    """A square layer. A grouped one also takes the ends of its groups."""
    library, recipe, *grouped = name.split("-")
    if library == "titan":
        layer = _titan_layer(recipe, grouped, options)
    elif recipe == "mxfp8":
        layer = MXFP8Linear(WIDTH, WIDTH, kernel_preference=PREFERENCE, **{"bias": False, **options})
    else:
        layer = Experts() if grouped else torch.nn.Linear(WIDTH, WIDTH, **{"bias": False, **options})
    layer.to(DEVICE, dtype)
    with torch.no_grad():
        layer.weight.copy_(torch.randn(layer.weight.shape) / WIDTH**0.5)
    if library == "titan":
        layer._init_self_buffers()
    elif recipe != "mxfp8":
        wrapping = configs.MXFP8TrainingOpConfig(kernel_preference=PREFERENCE)
        holder = torch.nn.Sequential(layer)
        quantize_(holder, NVFP4TrainingConfig() if recipe == "nvfp4" else wrapping, lambda m, _: m is layer)
        layer = holder[0]
    return layer


def _titan_layer(recipe, grouped, options):
    package, sizes = titan(), {"in_features": WIDTH, "out_features": WIDTH}
    if not grouped:
        return getattr(package, f"{recipe.upper()}Linear").Config(**sizes, **options).build()
    from torchtitan.models.common.linear import GroupedLinear

    experts = sys.modules[f"torchtitan.quantization.{recipe}.experts"]
    kind = getattr(experts, f"_get_{recipe}_grouped_linear_cls")(GroupedLinear)
    return kind.Config(group_size=EXPERTS, **sizes, **options).build()
