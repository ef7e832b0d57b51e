"""Run TE's modules outside FP8 for an extra pass, so that it adds no amax to their histories."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from fp8guard.hooks.te import private
from fp8guard.hooks.te.private.overrides import has_plain_userbuffers, without_overlap


@contextlib.contextmanager
def fp8_suspended(root: torch.nn.Module) -> Iterator[None]:
    """Also where the model's own `forward` enters TE's autocast."""
    entered: list[contextlib.ExitStack] = []

    def enter(module: Any, _: Any) -> None:
        entered.append(stack := contextlib.ExitStack())
        if private.fp8_enabled():
            stack.enter_context(private.autocast(None))
        if not has_plain_userbuffers():
            stack.enter_context(without_overlap(module))

    def leave(*_: Any) -> None:
        if entered:  # an earlier pre-hook may have raised before ours ran
            entered.pop().close()

    with contextlib.ExitStack() as undo:
        for module in private.stateful_modules(root.named_modules()).values():
            undo.enter_context(module.register_forward_pre_hook(enter))
            undo.enter_context(module.register_forward_hook(leave, always_call=True))
        if private.fp8_enabled():
            undo.enter_context(private.autocast(None))
        yield
