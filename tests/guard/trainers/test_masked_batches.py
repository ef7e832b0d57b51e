"""A long stretch of batches whose labels are all masked costs nothing but their updates."""

import math
from unittest import mock

import pytest
import torch

from tests.support.processes import as_under_torchrun, run_ranks
from tests.support.toys import interventions, journal
from tests.support.trainers import huggingface, task, torchtitan

MASKED, STEPS = range(30, 90), 110


class Light(task.Task):
    """The same task on plain layers."""

    def __init__(self, _faults=None):
        torch.nn.Module.__init__(self)
        torch.manual_seed(0)
        self.head, self.losses, self.weights = torch.nn.Linear(task.WIDTH, 8), {}, {}

    def forward(self, x, labels, index, input_ids=None):
        self.weights[int(index)] = self.head.weight.detach().clone()
        return {"loss": self.mean(self.head(x), labels)}


def by_multiplying(logits, labels):
    """Its gradients are NaN too."""
    losses = torch.nn.functional.cross_entropy(logits, labels.clamp(min=0), reduction="none")
    return (losses * (labels >= 0)).sum() / (labels >= 0).sum()


def clamped(logits, labels):
    return torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / (labels >= 0).sum().clamp(
        min=1
    )


def masking(indices, batch=task.batch):
    return lambda index: (
        batch(index) | ({"labels": torch.full((task.ROWS,), -100)} if index in indices else {})
    )


def count_labels(self, index):
    self.index, self.routing_token_counts = index, torch.tensor(task.ROWS)
    self.loss_token_counts = torch.tensor(0 if index in MASKED else task.ROWS)


@pytest.mark.parametrize(
    ("trainer", "mean"),
    [
        *((name, torch.nn.functional.cross_entropy) for name in ("huggingface", "accelerate", "torchtitan")),
        ("huggingface", clamped),
        ("lightning", by_multiplying),
    ],
)
def test_sixty_in_a_row_are_skipped_and_leave_the_baselines_alone(runs, monkeypatch, mean):
    loop = f"tests.support.trainers.{runs.trainer}"
    monkeypatch.setattr(Light, "mean", staticmethod(mean), raising=False)
    monkeypatch.setattr(f"{loop}.Task", Light)
    for module in (task, huggingface, torchtitan):
        monkeypatch.setattr(module, "batch", masking(MASKED))
    monkeypatch.setattr(torchtitan.Rows, "__init__", count_labels)
    run = runs.train(
        STEPS, guard={"expect_fp8": False, "replay": None if runs.trainer == "accelerate" else True}
    )

    done = {(step, action) for step, _, action in interventions(runs.run_dir)}
    assert done == {(step, "skip") for step in MASKED} | {(79, "alert")}  # which says that there are many
    assert not [
        event for event in journal(runs.run_dir) if "trial" in str(event).replace(str(runs.folder), "")
    ]
    assert run.weights[MASKED.start].equal(run.weights[MASKED.stop]) and runs.status() == "finished"


@pytest.mark.parametrize("trainer", ["accelerate", "lightning"])
def test_one_masked_micro_batch_in_every_step_costs_no_update_even_if_no_label_is_seen(runs, monkeypatch):
    monkeypatch.setattr(Light, "mean", staticmethod(torch.nn.functional.cross_entropy), raising=False)
    monkeypatch.setattr(f"tests.support.trainers.{runs.trainer}.Task", Light)
    monkeypatch.setattr("fp8guard.trainers.micro_batches.has_labels", lambda _: None)
    monkeypatch.setattr(task, "batch", masking(range(0, 12, 2)))
    runs.train(6, guard={"expect_fp8": False}, accumulate=2)

    assert interventions(runs.run_dir) == [] and runs.series("loss") == pytest.approx([2.2] * 6, abs=0.3)


@pytest.mark.parametrize("trainer", ["huggingface"])
def test_one_ranks_masked_batch_neither_costs_the_update_nor_lowers_the_loss(runs):
    job = runs.job(3, guard={"expect_fp8": False})

    def train(rank):
        as_under_torchrun(rank)
        with (
            mock.patch.multiple(huggingface, Task=Light, batch=masking([2, 4, 5])),
            mock.patch.object(Light, "mean", staticmethod(torch.nn.functional.cross_entropy), create=True),
        ):
            huggingface.train(job)

    run_ranks(2, train)
    assert runs.series("loss") == pytest.approx([2.2, 2.2, math.nan], abs=0.3, nan_ok=True)
    assert interventions(runs.run_dir) == [(2, "nonfinite", "skip")]
