"""Hooks that last for one step, and see only its training passes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from fp8guard.hooks.capture import capturing
from fp8guard.hooks.compilation import Tracing, untraced
from fp8guard.hooks.edges import WeightHook
from fp8guard.hooks.samples import unnoticed


class StepHooks:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._handles: list[RemovableHandle | WeightHook] = []
        self._hooks: dict[torch.nn.Module, list[Callable[..., None]]] = {}
        self.tracing = Tracing()

    def before(self, module: torch.nn.Module, hook: Callable[..., None]) -> None:
        """`hook(args, kwargs)`, once the call is over, since Megatron's graphs allow no pre-hook."""
        self.after(module, lambda args, kwargs, _: hook(args, kwargs))

    def after(self, module: torch.nn.Module, hook: Callable[..., None]) -> None:
        """`hook(args, kwargs, output)`, before FSDP frees the weights or another hook replaces the output."""
        if module not in self._hooks:
            # The list is bound, since DataParallel calls a module's hooks with a replica of it.
            call = functools.partial(self._call_all, self._hooks.setdefault(module, []))
            self.keep(module.register_forward_hook(self._gated(call), prepend=True, with_kwargs=True))
        self._hooks[module].insert(0, hook)

    def keep(self, handle: RemovableHandle | WeightHook) -> None:
        self._handles.append(handle)

    def _gated(self, hook: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any) -> None:
            if torch.is_grad_enabled() and not capturing():
                hook(*args)

        return untraced(call, self.tracing)

    def _call_all(self, hooks: list[Callable[..., None]], module: torch.nn.Module, *rest: Any) -> None:
        for hook in hooks:
            with unnoticed(module, self._warn):
                hook(*rest)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._hooks = [], {}
