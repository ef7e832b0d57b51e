"""Hand-written FP8 layers behind the adapter protocol."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from fp8guard.hooks.capture import CAPTURED, capturing
from fp8guard.hooks.compilation import (
    REPEATING,
    Recompiles,
    Tracing,
    compiled_functions,
    untraced,
    without_recompiles,
)
from fp8guard.hooks.custom.declarations import declaration
from fp8guard.hooks.custom.detection import looks_like_fp8
from fp8guard.hooks.names import named_modules
from fp8guard.hooks.products import is_plain
from fp8guard.hooks.protocol import KINDS, Numerics
from fp8guard.hooks.samples import SampleQueue, pick, unnoticed
from fp8guard.hooks.storage import local
from fp8guard.hooks.transfer import Transfer

_UNDECLARED = "it is hand-written. Name its high-precision path with fp8guard.declare_layer"


def adapter(
    model: torch.nn.Module, warn: Callable[[str], None], taken: Collection[str]
) -> "Handwritten | None":
    """`taken` are the libraries' layers. A mere guess must not hide that those have fallen silent."""
    found = {
        name: module
        for name, module in named_modules(model)
        if name not in taken and (declaration(module) or (not taken and looks_like_fp8(module)))
    }
    return Handwritten(found, warn) if found else None


class _HighPrecision:
    """Stands in for one module's `forward`, where the compiler can trace it. A copy is not switched."""

    def __init__(self, module: torch.nn.Module, function: Callable[..., Any]) -> None:
        self.module, self.function = module, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (type(self.module).forward, self.module)


class Handwritten:
    """It measures the tensors before their casts, and nothing about the casts."""

    def __init__(self, modules: dict[str, torch.nn.Module], warn: Callable[[str], None]) -> None:
        self._modules, self._warn = modules, warn
        self.tensors = [(name, kind, "") for name in modules for kind in KINDS]
        self.unused = set[str]()
        self._switched: frozenset[str] = frozenset()
        self._captured: set[str] = set()
        self._chosen: Collection[int] = ()
        self._queue = self._collected = SampleQueue(len(self.tensors))
        self._calling = self._called = self._ever_called = False
        self._tracing, self._recompiles = Tracing(), Recompiles()
        # They stay, since a hook that comes and goes would cost a compile each time.
        self._handles = [
            module.register_forward_hook(
                untraced(functools.partial(self._see, name, 3 * at), self._tracing), prepend=True
            )
            for at, (name, module) in enumerate(modules.items())
        ]

    def sample(self, layers: Collection[str], tensors: Collection[int], weighed: Collection[int]) -> None:
        self._chosen = tensors
        if self._compiled:
            self._recompiles.expect(self._switched)

    def _see(self, name: str, first: int, module: torch.nn.Module, args: Any, output: Any) -> None:
        if not torch.is_grad_enabled() and not REPEATING.sampled:
            return
        if not REPEATING.active:
            self._calling = self._ever_called = True
        if capturing():
            self._captured.add(name)
        elif first in self._chosen and name not in self._switched:
            self._take(module, first, args[0] if args else None)
            if first + 1 not in self._queue.seen:
                self._take(module, first + 1, next((p for p in module.parameters() if p.dim() > 1), None))
            if torch.is_tensor(output) and output.requires_grad:
                output.register_hook(functools.partial(self._take, module, first + 2))

    def _take(self, module: torch.nn.Module, tensor: int, values: Any) -> None:
        with unnoticed(module, self._warn):
            if not is_plain(values := local(values)) or values.element_size() == 1:
                return
            self._queue.add_amax(tensor, values)
            few = pick(values).float()
            squares = (few / few.abs().max()).square()  # keeps the fourth powers inside float32
            self._queue.add_value("kurtosis", tensor, squares.square().mean() / squares.mean().square())
            if declaration(module) is not None:  # with it the rules know that `bf16` leaves a cast behind
                self._queue.keep(tensor, {"format_bits": 8})

    @property
    def _compiled(self) -> bool:
        """A graph from before attach never traces the hooks."""
        return self._tracing.happened or (not self._ever_called and compiled_functions() > 0)

    def collect(self, transfer: Transfer) -> None:
        self._collected, self._queue = self._queue, SampleQueue(len(self.tensors))
        self._called, self._calling = self._calling, False
        self._collected.collect(transfer)

    def signals_on_device(self, names: Collection[str]) -> dict[str, torch.Tensor]:
        return self._collected.on_device(names, {})

    def decode(self, transfer: Transfer) -> Numerics:
        layers = len(self._modules) - len(self._switched)
        return self._collected.numerics(layers, "hand-written", called=self._called, compiled=self._compiled)

    def can_rescale(self, tensor: int) -> bool:
        return False

    def rescale(self, amax: Mapping[int, float]) -> None:
        """The scales are the layer's own business."""

    def cannot_switch(self, layer: str, kinds: Collection[str] = ()) -> str | None:
        module = self._modules[layer]
        if layer in self._captured:
            return CAPTURED
        if declaration(module) is None:
            return _UNDECLARED
        replaced = "forward" in vars(module) and layer not in self._switched
        return "something else has replaced its forward" if replaced else None

    def set_precision(self, layer: str, *, fp8: bool) -> None:
        module = self._modules[layer]
        if fp8 and isinstance(vars(module).get("forward"), _HighPrecision):
            del vars(module)["forward"]
        elif not fp8 and (declared := declaration(module)) is not None:
            vars(module)["forward"] = _HighPrecision(module, declared.high_precision)
            self._recompiles.allow()
        self._switched = self._switched - {layer} if fp8 else self._switched | {layer}

    def safer_recipes(self, layer: str) -> dict[str, str | None]:
        return {}

    def set_recipe(self, layer: str, recipe: str | None) -> None:
        """It has only the one that it was written with."""

    def state(self) -> dict[str, torch.Tensor]:
        """Scales that it keeps in buffers are restored with the model's other buffers."""
        return {}

    def restore(self, state: Mapping[str, torch.Tensor]) -> None:
        """See `state`."""

    def refresh_weights(self) -> None:
        """No cached cast is known."""

    @contextlib.contextmanager
    def rerun(self, *, as_used: bool) -> Iterator[None]:
        before, compiled = (self._queue, self._calling), self._compiled
        self._queue, self._calling = SampleQueue(len(self.tensors)), False
        try:
            with without_recompiles(eager=bool(self._chosen)) if compiled else contextlib.nullcontext():
                yield
        finally:
            self._queue, self._calling = before

    def close(self) -> None:
        for layer in self._switched:
            self.set_precision(layer, fp8=True)
        for handle in self._handles:
            handle.remove()
        self._recompiles.close(compiled=self._tracing.happened)
