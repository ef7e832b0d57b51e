"""Let the device hold back an update, through the `found_inf` that torch's fused optimizers accept."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


def cannot_hold(optimizers: Sequence[Any]) -> str | None:
    """Why a step with `found_inf` set would not be the same as no step."""
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if type(optimizer) not in _FUSED or not all(group.get("fused") for group in optimizer.param_groups):
            return (
                f"its {name} cannot hold back an update, as torch's Adam, AdamW and SGD can with fused=True"
            )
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


def makes_momentum(optimizers: Sequence[Any]) -> bool:
    """SGD allocates a group's momentum on its first update, and leaves it unwritten if that is held back."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            trained = (each for each in group["params"] if each.grad is not None)
            first = next(trained, None) if group.get("momentum") else None
            if first is not None and optimizer.state.get(first, {}).get("momentum_buffer") is None:
                return True
    return False


def _is_ours(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("fp8guard.")


@contextlib.contextmanager
def held_if(optimizers: Sequence[Any], held: torch.Tensor) -> Iterator[None]:
    """`held` is 1 or 0, as float32."""
    for optimizer in optimizers:
        optimizer.found_inf = held
    try:
        yield
    finally:
        for optimizer in optimizers:
            del optimizer.found_inf
