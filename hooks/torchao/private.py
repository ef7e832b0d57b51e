"""Every use of torchao's private interface, and the check that it still fits."""

import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fp8guard.hooks.formats import E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ
from fp8guard.hooks.protocol import AdapterError
from fp8guard.hooks.scaling import COLUMN, ROW, TENSOR, Scaling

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


def check_fit(module: Any) -> None:
    """Fail at attach, rather than watch nothing for a whole run."""
    casts = [name for pair in _CASTS for name, _ in pair]
    needs = [
        (_linear, ["tensor_already_casted_to_fp8"]),
        (_utils, ["EPS"]),
        (_fsdp, ["WeightWithDynamicFloat8CastTensor"]),
        (getattr(module, "config", None), [*casts, "round_scales_to_power_of_2"]),
    ]
    if lacking := [name for owner, names in needs for name in names if not hasattr(owner, name)]:
        raise AdapterError(
            f"This torchao does not fit fp8guard: it lacks {', '.join(lacking)}. "
            "Use torchao 0.18, or upgrade fp8guard."
        )


def scalings(module: Any) -> tuple[Scaling | None, ...]:
    """How the input, weight and gradient are first cast. None for one that never is."""
    config = module.config

    def first(pair: Iterable[tuple[str, tuple[int, int]]]) -> Scaling | None:
        for name, axis in pair:
            cast = getattr(config, name)
            if cast.scaling_type.value != "disabled":
                tile = axis if cast.scaling_granularity.value == "axiswise" else TENSOR
                rounded = config.round_scales_to_power_of_2
                return Scaling(_FORMATS[cast.target_dtype], tile, rounded, _utils.EPS, finite=False)
        return None

    return tuple(first(pair) for pair in _CASTS)


def before_cast(tensor: Any) -> torch.Tensor | None:
    """This rank's high-precision values. None if they arrive in FP8 already, or there are none."""
    if _is_cast(tensor):
        return None
    if isinstance(tensor, _DTensor):
        tensor = tensor.to_local()
    if isinstance(tensor, _GatheredInFp8):
        tensor = tensor._tensor
    return tensor.detach() if tensor.numel() else None


def gathered_weight(module: Any) -> Any:
    """The shard that FSDP will cast to FP8 before it gathers it, if it does."""
    shard = getattr(module.weight, "_local_tensor", None)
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


def replace_forward(wrap: Callable[[Any], Any], attribute: str) -> Callable[[], None]:
    """Wrap the forward of every layer, which finds None in `attribute` unless it has its own."""
    before = Float8Linear.forward
    ours = Float8Linear.forward = wrap(before)
    setattr(Float8Linear, attribute, None)

    def undo() -> None:
        if Float8Linear.forward is ours:  # a patch that someone else has wrapped since stays, and idles
            Float8Linear.forward = before
            delattr(Float8Linear, attribute)

    return undo
