"""Faults in one of Megatron's updates."""

import contextlib
import math
from unittest import mock

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from fp8guard.hooks.storage import local

FACTORS = {"ruin": -40.0, "mild ruin": -8.0, "nan-weights": math.nan}


def ruining(model, fault, name="output_layer.weight"):
    """An update inside ruins that weight's master, and Megatron takes the damage to all its copies."""
    due = [FACTORS[fault]] if fault in FACTORS else []

    def ruin(optimizer, *_):
        updated = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for weight in (p for n, p in model.named_parameters() if n.endswith(name)):
            master = getattr(weight, "main_param", weight)
            if due and id(master) in updated:
                local(master).data.mul_(due.pop())

    return register_optimizer_step_post_hook(ruin)


@contextlib.contextmanager
def spoiling(model, optimizer, fault):
    """A fault `(name, ranks)` turns the reduced gradients of the weights so named to NaN, on those ranks."""
    if not isinstance(fault, tuple) or dist.get_rank() not in fault[1]:
        yield
        return
    prepare = optimizer.prepare_grads

    def spoil():
        for name, weight in model.named_parameters():
            if fault[0] in name:
                weight.main_grad.fill_(math.nan)
        return prepare()

    with mock.patch.object(optimizer, "prepare_grads", spoil):
        yield
