"""The simulated device sees what it claims to see."""

import types

import pytest
import torch

from tests.support.simulated_device import LAUNCH, TO_DEVICE, TO_HOST, WAIT, SimulatedDevice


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
def test_the_device_counts(code, counts):
    with SimulatedDevice() as device:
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
