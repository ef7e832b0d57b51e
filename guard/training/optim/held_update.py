"""Let the device hold back an update, through the `found_inf` that torch's fused optimizers accept."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from fp8guard.hooks.storage import plain_parts
from fp8guard.training.optim.optimizers import Optimization

_FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_QUANTIZED = "its optimizer updates weights that are stored in low precision"
_STRAY = "a parameter that trains is in none of its optimizers, so a bad gradient would stay there"


class Holding:
    def __init__(self, optimization: Optimization) -> None:
        self._optimization = optimization
        self._parameters: Sequence[torch.Tensor] = ()
        self._must_be_frozen: list[tuple[torch.Tensor, str]] = []

    def objection(self) -> str | None:
        """Why a step with `found_inf` set would not be the same as a step that is dropped."""
        optimization = self._optimization
        if why := next(filter(None, map(_cannot_hold, optimization.outer)), None):
            return why
        if self._parameters is not (parameters := optimization.parameters):
            self._parameters, optimized = parameters, set(map(id, optimization.held()))
            self._must_be_frozen = [
                (each, _QUANTIZED if id(each) in optimized else _STRAY)
                for each in parameters
                if id(each) not in optimized or "" not in plain_parts(each)
            ]
        return next((why for each, why in self._must_be_frozen if each.requires_grad), None)

    def possible_now(self) -> bool:
        """Once the gradients are there."""
        return self.objection() is None and not any(map(self._makes_momentum, self._optimization.outer))

    @staticmethod
    def _makes_momentum(optimizer: Any) -> bool:
        """SGD allocates a group's momentum on its first update, and leaves it unwritten if that is held."""
        for group in optimizer.param_groups:
            trained = (each for each in group["params"] if each.grad is not None)
            first = next(trained, None) if group.get("momentum") else None
            if first is not None and optimizer.state.get(first, {}).get("momentum_buffer") is None:
                return True
        return False

    @contextlib.contextmanager
    def held_if(self, held: torch.Tensor) -> Iterator[None]:
        """`held` is 1 or 0, as float32."""
        for optimizer in self._optimization.outer:
            optimizer.found_inf = held
        try:
            yield
        finally:
            for optimizer in self._optimization.outer:
                del optimizer.found_inf


def _cannot_hold(optimizer: Any) -> str | None:
    name = type(optimizer).__name__
    if type(optimizer) not in _FUSED or not all(group.get("fused") for group in optimizer.param_groups):
        return f"its {name} cannot hold back an update, as torch's Adam, AdamW and SGD can with fused=True"
    step = vars(optimizer).get("step")
    hooks = (
        *optimizer._optimizer_step_pre_hooks.values(),
        *optimizer._optimizer_step_post_hooks.values(),
        *_global_optimizer_pre_hooks.values(),
        *_global_optimizer_post_hooks.values(),
    )
    if (step and not hasattr(step, "_wrapped_by_lr_sched")) or not all(map(_is_ours, hooks)):
        return f"its {name} has step hooks, which must not run for an update that is dropped"
    return None


def _is_ours(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("fp8guard.")
