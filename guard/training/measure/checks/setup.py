"""What is wrong, or cannot be watched, before the first step."""

from collections.abc import Sequence
from typing import Any

import torch

from fp8guard.hooks.names import clean, unwrapped
from fp8guard.hooks.products import is_plain
from fp8guard.hooks.storage import local
from fp8guard.incidents.incident import name_layers
from fp8guard.training.optim.optimizers import Optimization


def unoptimized(model: torch.nn.Module, optimization: Optimization) -> dict[str, torch.Tensor]:
    """The trainable parameters that no optimizer holds, and for which none can hold a master."""
    named = {clean(name): parameter for name, parameter in unwrapped(model).named_parameters()}
    own, held = set(map(id, named.values())), optimization.held()
    others = {(tensor.dtype, tensor.device) for tensor in held if id(tensor) not in own}

    def may_have_master(parameter: Any) -> bool:
        if hasattr(parameter, "main_grad"):  # Megatron's, whose master may be on another rank
            return True
        return bool(others - {(parameter.dtype, parameter.device)} if is_plain(local(parameter)) else others)

    # An optimizer may leave out a parameter of which this rank has no element.
    stepped = {*map(id, held), *(id(each) for each in named.values() if not local(each).numel())}
    return {
        name: parameter
        for name, parameter in named.items()
        if parameter.requires_grad and id(parameter) not in stepped and not may_have_master(parameter)
    }


def unoptimized_warning(names: Sequence[str]) -> str:
    return (
        f"no optimizer holds {name_layers(names, 3)}, which will never learn. Build the optimizer after the "
        "model is converted, moved and wrapped, or set requires_grad=False on weights that are meant to stay"
    )
