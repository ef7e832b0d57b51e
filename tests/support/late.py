"""Jobs whose steps can be judged late, with faults at chosen steps."""

import contextlib
import math
from unittest import mock

import torch
import torch.nn.functional as F

from fp8guard.training import waiting
from fp8guard.training.update_queue import UpdateQueue
from tests.support.toys import Toy, autocast

SKIPPED = ("nan loss", "inf loss", "nan gradient", "huge input", "nan micro-batch", "no labels")
HARMLESS = ("hard batch", "empty micro-batch")


def as_if_on_a_gpu():
    """The CPU is left out of judging late only because it has nothing to gain."""
    if torch.cuda.is_available():
        return contextlib.nullcontext()
    return mock.patch.object(waiting, "gpu_of", lambda parameters: parameters[0].device)


@contextlib.contextmanager
def judging_late():
    """Gives the steps whose update came before they were judged."""
    steps, updating = [], UpdateQueue.updating

    def noted(self, queued):
        steps.append(queued.step)
        return updating(self, queued)

    with as_if_on_a_gpu(), mock.patch.object(UpdateQueue, "updating", noted):
        yield steps


def fused(job, kind=torch.optim.AdamW, **options):
    job.optimizer = kind(job.model.parameters(), lr=job.optimizer.defaults["lr"], fused=True, **options)
    return job


class FaultyToy(Toy):
    """Its steps have two micro-batches."""

    def __init__(self, faults=None, **options):
        super().__init__(**options)
        fused(self).faults = faults or {}

    def passes(self, guard):
        fault = self.faults.get(self.step)
        if fault == "weight jump":
            self.model.first.weight.data.mul_(1000)
        if fault == "nan weight":
            self.model.head.weight.data[0, 0] = math.nan
        for part in range(2):
            x, labels = self.batch(2 * self.step + part)
            here = fault if part or fault == "no labels" else None
            if here in ("empty micro-batch", "no labels"):
                labels = torch.full_like(labels, -100)
            with autocast(self.recipe):
                loss = F.cross_entropy(self.model(x * 1e4 if here == "huge input" else x), labels)
            loss = loss * {"nan loss": math.nan, "hard batch": 3}.get(here, 1)
            (loss / 2).backward()
            shown = loss + {"inf loss": math.inf, "nan micro-batch": math.nan}.get(here, 0)
            guard.observe(shown, tokens=(labels >= 0).sum())
        if fault == "nan gradient":
            self.model.head.bias.grad[0] = math.nan
        self.step += 1

    def train(self, guard, steps):
        """None of the decisions is read."""
        return [self.passes(guard) or guard.step() for _ in range(steps)]
