"""Hooks that last for one step, and see only its training passes."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from fp8guard.hooks.capture import capturing
from fp8guard.hooks.compilation import Tracing, untraced
from fp8guard.hooks.samples import unnoticed


class StepHooks:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._handles: list[RemovableHandle] = []
        self._hooks: dict[torch.nn.Module, list[Callable[..., None]]] = {}
        self.tracing = Tracing()

    def before(self, module: torch.nn.Module, hook: Callable[..., None]) -> None:
        """`hook(args, kwargs)`, once the call is over, since Megatron's graphs allow no pre-hook."""
        self.after(module, lambda args, kwargs, _: hook(args, kwargs))

    def after(self, module: torch.nn.Module, hook: Callable[..., None]) -> None:
        """`hook(args, kwargs, output)`, before FSDP frees the weights or another hook replaces the output."""
        if module not in self._hooks:
            self.keep(module.register_forward_hook(self._forward_hook(), prepend=True, with_kwargs=True))
        self._hooks.setdefault(module, []).insert(0, hook)

    def keep(self, handle: RemovableHandle) -> None:
        self._handles.append(handle)

    def _forward_hook(self) -> Callable[..., None]:
        def call(*args: Any) -> None:
            if torch.is_grad_enabled() and not capturing():
                self._call_hooks(*args)

        return untraced(call, self.tracing)

    def _call_hooks(self, module: torch.nn.Module, *rest: Any) -> None:
        for hook in self._hooks.get(module, ()):
            with unnoticed(module, self._warn):
                hook(*rest)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._hooks = [], {}
