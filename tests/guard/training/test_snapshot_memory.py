"""Snapshots are whole, and take the memory that was planned."""

import gc
import os
import threading
import weakref
from unittest import mock

import pytest
import torch
import transformer_engine.pytorch as te

import fp8guard
from fp8guard.training.distributed import host_memory
from fp8guard.training.state import pinned, staging
from fp8guard.training.state.host_buffers import HostBuffers
from fp8guard.training.state.training_state import Snapshot
from tests.support import optimizers
from tests.support.device_jobs import DeviceJob
from tests.support.processes import run_ranks
from tests.support.simulated_device import WAIT, SimulatedDevice
from tests.support.toys import interventions, journal


def test_pinned_memory_is_in_blocks_that_waste_nothing():
    sizes = [2**31 + 4, 0, 6, *[4 * 8192 * 1024 + 2] * 80]
    blocks = pinned.pack(dict(enumerate(sizes)))
    assert len(blocks) == 7 and sum(size for size, _ in blocks) <= sum(sizes) + 64 * len(sizes)
    assert [key for _, offsets in blocks for key in offsets] == list(range(len(sizes)))
    for size, offsets in blocks:
        edges = [edge for key, offset in offsets.items() for edge in (offset, offset + sizes[key])]
        assert edges == sorted(edges) and edges[-1] <= size


@pytest.mark.parametrize(
    ("spare", "refused", "staged"), [(2**35, False, 3), (100, False, 2), (-1, False, 0), (2**35, True, 0)]
)
def test_a_copy_goes_through_as_much_gpu_memory_as_is_plentiful(monkeypatch, spare, refused, staged):
    kinds = {"a": ((3, 5), torch.bfloat16), "b": ((), torch.float64), "c": ((0,), torch.int16)}
    kinds["d"] = ((9, 9), torch.float32)
    sources = {name: (10 * torch.rand(shape)).to(dtype).t() for name, (shape, dtype) in kinds.items()}
    buffers, on_gpu = HostBuffers(), []
    values = {name: source.clone() for name, source in sources.items()}
    monkeypatch.setattr(staging, "_BETWEEN_PAUSES", 7)

    def empty(*shape, device, real=torch.empty, **options):
        if refused:
            raise torch.OutOfMemoryError
        on_gpu.append(weakref.ref(made := real(*shape, device=device, **options)))
        return made

    with SimulatedDevice() as device:
        device.free_bytes = 0.2 * 2**36 + spare
        monkeypatch.setattr(torch, "empty", empty)
        buffers.fill({name: device.place(source) for name, source in sources.items()}, staged=True)
        assert len(on_gpu) == staged and not any(each() is not None for each in on_gpu)
        assert all(torch.equal(buffers.tensors[name], source) for name, source in values.items())
        device.take()
        buffers.fill(sources, staged=True)
        buffers.fill(sources)
        assert device.take().count(WAIT) == 0 and len(device.pinned) == 1
        copies = buffers.tensors
    assert all(torch.equal(copies[name], source) for name, source in sources.items())


def test_a_snapshot_is_put_off_until_its_memory_is_pinned(attach, monkeypatch):
    gate, pin = threading.Event(), pinned._pin
    monkeypatch.setattr(pinned, "_WORTH_A_THREAD", 0)
    monkeypatch.setattr(pinned, "_pin", lambda *args: gate.wait(30) and pin(*args))
    with SimulatedDevice() as device:
        job = DeviceJob(device, "bf16")
        gate.set()
        guard = attach(job, snapshot_every=4, expect_fp8=False)
        job.guarded(guard)
        gate.clear()
        for _ in range(9):
            job.guarded(guard)
        assert [each.position.step for each in guard._parts.snapshots.trusted] == [0]
        gate.set()
        for thread in threading.enumerate():
            if thread.name.startswith("fp8guard-pin"):
                thread.join()
        for _ in range(3):
            job.guarded(guard)
        assert [each.position.step for each in guard._parts.snapshots.trusted] == [0, 11]


class Adapted:
    """A frozen layer and a small one that trains."""

    def __init__(self, run_dir, place=lambda model: model, fused=False):
        torch.manual_seed(0)
        self.base = torch.nn.Linear(64, 67, bias=False).requires_grad_(False)
        self.model, self.place = place(torch.nn.Sequential(self.base, torch.nn.Linear(67, 1))), place
        optimizer = torch.optim.Adam(self.model.parameters(), 1e-4, fused=fused)
        self.guard = fp8guard.attach(self.model, optimizer, None, run_dir, snapshot_every=4, expect_fp8=False)
        self.weights = [self.base.weight.detach().clone()]  # by step

    def train(self, steps, change=lambda weight: None):
        for _ in range(steps):
            change(self.base.weight)
            (loss := self.model(self.place(torch.ones(64))).sum()).backward()
            self.guard.step(1.0 + 0 * loss)
            self.weights.append(self.base.weight.detach().clone())

    def kept(self):
        return {each.position.step: each.tensors[BASE] for each in self.guard._parts.snapshots.trusted}


BASE = "model/0.weight"
CHANGES = {
    "unfrozen": lambda weight: weight.requires_grad_(),
    "loaded": lambda weight: weight.data.normal_(std=0.1),
    "one bit": lambda weight: weight.data.view(torch.int32)[7, 3].bitwise_xor_(1),
    "last bit": lambda weight: weight.data.view(torch.int32)[-1, -1].bitwise_xor_(1),
    "rows swapped": lambda weight: weight.data[:2].copy_(weight.data[:2].flip(0)),
    "signs": lambda weight: weight.data.neg_(),
}


def test_frozen_weights_are_copied_once_and_compared_without_a_wait(run_dir):
    with SimulatedDevice() as device:
        job = Adapted(run_dir, device.place)
        with job.guard:
            job.train(2)
            device.take()
            job.train(17)
            assert {line.split(":")[0] for line in device.take().lines(WAIT)} <= {"hooks/transfer.py"}
            job.guard.snapshot()
            assert len(job.kept()) == 3 and sum(device.pinned) < 1.4 * job.base.weight.nbytes
            job.base.weight.data.zero_()
            job.guard.rollback()
    assert torch.equal(job.base.weight, job.weights[0])
    assert journal(run_dir)[0]["snapshot_bytes"] < 0.1 * job.base.weight.nbytes


@pytest.mark.parametrize("times", [1, 9])
@pytest.mark.parametrize("change", CHANGES)
def test_each_snapshot_holds_a_frozen_weight_as_it_was_then(run_dir, change, times):
    job = Adapted(run_dir)
    with job.guard:
        job.train(7)
        for step in range(13):
            job.train(1, CHANGES[change]) if step < times else job.train(1)
            assert all(torch.equal(weight, job.weights[at]) for at, weight in job.kept().items())
        assert max(job.kept()) >= 16


@pytest.mark.parametrize("at", [7, 8])
def test_a_frozen_weight_is_also_held_as_it_was_when_steps_are_judged_late(run_dir, at):
    with SimulatedDevice() as device:
        job = Adapted(run_dir, device.place, fused=True)
        with job.guard:
            job.train(at)
            job.train(1, CHANGES["one bit"])
            for _ in range(12):
                job.train(1)
                assert all(torch.equal(weight, job.weights[step]) for step, weight in job.kept().items())
            assert max(job.kept()) >= 16 and device.take().count(WAIT) < 12


def test_all_ranks_take_a_snapshot_again_if_a_frozen_weight_has_changed_on_one(run_dir):
    def train(rank):
        job = Adapted(run_dir)
        with job.guard:
            job.train(7)
            job.train(1, CHANGES["one bit"]) if rank else job.train(1)
            job.train(5)
            return {step: torch.equal(weight, job.weights[step]) for step, weight in job.kept().items()}

    first, second = run_ranks(2, train)
    assert first == second and all(first.values()) and 8 not in first and max(first) > 8


def test_a_snapshot_by_hand_holds_a_frozen_weight_that_has_just_changed(run_dir):
    job = Adapted(run_dir)
    with job.guard:
        job.train(2)
        job.train(1, CHANGES["one bit"])
        job.guard.snapshot()
        job.base.weight.data.zero_()
        job.guard.rollback()
    assert torch.equal(job.base.weight, job.weights[3])


def test_memory_is_planned_again_when_weights_are_unfrozen(run_dir, monkeypatch):
    monkeypatch.setattr(host_memory, "available", lambda: 1.5 * 4 * 64 * 67 / 0.8)
    job = Adapted(run_dir)
    with job.guard:
        job.train(15)
        assert len(job.kept()) == 3 and not interventions(run_dir)
        job.train(6, CHANGES["unfrozen"])
        assert not job.kept()
    assert [rule for _, rule, _ in interventions(run_dir)] == ["snapshots-do-not-fit"]


def test_no_memory_is_taken_for_unfrozen_weights_that_do_not_fit(run_dir, monkeypatch):
    monkeypatch.setattr(host_memory, "available", lambda: 1.5 * 4 * 64 * 67 / 0.8)
    job = Adapted(run_dir)
    with job.guard:
        job.train(4)
        snapshots = job.guard._parts.snapshots
        job.base.weight.requires_grad_()
        with mock.patch.object(HostBuffers, "prepare") as prepare:
            assert not snapshots.wanted(7) and not snapshots.wanted(8) and snapshots.misjudged()
        assert not prepare.called


def test_a_rank_that_wants_a_snapshot_alone_asks_no_object_for_its_state(run_dir):
    """That may be collective."""
    model, average = torch.nn.Linear(1, 1), mock.Mock(**{"state_dict.return_value": {}})
    optimizer = torch.optim.SGD(model.parameters())
    with fp8guard.attach(model, optimizer, None, run_dir, state={"a": average}, expect_fp8=False) as guard:
        guard.step(1.0)
        average.reset_mock()
        assert guard._parts.snapshots.wanted(3) and not average.state_dict.called


def test_pinned_memory_is_not_released_during_a_capture(monkeypatch):
    cuda = mock.Mock()
    monkeypatch.setattr(pinned, "torch", mock.Mock(cuda=cuda))
    for address, capturing in enumerate([True, False]):
        assert cuda.mock_calls == []
        monkeypatch.setattr(pinned, "capturing", lambda capturing=capturing: capturing)
        pinned._unpin(None, address, None, os.getpid())
    assert sorted(call.args for call in cuda.cudart().cudaHostUnregister.mock_calls) == [(0,), (1,)]


class Hoarder(torch.optim.Adam):
    """Its state is three times what the guard expects."""

    def step(self):
        super().step()
        for weight, state in self.state.items():
            state.setdefault("more", torch.zeros(4, *weight.shape))


WEIGHTS = 4 * 128 * 128


@pytest.mark.parametrize(
    ("make", "copies", "planned", "kept"),
    [(Hoarder, 15, 3, 2), (Hoarder, 10, 3, 0), (optimizers.low_bit("AdamW8bit"), 5, 0, 3)],
)
def test_memory_is_planned_again_after_the_first_update(run_dir, monkeypatch, make, copies, planned, kept):
    monkeypatch.setattr(host_memory, "available", lambda: copies * WEIGHTS / 0.8)
    model = torch.nn.Linear(128, 128, bias=False)
    options = {"snapshot_every": 4, "expect_fp8": False}
    before = [each for each in gc.get_objects() if type(each) is Snapshot]
    with (
        optimizers.without_a_gpu(),
        fp8guard.attach(model, make(model.parameters()), None, run_dir, **options) as guard,
    ):
        for _ in range(40):
            (loss := model(torch.ones(128)).sum()).backward()
            guard.step(1.0 + 0 * loss)
        held = [
            each
            for each in gc.get_objects()
            if type(each) is Snapshot and all(each is not old for old in before)
        ]
    assert (f"up to {planned} snapshots" in journal(run_dir)[0]["message"]) == bool(planned)
    assert sum(bool(each.values) for each in held) == kept
    assert [rule for _, rule, _ in interventions(run_dir)] == ["snapshots-do-not-fit"] * (
        0 in (planned, kept)
    )


def test_the_estimate_knows_fused_adams_masters(run_dir):
    model = torch.nn.Linear(128, 128, bias=False).bfloat16()
    with optimizers.without_a_gpu():
        fp8guard.attach(model, optimizers.fused("fp32")(model.parameters()), run_dir=run_dir).close()
    assert journal(run_dir)[0]["snapshot_bytes"] == pytest.approx(14 * 128 * 128, rel=0.01)


def test_the_estimate_knows_what_the_rules_windows_grow_to(run_dir, tmp_path):
    model = torch.nn.ModuleList(te.Linear(16, 16) for _ in range(100))
    rules = "".join(
        f"- {{name: r{i}, when: 'amax > {i} * max(amax, 1024)', action: alert}}\n" for i in (2, 3)
    )
    (tmp_path / "rules.yaml").write_text(f"rules:\n{rules}")
    fp8guard.attach(
        model, torch.optim.SGD(model.parameters()), run_dir=run_dir, rules=tmp_path / "rules.yaml"
    ).close()
    assert journal(run_dir)[0]["snapshot_bytes"] == pytest.approx(2 * 300 * 1024 * 16 / 3, rel=0.15)


class LateGather(torch.optim.SGD):
    """As under Megatron's overlapped gather, half of each update arrives only with the next pass."""

    due = None

    @torch.no_grad()
    def step(self):
        (weight,) = self.param_groups[0]["params"]
        weight[0] += 1
        self.due = weight[0].clone()

    @torch.no_grad()
    def gather(self, *_):
        if self.due is not None:
            self.param_groups[0]["params"][0][1], self.due = self.due, None


def test_snapshots_checkpoints_and_exports_wait_for_an_overlapped_gather(run_dir, tmp_path):
    def job():
        model = torch.nn.Linear(1, 2, bias=False)
        torch.nn.init.zeros_(model.weight)
        optimizer = LateGather(model.parameters())
        model.register_forward_pre_hook(optimizer.gather)
        gather = mock.Mock(side_effect=optimizer.gather)
        options = {"snapshot_every": 10, "checkpoint_every": 100, "expect_fp8": False}
        return (
            model,
            gather,
            fp8guard.attach(model, optimizer, None, run_dir, gather_weights=gather, **options),
        )

    def train(steps):
        for _ in range(steps):
            model(torch.ones(1)).sum().backward()
            guard.step(1.0)

    model, gather, guard = job()
    train(3)
    assert gather.call_count == 0  # not on a plain step, nor for the snapshot before the first update
    train(16)
    guard.export(tmp_path / "weights.pt")
    assert torch.load(tmp_path / "weights.pt")["weight"].tolist() == [[19], [19]]
    train(1)
    guard.rollback()
    model(torch.ones(1))
    assert model.weight.tolist() == [[10], [10]]
    train(5)
    guard.close()
    model, _, guard = job()
    with guard:
        guard.resume()
    assert model.weight.tolist() == [[15], [15]]
