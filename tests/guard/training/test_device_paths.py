"""Every other kind of step on the simulated device, which fails a test for what CUDA would not allow."""

import types

import pytest
import torch

import fp8guard
from fp8guard.training.checkpoint.export import newest_checkpoint, read_weights
from fp8guard.training.distributed import host_memory
from tests.support.classifier import Classifier, lines
from tests.support.device_jobs import DeviceJob
from tests.support.simulated_device import (
    LAUNCH,
    TO_DEVICE,
    TO_HOST,
    WAIT,
    SimulatedDevice,
    is_pinned,
    on_device,
)
from tests.support.toys import differing, interventions


@pytest.fixture
def device():
    with SimulatedDevice() as device:
        yield device


def copies(job):
    state = job.state()
    assert [name for name, tensor in state.items() if not on_device(tensor)] == []
    return {name: tensor.detach().clone() for name, tensor in state.items()}


def train(job, guard, steps, **options):
    return [job.guarded(guard, **options) for _ in range(steps)]


def warnings(guard):
    return [line["message"] for line in lines(guard.run_dir, kind="warning")]


def as_guard(code, **names):
    exec(code, {"__name__": "fp8guard.example", "torch": torch, **names})


QUEUED = "pinned = torch.empty(3, pin_memory=True); pinned.copy_(x, non_blocking=True); "


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("x + torch.ones(3)", "mixes devices in add"),
        ("torch.stack([x.sum(), torch.tensor(1.0)])", "mixes devices in stack"),
        ("(2 * x).numpy()", "numpy"),
        (QUEUED + "pinned.sum()", "before its copy has finished"),
        (QUEUED + "pinned.numpy()", "before its copy has finished"),
    ],
)
def test_the_device_refuses(code, fault):
    with pytest.raises(pytest.fail.Exception, match=fault), SimulatedDevice() as device:
        as_guard(code, x=device.place(torch.ones(3)))


@pytest.mark.parametrize(
    ("code", "counts"),
    [
        ("x.view(1, 3) * torch.tensor(2.0) + torch.ones(3, device=x.device)", [0, 0, 0, 3]),
        ("float(x.sum()); x.tolist(); x.cpu().numpy()", [3, 3, 0, 1]),
        ("x[x > 0]", [1, 0, 0, 2]),
        ("torch.tensor([1.0], device=x.device) + x", [1, 0, 1, 1]),
        (QUEUED + "torch.cuda.current_stream().record_event().synchronize(); pinned.sum()", [1, 1, 0, 0]),
    ],
)
def test_the_device_counts(device, code, counts):
    as_guard(code, x=device.place(torch.ones(3)))
    done = device.take()
    assert [done.count(kind) for kind in (WAIT, TO_HOST, TO_DEVICE, LAUNCH)] == counts


def test_the_device_leaves_torch_as_it_was():
    def names():
        owners = [torch, torch.cuda, torch.Tensor]
        return [{n: v for n, v in vars(o).items() if not isinstance(v, types.ModuleType)} for o in owners]

    before = names()
    with SimulatedDevice():
        assert names() != before
    assert names() == before


def test_snapshots_go_to_a_few_pinned_blocks_and_add_no_wait(device, attach):
    job = DeviceJob(device, "bf16")
    guard = attach(job, snapshot_every=4, expect_fp8=False)
    train(job, guard, 17)
    allocated, largest = len(device.pinned), 0
    device.take()
    for _ in range(8):
        job.guarded(guard)
        step = device.take()
        assert (step.count(WAIT), step.count(TO_DEVICE)) == (1, 0), step
        largest = max(largest, step.count(TO_HOST))
    assert largest == 1 + len(job.state()) and len(device.pinned) == allocated
    held = sum(tensor.nbytes for tensor in job.state().values())
    assert 3 * held <= sum(device.pinned) <= 1.05 * 3 * held
    saved = guard._snapshots.trusted[-1].tensors
    assert all(is_pinned(tensor) != name.endswith("/step") for name, tensor in saved.items())


@pytest.mark.parametrize("warm_up", [0, 2])
@pytest.mark.parametrize("kind", ["delayed", "torchao"])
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
    job.forward = lambda x: job.model(device.place(x))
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
        assert torch.equal(weights["head.weight"], saved["head.weight"])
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
    assert tensors and not any(map(on_device, tensors))
    guard.close()
    twin = DeviceJob(device, "delayed")
    guard = attach(twin, run_dir=run_dir / "twin")
    guard.load_state_dict(state)
    assert twin.guarded(guard).step == 2 and copies(twin).keys() == copies(job).keys()
