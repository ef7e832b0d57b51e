"""Two gloo ranks under each trainer's own DDP."""

import importlib

import pytest
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

from tests.support.processes import as_under_torchrun, run_ranks
from tests.support.toys import differing, interventions


@pytest.mark.parametrize("trainer", ["huggingface", "lightning", "accelerate"])
def test_a_nan_on_one_rank_is_replayed_and_dropped_on_both(runs):
    loop = importlib.import_module(f"tests.support.trainers.{runs.trainer}")
    job = runs.job(3, faults={5: "glitch"}, accumulate=2)

    def train(rank):
        as_under_torchrun(rank)
        if runs.trainer == "lightning":
            strategy = DDPStrategy(cluster_environment=TorchElasticEnvironment())
            return loop.train(job, devices=2, strategy=strategy)
        return loop.train(job)

    first, second = run_ranks(2, train)
    losses = first.losses | second.losses

    assert {(step, action) for step, _, action in interventions(runs.run_dir)} == {(1, "skip")}
    assert runs.causes() == {1: "transient"} and differing(first.state, second.state) == []
    assert runs.series("loss")[0] == pytest.approx(sum(losses[index] for index in range(4)) / 4)
