"""Optimizers inside optimizers: the wrappers of trainers, and those that offload their work to the host."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from fp8guard.training.options import OptionError, listed


def host_copies(optimizer: Any) -> Mapping[torch.Tensor, torch.Tensor]:
    """The copy that torchao's CPUOffloadOptimizer updates in place of each parameter."""
    copies: Mapping[torch.Tensor, torch.Tensor] = vars(optimizer).get("param_d2h_map", {})
    return copies


def innermost(optimizer: Any) -> Iterator[Any]:
    """Those whose groups set the rate, behind the wrappers of torchtitan, Megatron and other trainers."""
    for name in ("optimizers", "chained_optimizers", "optimizer", "optim"):
        if (inner := getattr(optimizer, name, None)) is not None and inner is not optimizer:
            for each in listed(inner):
                yield from innermost(each)
            return
    if hasattr(optimizer, "param_groups") and hasattr(optimizer, "state"):
        yield optimizer
    elif isinstance(optimizer, torch.optim.Optimizer) and (parts := list(_members(optimizer))):
        for each in parts:
            yield from innermost(each)
    else:
        raise OptionError(
            f"The optimizer is a {type(optimizer).__name__}, which has no param_groups. "
            "Call attach(model, optimizer) with a torch optimizer, or a list of them."
        )


def optimizers_in(value: Any) -> list[Any]:
    """`value` if it is an optimizer, or those that it lists."""
    items = value.values() if isinstance(value, dict) else listed(value)
    return [item for item in items if isinstance(item, torch.optim.Optimizer)]


def _members(optimizer: Any) -> Iterator[Any]:
    for value in getattr(optimizer, "__dict__", {}).values():
        yield from optimizers_in(value)


def every_optimizer(roots: Sequence[Any]) -> list[Any]:
    """These and all that they hold, each once, and the inner before the outer."""
    seen, found = set(), []

    def visit(optimizer: Any) -> None:
        if id(optimizer) not in seen:
            seen.add(id(optimizer))
            for member in _members(optimizer):
                visit(member)
            found.append(optimizer)

    for root in roots:
        visit(root)
    return found
