"""How far Adam's second moment has fallen behind the gradients, which precedes many loss spikes."""

import torch

from fp8guard.hooks.storage import local
from fp8guard.training.measure.checks.matrices import positions
from fp8guard.training.optim.grad_norm import Gradients
from fp8guard.training.optim.optimizers import Optimization

# The lag builds up over many steps, and one look costs as much as all the rules together.
_EVERY = 4
_LEAST_SHARD = 256  # elements


class AdamLag:
    """Looks at a sample of one matrix on every fourth step, in turn."""

    def __init__(self, model: torch.nn.Module, optimization: Optimization, gradients: Gradients) -> None:
        self._gradients = gradients
        self._steps = 0
        own = set(map(id, model.parameters()))

        def is_matrix(tensor: torch.Tensor) -> bool:
            """Megatron's distributed optimizer holds flat shards in place of the model's weights."""
            return tensor.dim() > 1 or (id(tensor) not in own and tensor.numel() >= _LEAST_SHARD)

        self._slots = [s for s in optimization.slots() if "betas" in s.group and is_matrix(s.parameter)]

    def sample(self) -> torch.Tensor | None:
        """sqrt(mean(g^2 / v)) as the coming update would have it: near 1 when v keeps up."""
        self._steps += 1
        turn, waiting = divmod(self._steps, _EVERY)
        if waiting or not self._slots:
            return None
        slot = self._slots[turn % len(self._slots)]
        if not local(slot.parameter).numel():
            return None
        at = positions(slot.parameter)
        if (grad := slot.gradient(at)) is None or (moment := slot.second_moment(at)) is None:
            return None
        beta = slot.group["betas"][1]
        squares = (grad * self._gradients.clip_factor()).square_()
        updated = torch.lerp(squares, moment, beta).clamp_(min=1e-30)
        lag: torch.Tensor = ((squares / updated).mean() * (1 - beta ** (slot.steps + 1))).sqrt()
        return lag
