"""Run one call of a TE layer again by itself, during the model's backward pass."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from fp8guard.hooks.calls import Repeatable, Visit, hooked
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.names import named_modules
from fp8guard.hooks.te import private
from fp8guard.hooks.te.adapter import TransformerEngine
from fp8guard.hooks.te.layers import Layer
from fp8guard.hooks.te.private.ops import Op, hook_diverted
from fp8guard.hooks.te.private.overrides import plain_gradients, swapped, without_overlap
from fp8guard.hooks.wrapping import unwrapped_forward


class _Module:
    def __init__(self, layer: Layer, casts: Any, watch: Fp8Layers) -> None:
        self._name, self._layer, self._watch = layer.name, layer.module, watch
        self._moved = None if casts is layer.module else casts  # to a safer recipe
        self._recipe, self._group = private.recipe(casts), casts.fp8_meta.get("fp8_group")

    @property
    def module(self) -> Any:
        return self._layer

    @contextlib.contextmanager
    def precision(self, *, low: bool) -> Iterator[None]:
        with (
            private.alone(self._recipe if low else None, self._group),
            plain_gradients(self.module),
            self._state(low=low),
        ):
            yield

    def _state(self, *, low: bool) -> contextlib.AbstractContextManager[None]:
        moved = low and self._moved is not None
        return swapped(self._layer, self._moved) if moved else contextlib.nullcontext()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with without_overlap(self._layer):
            return unwrapped_forward(self._layer)(*args, **kwargs)

    @contextlib.contextmanager
    def intercept(self, visit: Visit) -> Iterator[None]:
        with self._watch.outside_fp8([self._name]), hooked(self._name, self._layer, visit):
            yield


class _Operation(_Module):
    """Once switched, it has a fuser to itself, which shows what an `ops.Sequential` would hide."""

    @property
    def module(self) -> Any:
        return self._layer.op

    def _state(self, *, low: bool) -> contextlib.AbstractContextManager[None]:
        return super()._state(low=low) if low else swapped(self._layer, None)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        unit = self._layer.unit
        return type(unit).forward(unit, *args, **kwargs)

    @contextlib.contextmanager
    def intercept(self, visit: Visit) -> Iterator[None]:
        with self._watch.outside_fp8([self._name]):
            hook_diverted(self._layer, lambda *call: visit(self._name, *call))
            yield


def repeatable_layers(watch: Fp8Layers) -> dict[str, Repeatable | None]:
    """None for attention, which has no weights, and for a layer whose last pass was in high precision."""
    found: dict[str, Repeatable | None] = {}
    for adapter in watch.adapters:
        for layer, casts in adapter.casts() if isinstance(adapter, TransformerEngine) else ():
            scored = private.ran_in_fp8(casts) and not layer.is_attention
            kind = _Operation if isinstance(layer.module, Op) else _Module
            found[layer.name] = kind(layer, casts, watch) if scored else None
    return found


@contextlib.contextmanager
def marks_kept(model: torch.nn.Module) -> Iterator[None]:
    modules = private.stateful_modules(named_modules(model)).values()
    marks = {module: private.fp8_marks(module) for module in modules}
    # Megatron's layers clear this flag in every pass. Left so, the next step would use stale cached weights.
    firsts = {each: each.is_first_microbatch for each in modules if hasattr(each, "is_first_microbatch")}
    try:
        yield
    finally:
        for module, before in marks.items():
            private.set_fp8_marks(module, before)
        for module, first in firsts.items():
            module.is_first_microbatch = first
