"""Each kind of step on a GPU. Without one, the simulated device fails a test for what CUDA would refuse."""

import contextlib
from pathlib import Path
from warnings import catch_warnings

import pytest
import torch

import fp8guard
from fp8guard.training.checkpoint.export import newest_checkpoint, read_weights
from fp8guard.training.distributed import host_memory
from tests.support.classifier import Classifier, lines
from tests.support.device_jobs import DeviceJob, RealDevice
from tests.support.late import fused
from tests.support.launches import ROOT
from tests.support.simulated_device import SimulatedDevice
from tests.support.toys import differing, interventions


@pytest.fixture
def device():
    with contextlib.nullcontext(RealDevice()) if torch.cuda.is_available() else SimulatedDevice() as device:
        yield device


def copies(job):
    state = job.state()
    assert [name for name, tensor in state.items() if not job.device.holds(tensor)] == []
    return {name: tensor.detach().clone() for name, tensor in state.items()}


def train(job, guard, steps, **options):
    return [job.guarded(guard, **options) for _ in range(steps)]


def warnings(guard):
    return [line["message"] for line in lines(guard.run_dir, kind="warning")]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["delayed", "torchao"])
def test_cuda_itself_reports_no_wait_for_the_whole_stream_in_a_healthy_step(attach, kind):
    job = fused(DeviceJob(RealDevice(), kind))
    guard = attach(job, snapshot_every=4)
    train(job, guard, 2)
    with catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            for _ in range(8):
                job.guarded(guard)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    places = [Path(each.filename).resolve() for each in caught if "synchronizing" in str(each.message)]
    ours = [
        path for path in places if path.is_relative_to(ROOT / "guard") or path.is_relative_to(ROOT / "hooks")
    ]
    assert [path.name for path in ours if path.parent.name != "reference"] == []
    assert guard._parts.progress.unjudged
    saved = guard._parts.snapshots.trusted[-1].tensors
    assert all(tensor.is_pinned() for name, tensor in saved.items() if name.startswith("model/"))


@pytest.mark.parametrize("kind", ["current", "torchao"])
def test_training_is_bit_identical(device, attach, kind):
    plain = DeviceJob(device, kind)
    plain.train(None, 5)
    job = DeviceJob(device, kind)
    train(job, attach(job), 5)
    assert differing(copies(plain), copies(job)) == []


@pytest.mark.parametrize(("kind", "warm_up"), [("delayed", 0), ("torchao", 2)])
def test_a_rollback_is_exact_even_straight_after_its_snapshot(device, attach, kind, warm_up):
    job = DeviceJob(device, kind)
    guard = attach(job)
    train(job, guard, warm_up)
    guard.snapshot()
    guard.rollback()
    generator, runs = device.generator.get_state(), []
    for _ in range(2):
        job.step = warm_up
        train(job, guard, 2)
        runs.append(copies(job))
        device.generator.manual_seed(1)
        guard.rollback()
    assert differing(*runs) == [] and torch.equal(device.generator.get_state(), generator)
    assert warnings(guard) == []


@pytest.mark.parametrize("kind", ["delayed", "block", "torchao"])
def test_a_nan_is_skipped_and_its_cause_is_found_by_reruns(device, attach, kind):
    job = DeviceJob(device, kind)
    guard = attach(job)
    train(job, guard, 2, replay=True)
    before, job.gain = copies(job), float("nan")
    decision = job.guarded(guard, replay=True)
    assert (decision.actions, decision.cause) == (("skip",), "data")
    assert [name for name in differing(before, copies(job)) if "scaling" not in name] == []
    job.gain = 1.0
    assert job.guarded(guard, replay=True).updated and warnings(guard) == []


@pytest.mark.parametrize("kind", ["delayed", "torchao"])
def test_a_probe_and_an_audit_change_nothing(device, attach, run_dir, kind):
    states = []
    for looks in (False, True):
        job = DeviceJob(device, kind)
        guard = attach(job, probe_every=2 * looks, run_dir=run_dir / str(looks))
        decisions = train(job, guard, 3, replay=True)
        if looks:
            assert len(fp8guard.audit(job.model, job.loss, 0.5).layers) == 4
            assert any("precision_gap" in decision.signals for decision in decisions)
        job.guarded(guard)
        states.append(copies(job))
        assert warnings(guard) == []
        guard.close()
    assert differing(*states) == []


@pytest.mark.parametrize("replay", [False, True])
def test_ruined_weights_lose_their_trial(device, trained, run_dir, replay):
    job = Classifier()
    device.place(job.model)
    job.forward = lambda x: job.model(device.place(x)).cpu()
    _, guard = trained(45, job=job)
    job.ruin()
    job.train(guard, 14, replay)
    (rollback,) = lines(run_dir, action="rollback")
    assert rollback["present_loss"] > 2 * rollback["snapshot_loss"] and warnings(guard) == []


ACTIONS = """
rules:
  - {name: a, when: step == 1, action: rescale}
  - {name: b, when: step == 2, action: bf16, layers: [block.up], bf16: {steps: 2}}
"""


def test_rescale_and_a_stay_in_bf16(device, attach, run_dir):
    job = DeviceJob(device, "delayed")
    guard = attach(job, ACTIONS)
    train(job, guard, 6)
    assert [action for _, _, action in interventions(run_dir)] == ["rescale", "bf16", "fp8"]
    assert copies(job) and warnings(guard) == []


@pytest.mark.parametrize("room", [True, False], ids=["from a copy", "in place"])
def test_a_checkpoint_resumes_on_the_device(device, attach, run_dir, tmp_path, monkeypatch, room):
    if not room:
        monkeypatch.setattr(host_memory, "available", lambda: 1)
    job = DeviceJob(device, "delayed")
    guard = attach(job, checkpoint_every=2)
    train(job, guard, 3)
    guard.export(tmp_path / "weights.pt")
    guard.close()
    saved = copies(job)
    for weights in (torch.load(tmp_path / "weights.pt"), read_weights(newest_checkpoint(run_dir, print))):
        assert torch.equal(weights["head.weight"], saved["head.weight"].cpu())
    # A view of a pinned block, saved as it is, would bring the whole block along.
    on_disk = max(path.stat().st_size for path in run_dir.glob("checkpoints/*/*.distcp"))
    assert on_disk < 3 * sum(tensor.nbytes for tensor in saved.values())

    twin = DeviceJob(device, "delayed")
    guard = attach(twin, checkpoint_every=2)
    guard.resume()
    twin.step = job.step
    twin.guarded(guard)
    job.train(None, 1)
    assert differing(copies(job), copies(twin)) == []


def test_the_state_dict_is_on_the_host_and_loads_into_a_new_model(device, attach, run_dir):
    job = DeviceJob(device, "delayed")
    guard = attach(job)
    train(job, guard, 2)
    state = guard.state_dict()
    tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(state) if torch.is_tensor(leaf)]
    assert tensors and not any(map(device.holds, tensors))
    guard.close()
    twin = DeviceJob(device, "delayed")
    guard = attach(twin, run_dir=run_dir / "twin")
    guard.load_state_dict(state)
    assert twin.guarded(guard).step == 2 and copies(twin).keys() == copies(job).keys()
