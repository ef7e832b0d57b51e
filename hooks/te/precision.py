"""Run single TE modules outside FP8."""

from contextlib import AbstractContextManager
from typing import Any

from fp8guard.hooks.te import private


class HighPrecision:
    """Wraps each call of a module in a disabled autocast, until `remove`."""

    def __init__(self, module: Any) -> None:
        self._entered: list[AbstractContextManager[Any]] = []
        self._handles = [
            module.register_forward_pre_hook(self._enter),
            module.register_forward_hook(self._leave, always_call=True),
        ]

    def _enter(self, *_: Any) -> None:
        context = private.outside_fp8()
        context.__enter__()
        self._entered.append(context)

    def _leave(self, *_: Any) -> None:
        if self._entered:  # an earlier pre-hook may have raised before ours ran
            self._entered.pop().__exit__(None, None, None)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
