"""Have one of Megatron's updates ruin the weights. Megatron then takes the damage to all its copies."""

import math

from torch.optim.optimizer import register_optimizer_step_post_hook

from fp8guard.hooks.storage import local

FACTORS = {"ruin": -8.0, "nan-weights": math.nan}


def ruining(model, fault, name="output_layer.weight"):
    """For a `with` around the optimizer's step. A rank may hold no part of that weight."""
    due = [FACTORS[fault]] if fault in FACTORS else []

    def ruin(optimizer, *_):
        updated = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for weight in (p for n, p in model.named_parameters() if n.endswith(name)):
            master = getattr(weight, "main_param", weight)
            if due and id(master) in updated:
                local(master).data.mul_(due.pop())

    return register_optimizer_step_post_hook(ruin)
