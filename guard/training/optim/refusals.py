"""Refuse optimizers whose update the guard could neither hold back nor change."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fp8guard.errors import GuardError
from fp8guard.hooks.capture import capturing
from fp8guard.training.optim.nesting import host_copies, optimizers_in
from fp8guard.training.options import Options

_REMEDY = "so the guard cannot come between gradient and update. Use an optimizer that updates in its step()."


def refuse_unguardable(
    parameters: Sequence[torch.Tensor], optimizers: Sequence[Any], options: Options
) -> None:
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if name == "LayerWiseDummyOptimizer" or hasattr(optimizer, "fused_backward"):  # the latter is LOMO
            raise GuardError(f"{name} is layer-wise: it updates during the backward pass, {_REMEDY}")
        if copies := host_copies(optimizer):
            _check_offload(name, next(iter(copies)), options)
    for parameter in parameters:
        if hasattr(parameter, "_in_backward_optimizers") or any(map(_steps_an_optimizer, _hooks(parameter))):
            raise GuardError(f"An optimizer steps layer-wise, in a hook of the backward pass, {_REMEDY}")


def refuse_capture(*_: Any) -> None:
    """Also serves as an optimizer's hook."""
    if capturing():
        raise GuardError(
            "The optimizer step is being captured in a CUDA graph, whose replay the guard could not stop. "
            "Capture only the forward and backward pass, and pass cuda_graphs=True."
        )


def _hooks(parameter: torch.Tensor) -> Iterator[Any]:
    for hooks in (parameter._post_accumulate_grad_hooks, parameter._backward_hooks):
        yield from (hooks or {}).values()


def _steps_an_optimizer(hook: Any) -> bool:
    """Whether its code names `step`, and it has an optimizer to call that on."""
    held: list[Any] = []
    while isinstance(hook, functools.partial):
        held += [*hook.args, *hook.keywords.values()]
        hook = hook.func
    if not inspect.isroutine(hook):
        hook = hook.__call__
    if not hasattr(hook, "__code__") or "step" not in hook.__code__.co_names:
        return False
    scope, owner = inspect.getclosurevars(hook), getattr(hook, "__self__", None)
    held += [*scope.nonlocals.values(), *scope.globals.values(), *(hook.__defaults__ or ()), owner]
    for holder in list(held):
        held += [v for name, v in getattr(holder, "__dict__", {}).items() if name in hook.__code__.co_names]
    return any(map(optimizers_in, held))


def _check_offload(name: str, parameter: torch.Tensor, options: Options) -> None:
    scopes = (
        inspect.getclosurevars(hook).nonlocals for hook in _hooks(parameter) if inspect.isfunction(hook)
    )
    if any(scope.get("offload_gradients") for scope in scopes):
        raise GuardError(
            f"With offload_gradients=True, {name} frees each gradient during the backward pass, before the "
            "guard can judge it. Turn that off."
        )
    if options.clip_grad_norm is not None:
        raise GuardError(
            f"{name} copies each gradient to the host during the backward pass, so clipping would not "
            "reach its update. Leave clip_grad_norm out."
        )
