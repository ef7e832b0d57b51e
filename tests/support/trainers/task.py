"""One model of real TE layers, its data and its faults, for every trainer to train."""

import dataclasses
import math

import torch

from tests.support.toys import WIDTH, DelayedScaling, Net, autocast

ROWS, LR = 64, 3e-3
_TEACHER = torch.randn(WIDTH, 8, generator=torch.Generator().manual_seed(0))


def batch(index):
    generator = torch.Generator().manual_seed(1 + index)
    x = torch.randn(ROWS, WIDTH, generator=generator)
    labels = (x @ _TEACHER + 4 * torch.randn(ROWS, 8, generator=generator)).argmax(-1)
    return {"x": x, "labels": labels, "index": torch.tensor(index), "input_ids": labels}


class Task(Net):
    """Faults are keyed by micro-batch. `ruin`, `weight jump` and `glitch` strike once, and others always."""

    def __init__(self, faults=None):
        torch.manual_seed(0)
        super().__init__()
        self.faults, self.recipe = dict(faults or {}), DelayedScaling(amax_history_len=16)
        self.losses = {}  # by micro-batch, from its first training pass
        self.weights = {}  # the head's, as each micro-batch found them

    def _load_from_state_dict(self, state, prefix, *args):
        """TE will not unpickle its scales unasked. Without them, a resume relies on the guard's copy."""
        state.update(
            {name: torch.empty(0, dtype=torch.uint8) for name in state if name.endswith("_extra_state")}
        )
        super()._load_from_state_dict(state, prefix, *args)

    def forward(self, x, labels, index, input_ids=None):
        index = int(index)
        first = self.training and index not in self.losses
        fault = self.faults.get(index) if self.training else None
        if first:
            self.weights[index] = self.head.weight.detach().clone()
        if fault == "weight jump" and first:
            self.first.weight.data.mul_(1000)
        if fault == "masked":
            labels = torch.full_like(labels, -100)
        if fault == "raise":
            raise OSError("the disk is gone")
        if fault == "ruin" and first:
            for weight in {self.head.weight, getattr(self.head.weight, "main_param", self.head.weight)}:
                weight.data.mul_(-40)
        with autocast(self.recipe):
            logits = super().forward(x.to(self.head.weight.dtype))
        loss = torch.nn.functional.cross_entropy(logits.float(), labels)
        if fault == "nan" or (fault == "glitch" and first):
            loss = loss * math.nan
        if fault == "overflow":
            loss.register_hook(lambda grad: grad * math.inf)
        if first:
            self.losses[index] = loss.item()
        return {"loss": loss}


@dataclasses.dataclass
class Job:
    """What to train. `guard` holds its options, or is None for a run without one."""

    folder: object
    steps: int
    guard: dict | None = None
    faults: dict | None = None
    accumulate: int = 1
    clip: float | None = 1.0
    loss_scaling: bool = False
    fused: bool | None = None
    save_at: int | None = None
    resume: bool = False
    evaluate_every: int | None = None

    def batches(self, rank=0, ranks=1):
        return [batch(index * ranks + rank) for index in range(self.steps * self.accumulate)]


@dataclasses.dataclass
class Outcome:
    state: dict  # the final weights and optimizer state
    losses: dict
    weights: dict
    lr: float
    figures: dict  # the last that reached the trainer's logger
    loss_scale: float | None = None


def decay(step):
    return 1 / (1 + 0.01 * step)


def outcome(task, optimizers, logged, scaler=None):
    state = {name: parameter.detach().clone() for name, parameter in task.named_parameters()}
    groups = [(each, group) for each in optimizers for group in each.param_groups]
    held = [(each, parameter) for each, group in groups for parameter in group["params"]]
    for place, (optimizer, parameter) in enumerate(held):
        found = {"value": parameter, **optimizer.state.get(parameter, {})}
        state |= {f"{place}/{key}": value.detach().clone() for key, value in found.items()}
    figures = {name: float(value) for logs in logged for name, value in logs.items() if "fp8guard/" in name}
    return Outcome(
        state, task.losses, task.weights, groups[0][1]["lr"], figures, scaler and scaler.get_scale()
    )
