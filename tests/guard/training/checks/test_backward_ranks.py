"""Gradients that are reduced or sharded, and a product that is wrong on one rank alone."""

import contextlib
import socket

import numpy as np
import torch
import transformer_engine.pytorch as te
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fp8guard
from fp8guard.record import RunReader
from tests.support.backward import Job, handwritten
from tests.support.processes import run_ranks
from tests.support.toys import WIDTH, interventions, journal


def train(rank, run_dir, *, factors=(1, 1), sharded=False, synced=True, lose=False):
    job = Job(lambda: handwritten(dw=lambda dw: dw * factors[rank]), micro_batches=3)
    if lose:
        job.model.layer.weight.register_hook(lambda grad: grad * (job.index != 1))
    if sharded:
        fully_shard(job.model.layer), fully_shard(job.model)
        job.optimizer = torch.optim.AdamW(job.model.parameters())
    else:
        job.model = DistributedDataParallel(job.model)
    loss = job.loss

    def locally():
        with job.model.no_sync() if job.index < 2 else contextlib.nullcontext():
            return loss()

    job.loss = loss if synced else locally
    torch.manual_seed(rank)
    with fp8guard.attach(job.model, job.optimizer, "checks", run_dir) as guard:
        job.train(guard, 14)


def alerts(run_dir):
    return [(line["rule"], line["layers"]) for line in journal(run_dir) if line["action"]]


def test_reduced_and_sharded_gradients_are_checked_and_quiet(tmp_path):
    run_ranks(2, lambda rank: [train(rank, tmp_path / str(way), sharded=way) for way in (False, True)])
    for way in (False, True):
        assert interventions(tmp_path / str(way)) == []
        found = RunReader(tmp_path / str(way)).tensor_signal_names()
        assert {"layer_input_gradient_error", "layer_weight_gradient_error"} <= set(found)


def test_a_micro_batch_that_is_lost_before_the_reduction_is_named(tmp_path):
    run_ranks(2, lambda rank: train(rank, tmp_path, synced=False, lose=True))
    assert alerts(tmp_path) == [("micro-batch-lost", ["layer"])]


def test_only_a_fault_on_one_rank_names_its_host_and_device(tmp_path):
    ranks = {"one": (1, 0.5), "all": (0.5, 0.5), "nearly": (0.8, 0.6)}
    run_ranks(2, lambda rank: [train(rank, tmp_path / name, factors=each) for name, each in ranks.items()])
    assert alerts(tmp_path / "all") == alerts(tmp_path / "nearly") == [("gradient-wrong", ["layer"])]
    assert alerts(tmp_path / "one") == [("gpu-wrong", ["layer"])]
    (line,) = (line for line in journal(tmp_path / "one") if line["action"])
    assert (line["rank"], line["host"], line["device"]) == (1, socket.gethostname(), "cpu")
    assert f"on rank 1 ({line['host']}, cpu). Suspect that GPU" in line["message"]


def test_another_stage_with_the_same_layer_names_is_no_replica(tmp_path):
    def main(rank):
        job = Job(lambda: handwritten(dw=lambda dw: dw / (1 + rank)))
        job.model.add_module(f"only_on_{rank}", torch.nn.Embedding(4, 4).requires_grad_(False))
        for weight in job.model.parameters():
            weight.data *= 1 + rank / 10
        with fp8guard.attach(job.model, job.optimizer, "checks", tmp_path) as guard:
            job.train(guard, 14)

    run_ranks(2, main)
    assert alerts(tmp_path) == [("gradient-wrong", ["layer"])]


def test_tensor_parallel_layers_are_checked_as_far_as_one_rank_can(tmp_path):
    def main(rank, sequence):
        options = {"tp_group": torch.distributed.group.WORLD, "tp_size": 2, "sequence_parallel": sequence}
        job = Job(
            lambda: torch.nn.Sequential(
                te.LayerNormLinear(WIDTH, 2 * WIDTH, parallel_mode="column", **options),
                te.Linear(2 * WIDTH, WIDTH, parallel_mode="row", **options),
            ),
            micro_batches=2,
        )
        torch.manual_seed(rank * sequence)
        with fp8guard.attach(
            job.model, job.optimizer, "checks", tmp_path / str(sequence), expect_fp8=False
        ) as guard:
            job.train(guard, 6)

    run_ranks(2, lambda rank: [main(rank, sequence) for sequence in (False, True)])
    for sequence in (False, True):
        reader = RunReader(tmp_path / str(sequence))
        expected = {
            "layer_output_error": {"layer.0"},
            "layer_input_gradient_error": {"layer.1"},
            "layer_weight_gradient_error": set() if sequence else {"layer.0", "layer.1"},
        }
        for signal, layers in expected.items():
            names, found = reader.tensor_series(signal).by_layer()
            read = {name for name, column in zip(names, found.T, strict=True) if np.isfinite(column).any()}
            assert read - {"first"} == layers and np.nanmax(found) < 1e-4, signal
