"""Optimizers whose state is quantized, scaled, offloaded or kept outside `optimizer.state`."""

import pytest
import torch

from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.options import Options
from tests.support import optimizers
from tests.support.optimizers import FUSED, fused, low_bit


@pytest.fixture(autouse=True)
def _kernels():
    with optimizers.without_a_gpu():
        yield


class Job:
    def __init__(self, make, dtype=torch.bfloat16):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 16)).to(dtype)
        self.optimizer, self.dtype = make(self.model.parameters()), dtype

    def backward(self, gain=1.0):
        loss = self.model(torch.randn(8, 64).to(self.dtype)).float().sub(1).square().mean()
        (gain * loss).backward()
        return loss

    def plain(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.backward()
            self.optimizer.step()

    def slot(self):
        return Optimization(self.model, self.optimizer, Options()).slots()[0]


AT = torch.arange(0, 4096, 7)


@pytest.mark.parametrize("kind", FUSED)
def test_a_slot_reads_what_fused_adam_itself_would(kind):
    job = Job(fused(kind))
    slot = job.slot()
    assert slot.first_moment(AT) is None and slot.master(AT) is None
    job.plain(3)
    first, second, master = (
        job.optimizer.get_unscaled_state(slot.parameter, name)
        for name in ("exp_avg", "exp_avg_sq", "master_param")
    )
    master = optimizers.joined(slot.parameter.data, master) if kind == "remainders" else master
    assert torch.equal(slot.first_moment(AT), first.take(AT))
    assert torch.equal(slot.second_moment(AT), second.take(AT))
    assert torch.equal(slot.master(AT), master.take(AT))
    assert 0 < (slot.master(AT) - slot.weight(AT)).abs().max() < 1e-3
    assert slot.steps == 3 and torch.equal(slot.gradient(AT), slot.parameter.grad.take(AT).float())


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_a_slot_decodes_torchaos_moments(name):
    job = Job(low_bit(name))
    job.plain(3)
    slot = job.slot()
    state = job.optimizer.state[slot.parameter]
    assert torch.equal(slot.first_moment(AT), state["exp_avg"].dequantize().take(AT))
    assert torch.equal(slot.second_moment(AT), state["exp_avg_sq"].dequantize().take(AT))
    assert slot.master(AT) is None


def test_a_slot_has_no_moment_where_the_optimizer_keeps_none_for_each_weight():
    job = Job(torch.optim.Adafactor, torch.float32)
    job.plain(2)
    assert job.slot().first_moment(AT) is None and job.slot().second_moment(AT) is None
