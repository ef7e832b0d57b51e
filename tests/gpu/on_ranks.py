"""The guard on NCCL. `make gpu-check` runs this file under torchrun, and without a GPU on gloo."""

import datetime
import os
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import fp8guard
from fp8guard.hooks.storage import local
from fp8guard.training.distributed.channel import ROUND_WORDS, Channel
from tests.support.device_jobs import DeviceJob
from tests.support.late import as_if_on_a_gpu, fused
from tests.support.toys import differing

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
GPUS = torch.cuda.device_count()
DEVICE = torch.device("cuda", RANK % GPUS) if GPUS else torch.device("cpu")
LAST = RANK == SIZE - 1


def sharded(model):
    mesh = init_device_mesh(DEVICE.type, (SIZE,))
    fully_shard(model.block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


LAYOUTS = {"ddp": ("delayed", torch.nn.parallel.DistributedDataParallel), "fsdp2": ("torchao", sharded)}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture(scope="module", autouse=True)
def _world():
    if GPUS:
        torch.cuda.set_device(DEVICE)
    if 0 < GPUS < SIZE:
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts and joins them by sockets.
        os.environ |= {"NCCL_HOSTID": f"rank-{RANK}", "NCCL_IB_DISABLE": "1"}
    dist.init_process_group("nccl" if GPUS else "gloo", timeout=datetime.timedelta(seconds=120))
    yield
    # No `destroy_process_group`: after a failure it would wait for the other ranks.


@pytest.fixture
def folder(tmp_path):
    """The first rank's, on all."""
    names = [str(tmp_path)]
    dist.broadcast_object_list(names)
    return Path(names[0])


def start(layout):
    kind, wrap = LAYOUTS[layout]
    return DeviceJob(SimpleNamespace(place=lambda thing: thing.to(DEVICE)), kind, wrap, RANK)


def attach(job, folder, **options):
    return fp8guard.attach(job.forward, job.optimizer, run_dir=folder, clip_grad_norm=1.0, **options)


def copies(job):
    return {name: local(tensor).detach().clone() for name, tensor in job.state().items()}


def test_the_guards_collective_carries_every_bit(record_property):
    """Called directly, since a guard with one rank has nobody to tell."""
    channel = Channel(dist.group.WORLD, [torch.ones(1, device=DEVICE)])
    for length in (ROUND_WORDS + 64, 64):
        words = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, length)
        own = [(slice(RANK, length, SIZE), words[RANK::SIZE])]
        assert np.array_equal(channel.merge(length, own), words)
    started = time.perf_counter()
    for _ in range(100):
        channel.merge(length, own)
    where = f"ranks: {SIZE}, GPUs: {min(GPUS, SIZE)}"
    record_property(f"one collective ({where})", f"{1e4 * (time.perf_counter() - started):.0f} microseconds")


@each_layout
def test_training_is_bit_identical_and_needs_no_other_group(layout, folder):
    plain = start(layout)
    plain.train(None, 4)
    expected, job = copies(plain), start(layout)
    groups = dist.get_pg_count()
    with attach(job, folder) as guard:
        assert all(job.guarded(guard).updated for _ in range(4))
    assert differing(expected, copies(job)) == [] and dist.get_pg_count() == groups


@each_layout
def test_all_ranks_skip_one_ranks_nan_and_roll_back_exactly(layout, folder):
    job = start(layout)
    with attach(job, folder) as guard:
        job.guarded(guard, replay=True)
        guard.snapshot()
        before = copies(job)
        job.gain = float("nan") if LAST else 1.0
        decision = job.guarded(guard, replay=True)
        assert (decision.actions, decision.cause) == (("skip",), "data")
        job.gain = 1.0
        assert job.guarded(guard, replay=True).updated and differing(before, copies(job))
        guard.rollback()
        assert differing(before, copies(job)) == []


@each_layout
def test_a_checkpoint_resumes_exactly_and_the_weights_export(layout, folder):
    job = start(layout)
    with attach(job, folder, checkpoint_every=2) as guard:
        for _ in range(3):
            job.guarded(guard)
        guard.export(folder / "weights.pt")
    assert torch.load(folder / "weights.pt")["head.weight"].shape == job.model.head.weight.shape
    expected, twin = copies(job), start(layout)
    with attach(twin, folder, checkpoint_every=2) as guard:
        guard.resume()
        # TE makes its scales only in the first pass.
        assert [name for name in differing(expected, copies(twin)) if "scaling" not in name] == []
        assert twin.guarded(guard).step == 3


@each_layout
def test_judging_late_holds_back_one_ranks_nan_on_all(layout, folder):
    ends = []
    for judge_late in (False, True):
        job, decisions = fused(start(layout)), []
        with as_if_on_a_gpu(), attach(job, folder / str(judge_late), judge_late=judge_late) as guard:
            for step in range(12):
                job.gain = float("nan") if LAST and step == 6 else 1.0
                decisions.append(job.guarded(guard))
            assert guard._parts.progress.unjudged == judge_late
        assert [decision.step for decision in decisions if not decision.updated] == [6]
        ends.append(copies(job))
    assert differing(*ends) == []
