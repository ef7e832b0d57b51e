"""How far Adam's second moment has fallen behind the gradients, which precedes many loss spikes."""

import math
from typing import Any

import numpy as np
import torch

from fp8guard.hooks.protocol import Array
from fp8guard.hooks.storage import local
from fp8guard.hooks.transfer import Carried, Transfer
from fp8guard.training.measure.checks.matrices import positions
from fp8guard.training.optim.grad_norm import Gradients
from fp8guard.training.optim.optimizers import Optimization

# The lag builds up over many steps, and one look costs as much as all the rules together.
_EVERY = 4
_LEAST_SHARD = 256  # elements


def _lag(clip_factor: float, gradient: Array, moment: Array, beta: Any, steps: Any) -> float:
    """sqrt(mean(g^2 / v)) as the step's update has it: near 1 when v keeps up."""
    with np.errstate(all="ignore"):
        squares = np.square(gradient * clip_factor)
        updated = np.maximum(beta * moment + (1 - beta) * squares, 1e-30)
        return math.sqrt((squares / updated * (1 - beta ** (steps + 1))).sum() / len(squares))


class AdamLag:
    """Looks at a sample of one matrix on every fourth step, in turn."""

    def __init__(self, model: torch.nn.Module, optimization: Optimization, gradients: Gradients) -> None:
        self._gradients = gradients
        self._steps = 0
        self._sent: Carried | None = None
        own = set(map(id, model.parameters()))

        def is_matrix(tensor: torch.Tensor) -> bool:
            """Megatron's distributed optimizer holds flat shards in place of the model's weights."""
            return tensor.dim() > 1 or (id(tensor) not in own and tensor.numel() >= _LEAST_SHARD)

        self._slots = [s for s in optimization.slots() if "betas" in s.group and is_matrix(s.parameter)]

    def collect(self, transfer: Transfer) -> None:
        self._steps, self._sent = self._steps + 1, None
        turn, waiting = divmod(self._steps, _EVERY)
        if waiting or not self._slots:
            return
        slot = self._slots[turn % len(self._slots)]
        if not local(slot.parameter).numel():
            return
        at = positions(slot.parameter)
        if (gradient := slot.gradient(at)) is not None and (moment := slot.second_moment(at)) is not None:
            beta = slot.group["betas"][1]
            self._sent = transfer.carry(
                {"gradient": gradient, "moment": moment, "beta": beta, "steps": slot.steps}
            )

    def decode(self, own_norm: float) -> dict[str, float]:
        """Once the transfer has run."""
        if self._sent is None:
            return {}
        return {"adam_rms": _lag(self._gradients.clip_factor(own_norm), **self._sent())}
