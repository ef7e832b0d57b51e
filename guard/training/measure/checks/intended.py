"""The change that an optimizer's last step meant to make, before any rounding.

Only for optimizers whose formula is known. Many others keep the same two moments and take another step.
"""

import re
from typing import Any

import numpy as np
import torch

from fp8guard.hooks.protocol import Array
from fp8guard.training.optim.slots import Slot

_LIBRARIES = ("torch.optim.", "transformer_engine.", "apex.", "torchao.", "bitsandbytes.")
_ADAM = re.compile(r"_?(Fused|Paged)?AdamW?(Base|Fp8|\d+bit)?")


def family_of(kind: type) -> str | None:
    """A subclass with a step of its own may do anything."""
    for base in kind.__mro__:
        if base.__module__.startswith(_LIBRARIES):
            return "adam" if _ADAM.fullmatch(base.__name__) else "sgd" if base.__name__ == "SGD" else None
        # torch wraps the step that a class inherits, and stores it on that class.
        if "step" in vars(base) and vars(base)["step"].__module__ == base.__module__:
            return None
    return None


def ingredients(slot: Slot, at: torch.Tensor) -> dict[str, Any]:
    """For `change`, right after the step. Empty if it cannot be known."""
    optimizer, group, family = slot.optimizer, slot.group, family_of(type(slot.optimizer))
    # Stochastic rounding is right on average, but too few of a sample's elements move to show it.
    if group.get("amsgrad") or group.get("maximize") or getattr(optimizer, "bf16_stochastic_round", False):
        return {}
    decay = float(group.get("weight_decay", 0))
    if family == "sgd":
        if group.get("momentum"):
            return {} if (momentum := slot.momentum(at)) is None else {"first": momentum}
        return {} if (gradient := slot.gradient(at)) is None else {"first": gradient, "decay": decay}
    if (
        family is None
        or (first := slot.first_moment(at)) is None
        or (second := slot.second_moment(at)) is None
    ):
        return {}
    decoupled = (
        group.get("decoupled_weight_decay")
        or getattr(optimizer, "adam_w_mode", False)
        or any("AdamW" in base.__name__ for base in type(optimizer).__mro__)
    )
    steps = slot.steps if group.get("bias_correction", True) else np.inf
    return {
        "first": first,
        "second": second,
        "steps": steps.clone() if torch.is_tensor(steps) else steps,
        "betas": tuple(map(float, group["betas"][:2])),
        "eps": group["eps"],
        "decay": decay if decoupled else 0.0,
    }


def change(
    weight: Array,
    rate: float,
    *,
    first: Array,
    second: Array | None = None,
    steps: Any = 0,
    betas: tuple[float, float] = (0, 0),
    eps: float = 0.0,
    decay: float = 0.0,
) -> Array:
    direction: Any = first
    if second is not None:
        direction = first / (1 - betas[0] ** steps) / (np.sqrt(second / (1 - betas[1] ** steps)) + eps)
    meant: Array = -rate * (direction + decay * weight)
    return meant
