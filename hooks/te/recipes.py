"""Which of TE's recipes are safer than a layer's own, and one layer's stay in such a recipe."""

import math
from collections.abc import Callable
from typing import Any

import torch
from transformer_engine.common import recipe as te_recipes

from fp8guard.hooks.te import private
from fp8guard.hooks.te.layers import Layer
from fp8guard.hooks.te.private.ops import Op
from fp8guard.hooks.te.private.overrides import Casts

_CLASSES = {
    "delayed": "DelayedScaling",
    "current": "Float8CurrentScaling",
    "block": "Float8BlockScaling",
    "mxfp8": "MXFP8BlockScaling",
    "nvfp4": "NVFP4BlockScaling",
}
# The first choice comes first. Delayed scaling is never one, since it would start without scales.
_SAFER = {
    "nvfp4": ("mxfp8", "block", "current"),
    "delayed": ("block", "mxfp8", "current"),
    "current": ("block", "mxfp8"),
}
_MXFP8_BLOCK = 32


def name_of(module: Any) -> str | None:
    """The recipe that a module was last given, unless it is a custom one."""
    its = private.recipe(module)
    return next((n for n, kind in _CLASSES.items() if isinstance(its, getattr(te_recipes, kind, ()))), None)


def cannot_move(layer: Layer, to: str) -> str | None:
    """Why a layer cannot run in this recipe. Else None."""
    if private.has_fp8_weights(layer.module):
        return "its weight is stored in the format of its own recipe"
    if getattr(private.recipe(layer.module), "fp8_mha", False):
        return "with fp8_mha, it exchanges FP8 tensors with the attention"
    if lack := private.unsupported(to):
        return f"{to} cannot run here: {lack}"
    if to == "block" and isinstance(layer.module, Op) and layer.module.is_old:
        return "this Transformer Engine's operations lack block scaling"
    sizes = (
        size for weight in private.weights(layer.module) if weight is not None for size in weight.shape[-2:]
    )
    if to == "mxfp8" and any(size % _MXFP8_BLOCK for size in sizes):
        return f"mxfp8 needs a weight whose sizes are multiples of {_MXFP8_BLOCK}"
    return None


def safer_than(present: str | None) -> tuple[str, ...]:
    return _SAFER.get(present or "", ())


class SaferRecipe:
    def __init__(self, layer: Layer, name: str, warn: Callable[[str], None]) -> None:
        self.name, self._module, self._warn = name, layer.module, warn
        self.casts = Casts()
        self._lack = private.unsupported(name)  # a run may resume on other GPUs than it moved on
        self._recipes: dict[str | None, Any] = {}

    def for_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The recipe for this call of the layer. None if the call is to run in high precision."""
        if not private.fp8_enabled():
            return None
        if self._lack:
            self._warn(f"layers that were moved to {self.name} run in high precision: {self._lack}")
            return None
        outer = private.active_recipe()
        if not self._fits(args, kwargs, outer):
            self._warn(
                f"layers that were moved to {self.name} run in high precision whenever their input is "
                f"quantized already, or mxfp8 cannot divide its rows by {_MXFP8_BLOCK}"
            )
            return None
        # A backward pass that the user keeps in high precision stays there.
        override = getattr(outer, "backward_override", None)
        if override not in self._recipes:
            options = {"backward_override": override} if override else {}
            self._recipes[override] = getattr(te_recipes, _CLASSES[self.name])(**options)
        return self._recipes[override]

    def _fits(self, args: tuple[Any, ...], kwargs: dict[str, Any], outer: Any) -> bool:
        module, x = self._module, args[0] if args else next(iter(kwargs.values()))
        if private.is_quantized(x):
            return False
        if self.name != "mxfp8":
            return True
        # Sequence parallelism leaves each rank a part of the rows.
        multiple = _MXFP8_BLOCK * (private.scattering_ranks(module) or 1)
        splits = args[1] if len(args) > 1 else kwargs.get("m_splits")
        if not (module.grouped if isinstance(module, Op) else hasattr(module, "num_gemms")):
            return math.prod(x.shape[:-1]) % multiple == 0
        if splits is None or (isinstance(splits, torch.Tensor) and not splits.is_cpu):
            return type(outer).__name__ == _CLASSES["nvfp4"]  # whose groups are padded further than that
        return all(int(size) % multiple == 0 for size in splits)
