"""Finding a cause must not end the job."""

import math
import types
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fp8guard
from fp8guard.training.distributed import host_memory
from fp8guard.training.rerun import runner as rerun
from fp8guard.training.rerun.gradients import gradients_kept
from fp8guard.training.state import memory
from tests.guard.training.test_diagnosis import warmed_up
from tests.support.processes import run_ranks
from tests.support.toys import differing, journal


def sharded(model):
    fully_shard(model[0])
    return fully_shard(model)  # which holds the last layer


WRAPPERS = {
    "DDP, bucket views": lambda model: DistributedDataParallel(
        model, bucket_cap_mb=1e-4, gradient_as_bucket_view=True
    ),
    "DDP, static graph": lambda model: DistributedDataParallel(model, bucket_cap_mb=1e-4, static_graph=True),
    "DDP, unused parameters": lambda model: DistributedDataParallel(model, find_unused_parameters=True),
    "FSDP2": sharded,
}


class Fault(torch.nn.Module):
    where = None

    def forward(self, x):
        def run_out(*_):
            raise torch.OutOfMemoryError("CUDA out of memory")

        if self.where == "forward":
            run_out()
        if self.where == "backward":
            x.register_hook(run_out)
        return x.tanh()


def train(rank, wrap, run_dir, *, reruns):
    """Steps 2 to 4 report a NaN. The guard only observes, so their updates need the gradients back."""
    torch.manual_seed(0)
    fault = Fault()
    model = wrap(torch.nn.Sequential(torch.nn.Linear(8, 8), fault, torch.nn.Linear(8, 8)))
    optimizer, causes = torch.optim.AdamW(model.parameters()), []
    torch.manual_seed(rank)
    with fp8guard.attach(model, optimizer, run_dir=run_dir, mode="observe", expect_fp8=False) as guard:
        for step in range(6):
            x = torch.randn(4, 8)
            (loss := model(x).square().mean()).backward()
            fault.where = {(1, 2): "forward", (1, 3): "backward"}.get((rank, step))
            replay = (lambda x=x: model(x).square().mean()) if reruns else None
            causes.append(guard.step(loss * math.nan if 2 <= step <= 4 else loss, replay=replay).cause)
            fault.where = None
    weights = {n: p.full_tensor() if hasattr(p, "full_tensor") else p for n, p in model.state_dict().items()}
    return weights, causes


def test_a_rank_that_runs_out_of_memory_in_a_rerun_strands_no_other(tmp_path):
    """Without the gate, rank 0 would wait out the group's timeout, and gloo would close its sockets."""

    def main(rank):
        return {
            name: [train(rank, wrap, tmp_path / f"{name} {on}", reruns=on) for on in (True, False)]
            for name, wrap in WRAPPERS.items()
        }

    for found in run_ranks(2, main):
        for name, ((weights, causes), (expected, _)) in found.items():
            assert differing(weights, expected) == [], name
            assert causes[2:5] == ["unknown", "unknown", "transient"], name
            assert "CUDA out of memory, on rank 1" in str(journal(tmp_path / f"{name} True"))


def test_a_failure_reaches_ranks_that_share_no_group_with_it_and_shortage_starts_no_rerun(tmp_path):
    def main(rank):
        pairs = [dist.new_group(members) for members in ([0, 1], [1, 2])]
        model, calls = torch.nn.Linear(2, 2), []
        guard = fp8guard.attach(model, torch.optim.SGD(model.parameters()), None, tmp_path, expect_fp8=False)

        def replay():
            calls.append(guard.steps)
            if rank == 0:
                raise MemoryError
            for group in pairs[rank - 1 :]:
                dist.all_reduce(torch.ones(1), group=group)
            return 1.0

        causes = [guard.step(math.nan, replay=replay).cause]
        with mock.patch.object(rerun, "device_shortage", lambda _: 5_000_000 * (rank == 2)):
            causes.append(guard.step(math.nan, replay=replay).cause)
        guard.close()
        total = torch.ones(1)
        for group in pairs[rank // 2 : rank + 1]:  # both are still in step
            dist.all_reduce(total, group=group)
        return causes, calls, total.item()

    assert run_ranks(3, main) == [(["unknown"] * 2, [0], total) for total in (2, 3, 3)]
    assert "the GPU of rank 2 has 5 MB too little memory" in str(journal(tmp_path))


def test_gradients_are_freed_for_a_rerun_and_come_back_with_their_strides():
    weights = [torch.nn.Parameter(torch.randn(3, 5).T), torch.nn.Parameter(torch.randn(4))]
    sum(weight.square().sum() for weight in weights).backward()
    freed, held = weakref.ref(weights[0].grad), weights[1].grad
    with gradients_kept(weights):
        assert freed() is None and weights[1].grad is None
        held.zero_()
    assert all(torch.equal(w.grad, 2 * w) and w.grad.stride() == w.stride() for w in weights)
    assert weights[1].grad is held


def test_the_gpu_must_have_room_for_the_largest_pass_so_far():
    gpu = {"allocated": 40, "reserved": 70}
    counters = {f"memory_{name}": lambda size=size: size for name, size in gpu.items()}
    with mock.patch.multiple(
        torch.cuda,
        is_initialized=lambda: True,
        max_memory_allocated=lambda: 70,
        mem_get_info=lambda: (5, 80),
        **counters,
    ):
        assert [memory.device_shortage(factor) for factor in (1.0, 1.3)] == [0, 4]


def test_no_rerun_starts_without_host_memory_for_the_gradients(attach, monkeypatch, capsys):
    toy, guard = warmed_up(attach)
    monkeypatch.setattr(host_memory, "available", lambda: 100)
    decision = guard.step(toy.backward() * math.nan, replay=pytest.fail)
    assert (decision.cause, decision.actions) == ("unknown", ("skip",))
    assert "no room for a copy of the gradients" in capsys.readouterr().err


def test_reruns_have_a_budget_in_seconds(attach, monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(rerun, "time", clock)
    toy, guard = warmed_up(attach, "rules: [{name: r, when: loss > 9, action: skip}]")
    toy.model.head.weight.data.mul_(400)

    def incident(seconds):
        index, before = toy.step, clock.now

        def replay():
            clock.now += seconds
            return toy.loss(index)

        return guard.step(toy.backward(), replay=replay).cause, clock.now - before

    assert incident(40) == ("weights", 120)  # three reruns
    assert [incident(100) for _ in range(6)] == [("unknown", 100)] * 5 + [("unknown", 0)]
