"""What the user has said about a hand-written layer."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fp8guard.errors import GuardError


class Declaration(NamedTuple):
    high_precision: Callable[..., Any]
    transposed: bool
    linear: bool  # the user has named no function, so it is meant to be `F.linear`


# Kept apart from the layers, so that a model pickles and copies as before.
_DECLARED: weakref.WeakKeyDictionary[Any, Declaration] = weakref.WeakKeyDictionary()


def declare(layer: Any, high_precision: Callable[..., Any] | None, *, transposed: bool) -> None:
    if not issubclass(layer if isinstance(layer, type) else type(layer), torch.nn.Module):
        raise GuardError(f"declare_layer takes a torch.nn.Module or its class, not {layer!r}.")
    if high_precision is not None and not callable(high_precision):
        raise GuardError(f"high_precision must be a function, not {high_precision!r}.")

    def linear(module: Any, x: torch.Tensor) -> torch.Tensor:
        weight, bias = module.weight.to(x.dtype), getattr(module, "bias", None)
        return F.linear(
            x, weight.T if transposed else weight, bias.to(x.dtype) if torch.is_tensor(bias) else None
        )

    _DECLARED[layer] = Declaration(high_precision or linear, transposed, linear=high_precision is None)


def declaration(module: torch.nn.Module) -> Declaration | None:
    """A subclass, such as the one that FSDP makes, inherits it unless it has another `forward`."""
    alike = (kind for kind in type(module).__mro__ if getattr(kind, "forward", None) is type(module).forward)
    return next((_DECLARED[key] for key in (module, *alike) if key in _DECLARED), None) if _DECLARED else None
