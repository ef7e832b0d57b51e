"""Audits of torchao's and torchtitan's MXFP8 and NVFP4 layers."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fp8guard
from tests.support import blackwell
from tests.support.processes import run_ranks
from tests.support.toys import differing

ROWS = 256


class Pair(torch.nn.Module):
    """The second layer adds little, and so its casts matter little."""

    def __init__(self, name, dtype=torch.bfloat16):
        super().__init__()
        torch.manual_seed(0)
        self.loud, self.quiet = blackwell.layer_of(name, dtype), blackwell.layer_of(name, dtype)
        self.ends = [torch.tensor([ROWS // 2, ROWS], dtype=torch.int32)] if name in blackwell.GROUPED else []
        self.x = torch.randn(ROWS, blackwell.WIDTH).bfloat16()

    def forward(self):
        x = self.x + self.loud(self.x, *self.ends)
        x = x + self.quiet(x, *self.ends) / 10
        return torch.nn.functional.cross_entropy(x.float(), torch.arange(ROWS) % blackwell.WIDTH)


def check(plan, name):
    assert [(layer.name, layer.flops) for layer in plan.layers] == [("loud", 0.5), ("quiet", 0.5)]
    assert plan.layers[0].loss > 0.9 and plan.layers[0].gradient > 0.9
    assert plan.keep == (["loud"] if "nvfp4" in name else [])


@pytest.mark.parametrize("name", blackwell.DENSE + blackwell.GROUPED)
def test_each_kind_is_scored(name):
    with blackwell.kernels_here():
        model = Pair(name)
        buffers = {key: value.clone() for key, value in model.named_buffers()}
        check(fp8guard.audit(model, model, budget=0.5), name)
    assert not differing(buffers, dict(model.named_buffers()))


@pytest.mark.parametrize("name", ["titan-mxfp8", "titan-nvfp4"])
def test_under_fsdp_which_gathers_quantized_weights(name):
    blackwell.titan()

    def audit(_):
        with blackwell.kernels_here():
            model, mesh = Pair(name, torch.float32), init_device_mesh("cpu", (2,))
            for part in (model.quiet, model):
                fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
            (before := model()).backward()
            plan = fp8guard.audit(model, model, budget=0.5)
            assert model() == before
            return plan

    first, second = run_ranks(2, audit)
    assert first == second
    check(first, name)
