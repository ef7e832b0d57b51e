"""Every use of torchao's private interface, and the check that it still fits."""

import functools
import importlib
import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from fp8guard.hooks.formats import E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ
from fp8guard.hooks.protocol import AdapterError
from fp8guard.hooks.scaling import COLUMN, MXFP8, ROW, TENSOR, Scaling

_linear: Any = importlib.import_module("torchao.float8.float8_linear")
_utils: Any = importlib.import_module("torchao.float8.float8_utils")
_fsdp: Any = importlib.import_module("torchao.float8.fsdp_utils")
Float8Linear: Any = _linear.Float8Linear
# Missing names fail in `check_fit`, and only for a model that has such layers.
_is_cast: Any = getattr(_linear, "tensor_already_casted_to_fp8", None)
_GatheredInFp8: Any = getattr(_fsdp, "WeightWithDynamicFloat8CastTensor", None)
_DTensor: Any = importlib.import_module("torch.distributed.tensor").DTensor

_FORMATS = {
    torch.float8_e4m3fn: E4M3,
    torch.float8_e5m2: E5M2,
    torch.float8_e4m3fnuz: E4M3_FNUZ,
    torch.float8_e5m2fnuz: E5M2_FNUZ,
}
# Each operand is cast for two GEMMs, and an axiswise scale follows the dimension that is summed over.
_CASTS = (
    (("cast_config_input", ROW), ("cast_config_input_for_grad_weight", COLUMN)),
    (("cast_config_weight", ROW), ("cast_config_weight_for_grad_input", COLUMN)),
    (("cast_config_grad_output", ROW), ("cast_config_grad_output_for_grad_weight", COLUMN)),
)
_PROTOTYPE = "torchao.prototype.moe_training"
# How far each way of rounding an MX scale takes a block's peak. Above 448, the peak may saturate.
_MX_REACH = {"rceil": 448.0, "ceil": 256.0, "even": 495.999, "floor": 511.999}


def require(library: str, version: str, needs: Iterable[tuple[Any, Iterable[str]]]) -> None:
    """Fail at attach, rather than watch nothing for a whole run."""
    if lacking := [name for owner, names in needs for name in names if not hasattr(owner, name)]:
        raise AdapterError(
            f"This {library} does not fit fp8guard: it lacks {', '.join(lacking)}. "
            f"Use {library} {version}, or upgrade fp8guard."
        )


def check_fit(module: Any) -> None:
    casts = [name for pair in _CASTS for name, _ in pair]
    needs = [
        (_linear, ["tensor_already_casted_to_fp8"]),
        (_utils, ["EPS"]),
        (_fsdp, ["WeightWithDynamicFloat8CastTensor"]),
        (getattr(module, "config", None), [*casts, "round_scales_to_power_of_2"]),
    ]
    require("torchao", "0.18", needs)


def _prototype(path: str, name: str) -> Any:
    """A class that no object can have unless the user has imported it. Else ()."""
    return getattr(sys.modules.get(f"{_PROTOTYPE}.{path}"), name, ())


def mxfp8_linear() -> Any:
    return _prototype("mxfp8_linear", "MXFP8Linear")


def nvfp4_linear() -> Any:
    return _prototype("nvfp4_training.nvfp4_training", "NVFP4Linear")


def mx_scalings(config: Any) -> tuple[Scaling, ...]:
    require("torchao", "0.18", [(config, ["scale_calculation_mode"])])
    return (replace(MXFP8, reach=_MX_REACH[config.scale_calculation_mode.value]),) * 3


def is_mx(tensor: Any) -> bool:
    return type(tensor).__name__ in ("MXTensor", "NVFP4Tensor")


def is_wrapped(weight: Any) -> bool:
    """Whether `quantize_` has wrapped this weight for training."""
    return type(weight).__name__ in ("MXFP8TrainingWeightWrapperTensor", "Float8TrainingWeightWrapperTensor")


def wrapper_config(weight: Any) -> Any:
    local = getattr(weight, "_local_tensor", weight)
    return local.config if is_wrapped(local) else None


def unwrapped(weight: Any) -> Any:
    """The plain values of a weight that may be wrapped, through which the gradient flows."""
    if not is_wrapped(weight):
        return weight
    if torch.compiler.is_compiling():
        return weight * 1  # arithmetic drops the wrapper, and the compiler drops the copy
    return sys.modules[f"{_PROTOTYPE}.utils"].unwrap_weight(weight)


def wrapper_recipe(config: Any, *, grouped: bool) -> tuple[str, tuple[Scaling | None, ...]]:
    if not hasattr(config, "float8_linear_recipe"):
        return "mxfp8", mx_scalings(config)
    if grouped:
        return "rowwise", (Scaling(_FORMATS[config.float8_dtype], ROW, True, _utils.EPS, finite=False),) * 3
    return config.float8_linear_recipe.partition("_")[0], scalings(config._float8_linear_config)


def scalings(config: Any) -> tuple[Scaling | None, ...]:
    """How a float8 layer's input, weight and gradient are first cast. None for one that never is."""

    def first(pair: Iterable[tuple[str, tuple[int, int]]]) -> Scaling | None:
        for name, axis in pair:
            cast = getattr(config, name)
            if cast.scaling_type.value != "disabled":
                tile = axis if cast.scaling_granularity.value == "axiswise" else TENSOR
                rounded = config.round_scales_to_power_of_2
                return Scaling(_FORMATS[cast.target_dtype], tile, rounded, _utils.EPS, finite=False)
        return None

    return tuple(first(pair) for pair in _CASTS)


def before_cast(tensor: Any, ends: torch.Tensor | None = None) -> torch.Tensor | None:
    """This rank's high-precision values. None if they arrive quantized already, or there are none.

    Rows past the last of a grouped GEMM's `ends` belong to no group and may hold anything, so they read as 0.
    """
    if _is_cast(tensor):
        return None
    if isinstance(tensor, _DTensor):
        tensor = tensor.to_local()
    if isinstance(tensor, _GatheredInFp8):
        tensor = tensor._tensor
    if is_wrapped(tensor):
        tensor = tensor._data
    if is_mx(tensor) or not tensor.numel():
        return None
    if ends is None:
        return tensor.detach()  # type: ignore[no-any-return]
    return torch.where(
        torch.arange(len(tensor), device=tensor.device)[:, None] < ends[-1], tensor.detach(), 0
    )


def gathered_weight(module: Any) -> Any:
    """The shard that FSDP will cast to FP8 before it gathers it, if it does."""
    shard = getattr(getattr(module, "weight", None), "_local_tensor", None)
    return shard if isinstance(shard, _GatheredInFp8) else None


def gathers_in_fp8(module: Any) -> bool:
    return gathered_weight(module) is not None or bool(_is_cast(module.weight))


def swap_precomputed_scale(shard: Any, scale: torch.Tensor | None) -> torch.Tensor | None:
    """Without one, the next all-gather works out the same scale from the weights as they then are."""
    before: torch.Tensor | None = shard._precomputed_scale
    shard._precomputed_scale = scale
    return before


def casts_around(module: torch.nn.Module) -> bool:
    """Whether one of torchao's tensor-parallel styles casts this module's input before it runs."""
    for hook in module._forward_pre_hooks.values():
        for cell in getattr(hook, "__closure__", None) or ():
            held = cell.cell_contents
            origin = getattr(held.func if isinstance(held, functools.partial) else held, "__module__", None)
            if origin == "torchao.float8.float8_tensor_parallel":
                return True
    return False
