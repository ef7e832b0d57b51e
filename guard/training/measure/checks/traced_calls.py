"""The calls of a model that a compiled function makes, where no Python of the model runs.

A hook notes the arguments. The compiler turns that into an assignment after the graph, not into an operation.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch._dynamo.comptime import ComptimeContext, comptime
from torch.utils.hooks import RemovableHandle

from fp8guard.hooks.compilation import REPEATING, at_each_compile, forget_graphs, uncompiled
from fp8guard.hooks.names import unwrapped
from fp8guard.training.measure.checks.calls import tensors_in


class _Listener:
    def __init__(self, module: torch.nn.Module) -> None:
        self.last: tuple[Any, dict[str, Any], dict[str, tuple[torch.dtype, bool]]] | None = None
        """The latest training call's arguments, and the autocast of their device."""
        self.traced = self.heard = False
        harmless: list[bool] = []

        def examine(context: ComptimeContext) -> None:
            proxy: Any = context.get_local("tensor").as_proxy()
            node = proxy.node
            tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.current_tracer
            # Floats that a graph must hand out can change its fusions. A checkpoint allows no assignment.
            is_free = node.op == "placeholder" or not node.meta["example_value"].is_floating_point()
            harmless.append(is_free and tracer.parent is None)

        @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
        def may_note() -> bool:
            self.traced, allowed = True, bool(harmless) and all(harmless)
            harmless.clear()
            return allowed

        def hook(_: Any, args: Any, kwargs: Any, __: Any) -> None:
            if torch.compiler.is_compiling():
                for tensor in tensors_in((args, kwargs)):  # noqa: B007
                    comptime(examine)
                if not may_note():
                    return
            elif REPEATING.active:
                return
            if torch.is_grad_enabled():
                self.last = args, kwargs, {kind: _autocast(kind) for kind in ("cpu", "cuda")}

        self.handle: RemovableHandle = module.register_forward_hook(uncompiled(hook), with_kwargs=True)


def _autocast(device: str) -> tuple[torch.dtype, bool]:
    return torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)


def _callable(modules: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """A list of modules stands for its members."""
    containers = torch.nn.ModuleList | torch.nn.ModuleDict
    return [
        found
        for each in modules
        for found in (_callable(each.children()) if isinstance(each, containers) else [unwrapped(each)])
    ]


class TracedCalls:
    """The model has the hook only while the compiler works, and for good once a graph has traced it."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._roots = _callable([model])
        self.listeners: dict[torch.nn.Module, _Listener] = {}
        self.insistent = False
        self._callbacks = contextlib.ExitStack()
        self._callbacks.enter_context(at_each_compile(self._listen))
        self._callbacks.enter_context(at_each_compile(self._drop_untraced, ended=True))

    def _listen(self) -> None:
        self.listeners |= {each: _Listener(each) for each in self._roots if each not in self.listeners}

    def _drop_untraced(self) -> None:
        for module in [module for module, listener in self.listeners.items() if not listener.traced]:
            self.listeners.pop(module).handle.remove()

    def insist(self) -> None:
        """At the cost of one compile: for a graph from before attach, or one that calls the model's parts."""
        self._callbacks.close()
        parts = _callable(child for root in self._roots for child in root.children())
        self._roots += [part for part in parts if next(part.parameters(), None) is not None]
        self._listen()
        self.insistent = True
        forget_graphs()

    def heard(self, module: torch.nn.Module) -> bool:
        return module in self.listeners and self.listeners[module].heard

    def end_step(self) -> None:
        for listener in self.listeners.values():
            listener.heard |= listener.last is not None
            listener.last = None

    def close(self) -> None:
        self._callbacks.close()
        while self.listeners:
            self.listeners.popitem()[1].handle.remove()
