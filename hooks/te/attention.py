"""TE's `DotProductAttention`, which has FP8 casts of its own if the recipe sets `fp8_dpa` or `fp8_mha`.

It casts three values and their gradients. Each pair is one part of the layer, as `input` and `grad_output`.
A part has no weight, so those signals are always missing.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fp8guard.hooks.products import is_plain

QKV, OUT = range(2)  # places in `ATTENTION_PARTS`
# TE's slots for each part's value, for one that it never uses, and for the gradient.
SLOTS = ((2, 1, 0), (3, 4, 3), (8, 7, 5))
_INPUTS = ("query_layer", "key_layer", "value_layer", "qkv_layer", "kv_layer")
_HANDOVERS = ("fp8_output", "fp8_grad")


def joined_inputs(args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor | None:
    """Queries, keys and values in one tensor, since they share a scale. None if they arrive in FP8."""
    given = [each for each in (*args[:3], *map(kwargs.get, _INPUTS)) if each is not None]
    if not given or not all(map(is_plain, given)):
        return None
    width = math.gcd(*(each.shape[-1] for each in given))
    return torch.cat([each.detach().reshape(-1, width) for each in given])


def without_handovers(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A wrapper that has a module pass its result and its input's gradient on in high precision."""
    return forward(*args, **kwargs | {name: False for name in _HANDOVERS if name in kwargs})
