"""Could training have produced Adam's moments?"""

import math
from typing import Any

import numpy as np
import torch

from fp8guard.hooks.protocol import Array
from fp8guard.hooks.storage import local
from fp8guard.training.measure.checks.matrices import positions
from fp8guard.training.measure.checks.readings import Readings
from fp8guard.training.optim.slots import Slot

_SIGNAL = "layer_broken_moments"
_MARGIN = 10
_SETTLED = 16  # updates


def check_moments(tensor: int, slot: Slot, readings: Readings, *, loaded: bool) -> None:
    """Before the update, which would hide a zero. Moments that are kept in few bits round by design."""
    state = slot.optimizer.state.get(slot.parameter, {})
    stored = [state.get(name) for name in ("exp_avg", "exp_avg_sq")]
    if not all(each is not None and type(local(each)) is torch.Tensor for each in stored):
        return
    if "betas" not in slot.group or not local(slot.parameter).numel():
        return
    at, eps = positions(slot.parameter), slot.group.get("eps")
    first, second = slot.first_moment(at), slot.second_moment(at)
    beta1, beta2 = map(float, slot.group["betas"][:2])
    if first is None or second is None or not beta1**2 < beta2 < 1 or not isinstance(eps, float):
        return
    # By the Cauchy-Schwarz inequality, no series of gradients gives a greater first over root of second.
    bound = (1 - beta1) / math.sqrt((1 - beta2) * (1 - beta1**2 / beta2))
    readings.add(tensor, _broken, first=first, second=second, bound=bound, eps=eps)
    if loaded and (gradient := slot.gradient(at)) is not None:
        readings.add(tensor, _emptied, second=second, gradient=gradient, steps=slot.steps)


def _broken(first: Array, second: Array, bound: float, eps: float) -> dict[str, float]:
    return {_SIGNAL: (np.abs(first) > _MARGIN * bound * (np.sqrt(second) + eps)).mean()}


def _emptied(second: Array, gradient: Array, steps: Any) -> dict[str, float]:
    """Both moments are zero, yet the count of updates says that they need no correction for it."""
    return {_SIGNAL: 1.0} if np.max(steps) > _SETTLED and not second.any() and gradient.all() else {}
