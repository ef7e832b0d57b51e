"""A rerun leaves the trainer's batches, metrics and counts as they were."""

import collections
import dataclasses

import pytest
import torch

from fp8guard.trainers.huggingface import attach
from fp8guard.trainers.side_effects import fresh
from tests.support.toys import interventions
from tests.support.trainers import lightning
from tests.support.trainers.huggingface import InOrder, build
from tests.support.trainers.task import ROWS, Task


@dataclasses.dataclass
class Meter:
    total: torch.Tensor
    count: int = 0


def begin_counting(owner):
    owner._metrics = {"train": collections.defaultdict(list)}
    owner._total_train_tokens, owner.meter = 0, Meter(torch.zeros(()))


def shard_and_count(owner, batch, seen):
    """Context parallelism cuts a batch down in place, and trl counts as it computes the loss."""
    seen(len(batch["x"]))
    for name in ("x", "labels"):
        batch[name].resize_(len(batch[name]) // 2, *batch[name].shape[1:])
    owner._metrics["train"]["accuracy"].append(1.0)
    owner._total_train_tokens += len(batch["x"])
    owner.meter.total += 1
    owner.meter.count += 1


@pytest.mark.parametrize("trainer", ["huggingface", "lightning"])
def test_a_rerun_gets_the_whole_batch_and_counts_nothing(runs):
    job, sizes = runs.job(3, faults={1: "nan"}), []

    class Counting(InOrder):
        def compute_loss(self, model, inputs, **options):
            shard_and_count(self, inputs, sizes.append)
            return super().compute_loss(model, inputs, **options)

    class CountingModule(lightning.Module):
        def training_step(self, batch, index):
            shard_and_count(self, batch, sizes.append)
            return super().training_step(batch, index)

    if runs.trainer == "huggingface":
        begin_counting(owner := build(job, trainer=Counting))
        attach(owner)
        owner.train()
    else:
        begin_counting(owner := CountingModule(job.faults))
        lightning.fit(lightning.build(job), owner, job.batches())

    assert len(sizes) > 3 and set(sizes) == {ROWS} and runs.causes() == {1: "data"}
    assert owner._metrics == {"train": {"accuracy": [1.0] * 3}} and owner._total_train_tokens == 3 * ROWS // 2
    assert owner.meter == Meter(torch.tensor(3.0), 3)


@pytest.mark.parametrize("trainer", ["huggingface"])
@pytest.mark.parametrize("through", ["the model", "a server"])
def test_a_step_that_generates_is_not_rerun(runs, through):
    calls = []

    class Generating(Task):
        def generate(self):
            calls.append(1)

    class OnPolicy(InOrder):
        def sample(self, model):
            model.generate()

        def compute_loss(self, model, inputs, **options):
            self.sample(model)
            return super().compute_loss(model, inputs, **options)

    class Served(InOrder):
        def _generate_vllm(self):
            calls.append(1)

        def training_step(self, *args):
            self._generate_vllm()
            return super().training_step(*args)

    built = build(runs.job(2), Generating({0: "nan"}), OnPolicy if through == "the model" else Served)
    attach(built)
    built.train()

    assert len(calls) == 2 and interventions(runs.run_dir) == [(0, "nonfinite", "skip")]


def test_a_batch_is_copied_at_any_depth_and_keeps_its_form():
    pair, ids = collections.namedtuple("Pair", "left right"), torch.zeros(2)
    made = fresh(collections.UserDict(ids=ids, more=[pair(ids, (Meter(ids), "text"))]))
    ids += 1

    assert type(made) is collections.UserDict and not made["ids"].any()
    assert made["more"][0].left is made["more"][0].right[0].total is made["ids"]
