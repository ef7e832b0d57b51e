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
        self.tracing = Tracing()

    def before(self, module: torch.nn.Module, hook: Callable[..., None]) -> None:
        """`hook(args, kwargs)`, once the call is over, since Megatron's graphs allow no pre-hook."""
        self.after(module, lambda args, kwargs, _: hook(args, kwargs))

    def after(self, module: torch.nn.Module, hook: Callable[..., None]) -> None:
        """`hook(args, kwargs, output)`, before FSDP frees the weights or another hook replaces the output."""
        self.keep(module.register_forward_hook(self._careful(hook), prepend=True, with_kwargs=True))

    def keep(self, handle: RemovableHandle) -> None:
        self._handles.append(handle)

    def _careful(self, hook: Callable[..., None]) -> Callable[..., None]:
        def call(module: torch.nn.Module, *rest: Any) -> None:
            if torch.is_grad_enabled() and not capturing():
                with unnoticed(module, self._warn):
                    hook(*rest)

        return untraced(call, self.tracing)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []
