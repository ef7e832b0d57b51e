"""Run single TE modules outside FP8."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from fp8guard.hooks.inert import InertInCopies
from fp8guard.hooks.te import private


class HighPrecision:
    """Wraps each call of a module in a disabled autocast, until `remove`.

    Where ranks reduce their amaxes together, the module still plays its part in that: the other ranks
    may hold other layers, which stay in FP8 and would wait for it for ever.
    """

    def __init__(self, module: Any) -> None:
        self._module, self._marks = module, private.fp8_marks(module)
        private.set_fp8_marks(module, (False, self._marks[1]))  # if it comes back, the hooks were missed
        self._entered: list[tuple[AbstractContextManager[Any], bool]] = []
        self._handles = [
            module.register_forward_pre_hook(InertInCopies(self._enter)),
            module.register_forward_hook(InertInCopies(self._leave), always_call=True),
        ]

    def _enter(self, module: Any, args: tuple[Any, ...]) -> None:
        updates = False
        if private.autocast_reduces():
            if private.position(module, private.FORWARD) is None:  # or the ranks' buffers differ in length
                gemms = 2 if hasattr(module, "fc2_weight") else getattr(module, "num_gemms", 1)
                private.create_state(module, gemms)
            operands = (*args[:1], *module.parameters())
            if torch.is_grad_enabled() and any(operand.requires_grad for operand in operands):
                updates = private.claim_backward_update(module)
        context = private.outside_fp8()
        context.__enter__()
        self._entered.append((context, updates))

    def _leave(self, _module: Any, _args: Any, output: Any) -> None:
        if not self._entered:  # an earlier pre-hook may have raised before ours ran
            return
        context, updates = self._entered.pop()
        context.__exit__(None, None, None)
        result = output[0] if isinstance(output, tuple) else output
        if updates and result is not None and result.grad_fn is not None:
            result.grad_fn.register_hook(lambda *_: private.update_backward_scales())

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        private.set_fp8_marks(self._module, self._marks)
