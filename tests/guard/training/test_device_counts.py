"""What a healthy step asks of the GPU, counted on the simulated device."""

import pytest

from tests.support.device_jobs import DeviceJob
from tests.support.learners import measured, said
from tests.support.simulated_device import LAUNCH, TO_DEVICE, TO_HOST, WAIT, SimulatedDevice, is_pinned

# The most kernels that the guard launches in a step of 1 and of 8 micro-batches, with the gradient norm.
LAUNCHES = {
    "delayed": (67, 247),
    "current": (71, 263),
    "block": (101, 441),
    "2 experts": (65, 260),
    "8 experts": (119, 662),
    "16 experts": (119, 662),
    "torchao": (71, 263),
    "bf16": (68, 153),
    "router": (54, 120),
}
ATTENTION = "layer_attention_logit"
STEPS = {1: 5, 8: 2}  # by micro-batches. Six steps give each matrix its turn.


@pytest.mark.parametrize("kind", LAUNCHES)
def test_a_healthy_step_waits_once_copies_once_and_launches_few_kernels(attach, kind):
    with SimulatedDevice() as device:
        job = DeviceJob(device, kind)
        guard = attach(job, snapshot_every=0, expect_fp8=job.expect_fp8)
        job.guarded(guard)  # the first step also looks at the state that it was given
        device.take()
        job.guarded(guard)  # and the second at every attention head
        assert device.take().count(WAIT) == 1
        launches = dict.fromkeys(STEPS, 0)
        for micro_batches, steps in STEPS.items():
            for _ in range(steps):
                job.guarded(guard, micro_batches)
                step = device.take()
                assert [step.count(each) for each in (WAIT, TO_HOST, TO_DEVICE)] == [1, 1, 0], step
                launches[micro_batches] = max(launches[micro_batches], step.count(LAUNCH))
        assert said(guard) == []
    assert measured(guard, "layer_expert_share" if "experts" in kind or kind == "router" else ATTENTION)
    assert tuple(launches.values()) == LAUNCHES[kind]


@pytest.mark.parametrize("kind, launches", [("delayed", 10), ("current", 5), ("torchao", 5)])
def test_a_step_between_turns_launches_fewer(attach, kind, launches):
    with SimulatedDevice() as device:
        job = DeviceJob(device, kind)
        guard = attach(job, snapshot_every=0, sample_every=100)
        for _ in range(3):
            device.take()
            job.guarded(guard)
        step = device.take()
    assert [step.count(each) for each in (WAIT, TO_HOST, TO_DEVICE, LAUNCH)] == [1, 1, 0, launches], step


def test_snapshots_go_to_a_few_pinned_blocks_and_add_no_wait(attach):
    with SimulatedDevice() as device:
        job = DeviceJob(device, "bf16")
        guard = attach(job, snapshot_every=4, expect_fp8=False)
        for _ in range(17):
            job.guarded(guard)
        allocated, largest = len(device.pinned), 0
        device.take()
        for _ in range(8):
            job.guarded(guard)
            step = device.take()
            assert (step.count(WAIT), step.count(TO_DEVICE)) == (1, 0), step
            largest = max(largest, step.count(TO_HOST))
        assert largest == 2 + len(job.state()) and len(device.pinned) == allocated
        held = sum(tensor.nbytes for tensor in job.state().values())
        assert 3 * held <= sum(device.pinned) <= 1.05 * 3 * held
        saved = guard._parts.snapshots.trusted[-1].tensors
        assert all(is_pinned(tensor) != name.endswith("/step") for name, tensor in saved.items())
