"""Catch a layer's calls, and run one again by itself in either precision."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch

from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.names import named_modules

Visit = Callable[[str, Sequence[Any], Mapping[str, Any], Any], Any]
"""Takes a layer's name and a call's arguments, keywords and result. Returns the result to go on with."""


class Repeatable(Protocol):
    """A layer that is called on its own, with no hooks, and hands its weights' gradients to autograd."""

    @property
    def module(self) -> torch.nn.Module:
        """Holds its weights."""

    def precision(self, *, low: bool) -> contextlib.AbstractContextManager[object]:
        """Encloses both `forward` and the backward pass of its result."""

    def forward(self, *args: Any, **kwargs: Any) -> Any: ...

    def intercept(self, visit: Visit) -> contextlib.AbstractContextManager[object]: ...


def hooked(name: str, module: torch.nn.Module, visit: Visit) -> contextlib.AbstractContextManager[object]:
    # First among the hooks, so that FSDP has gathered the weights when the result's gradient arrives.
    return module.register_forward_hook(lambda _, *call: visit(name, *call), prepend=True, with_kwargs=True)


class _SwitchedLayer:
    """Any layer whose own `forward` obeys `set_precision`."""

    def __init__(self, name: str, module: torch.nn.Module, watch: Fp8Layers) -> None:
        self.module = module
        self._name, self._watch = name, watch
        self._outside = contextlib.ExitStack()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.forward(*args, **kwargs)  # a switch may replace it

    @contextlib.contextmanager
    def precision(self, *, low: bool) -> Iterator[None]:
        if low:
            self._outside.close()
        try:
            yield
        finally:
            self._outside.enter_context(self._watch.outside_fp8([self._name]))

    @contextlib.contextmanager
    def intercept(self, visit: Visit) -> Iterator[None]:
        with self._outside, hooked(self._name, self.module, visit):
            self._outside.enter_context(self._watch.outside_fp8([self._name]))
            yield


def repeatable_layers(model: torch.nn.Module, watch: Fp8Layers) -> dict[str, Repeatable]:
    """Call this after a pass in low precision, which shows the recipe of each layer.

    While a layer is intercepted, the model's own passes run it in high precision.
    """
    found: dict[str, Repeatable | None] = {}
    if "transformer_engine.pytorch" in sys.modules:
        from fp8guard.hooks.calls import te

        found = te.repeatable_layers(watch)
    modules = dict(named_modules(model))
    layers = {
        name: found[name] if name in found else _SwitchedLayer(name, modules[name], watch)
        for name in watch.layers
        if not watch.cannot_switch(name)
    }
    return {name: layer for name, layer in layers.items() if layer is not None}


def marks_kept(model: torch.nn.Module) -> contextlib.AbstractContextManager[object]:
    """Put back what a library notes on its modules about their last pass."""
    if "transformer_engine.pytorch" not in sys.modules:
        return contextlib.nullcontext()
    from fp8guard.hooks.calls import te

    return te.marks_kept(model)
