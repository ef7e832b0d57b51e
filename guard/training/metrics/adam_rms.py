"""How far Adam's second moment has fallen behind the gradients, which precedes many loss spikes."""

import torch

from fp8guard.hooks.samples import pick
from fp8guard.hooks.storage import plain_parts
from fp8guard.training.optim.grad_norm import Gradients
from fp8guard.training.optim.optimizers import Optimization

# The lag builds up over many steps, and one look costs as much as all the rules together.
_EVERY = 4


class AdamLag:
    """Looks at a sample of one parameter on every fourth step, in turn."""

    def __init__(self, optimization: Optimization, gradients: Gradients) -> None:
        self._gradients = gradients
        self._steps = 0
        self._slots = [
            (optimizer, index, parameter)
            for optimizer in optimization.optimizers
            for index, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
            if "betas" in group and parameter.dim() > 1
        ]

    def sample(self) -> torch.Tensor | None:
        """sqrt(mean(g^2 / v)) as the coming update would have it: near 1 when v keeps up."""
        self._steps += 1
        turn, waiting = divmod(self._steps, _EVERY)
        if waiting or not self._slots:
            return None
        optimizer, index, parameter = self._slots[turn % len(self._slots)]
        state = optimizer.state.get(parameter, {})
        if parameter.grad is None or parameter.grad.is_sparse or "exp_avg_sq" not in state:
            return None
        grad, moment = (plain_parts(tensor).get("") for tensor in (parameter.grad, state["exp_avg_sq"]))
        if grad is None or moment is None or grad.shape != moment.shape or not grad.numel():
            return None
        group = optimizer.param_groups[index]
        beta, steps = group["betas"][1], state.get("step", group.get("step", 0))
        squares = (pick(grad).float() * self._gradients.clip_factor()).square_()
        updated = torch.lerp(squares, pick(moment).float(), beta).clamp_(min=1e-30)
        lag: torch.Tensor = ((squares / updated).mean() * (1 - beta ** (steps + 1))).sqrt()
        return lag
