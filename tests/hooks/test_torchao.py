"""torchao's layers: the switch, copies of the model, FSDP and tensor parallelism."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torchao.float8 import CastConfig, ScalingType, float8_utils, precompute_float8_dynamic_scale_for_fsdp
from torchao.float8.float8_linear import Float8Linear
from torchao.float8.float8_tensor_parallel import Float8ColwiseParallel

import fp8guard
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.protocol import AdapterError
from tests.support.processes import run_ranks
from tests.support.readings import Seen
from tests.support.recipes import Block, Stack, converted
from tests.support.toys import Toy, interventions


def test_a_switched_layer_takes_bf16_inputs_with_fp32_weights(watching):
    layer, x = converted(torch.nn.Linear(32, 32)), torch.randn(16, 32).bfloat16()
    watching(layer).set_precision("model", fp8=False)
    y = layer(x)
    y.sum().backward()
    assert torch.equal(y, torch.nn.functional.linear(x, layer.weight.bfloat16(), layer.bias.bfloat16()))
    assert layer.weight.grad.dtype is torch.float32


def test_copies_stay_in_fp8_and_the_last_close_leaves_nothing(watching):
    model, x, forward = converted(Block()), torch.randn(16, 32), Float8Linear.forward
    attributes, in_fp8 = set(vars(model.up)), model(x)
    watch, other = watching(model), watching(converted(Block()))
    watch.set_precision("up", fp8=False)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(x), in_fp8)
    assert not Seen(watch).numerics.hooks_fired
    other.close()
    assert not torch.equal(model(x), in_fp8)
    watch.close()
    assert torch.equal(model(x), in_fp8)
    assert Float8Linear.forward is forward and set(vars(model.up)) == attributes


def test_layers_that_never_cast_are_not_watched(watching):
    off = {
        f"cast_config_{kind}": CastConfig(ScalingType.DISABLED) for kind in ("input", "weight", "grad_output")
    }
    disabled = Float8Linear(32, 32, config=type(converted(Block()).up.config)(**off))
    attention = converted(torch.nn.MultiheadAttention(32, 2))
    assert watching(torch.nn.ModuleList([disabled, attention, converted(Block())])).layers == [
        "2.up",
        "2.down",
    ]


def test_a_layer_with_a_forward_of_its_own_is_not_switched(watching):
    model, warnings = converted(Block()), []
    model.up.forward = model.up.forward
    watch = watching(model, warnings.append)
    assert "forward of its own" in watch.cannot_switch("up") and watch.cannot_switch("down") is None
    assert len(warnings) == 1


def test_attach_names_what_no_longer_fits(monkeypatch):
    model = converted(Block())
    monkeypatch.delattr(float8_utils, "EPS")
    with pytest.raises(AdapterError, match="lacks EPS"):
        Fp8Layers(model, print)


def gather_fp8_as_bytes():
    """Gloo has no FP8 types."""
    for name in ("all_gather_into_tensor", "all_gather_single"):
        if real := getattr(dist, name, None):

            def gather(output_tensor, input_tensor, *args, real=real, **kwargs):
                return real(output_tensor.view(torch.uint8), input_tensor.view(torch.uint8), *args, **kwargs)

            setattr(dist, name, gather)


@pytest.mark.parametrize("fp8_all_gather", [False, True])
def test_under_fsdp_a_rollback_is_exact_and_a_switch_works_or_escalates(tmp_path, fp8_all_gather):
    (tmp_path / "rules.yaml").write_text("rules: [{name: mine, when: amax > 0 and step == 8, action: bf16}]")

    def sharded():
        model = converted(Stack(depth=1), enable_fsdp_float8_all_gather=fp8_all_gather)
        mesh = init_device_mesh("cpu", (2,))
        fully_shard(model.blocks[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def rank(_):
        gather_fp8_as_bytes()
        toy = Toy(model=sharded, lr=0.05)
        guard = fp8guard.attach(
            toy.model, toy.optimizer, rules=tmp_path / "rules.yaml", run_dir=tmp_path / "run"
        )

        def train(batches):
            for index in batches:
                yield guard.step(toy.backward(index)).signals["loss"]
                precompute_float8_dynamic_scale_for_fsdp(toy.model)

        list(train(range(2)))
        guard.snapshot()
        first = list(train(range(3)))
        guard.rollback()
        second = list(train(range(5)))[:3]
        guard.close()
        return first == second

    assert run_ranks(2, rank) == [True, True]
    assert interventions(tmp_path / "run")[1:] == [(8, "mine", "alert" if fp8_all_gather else "bf16")]


def test_tensor_parallel_layers_are_read_by_shard_and_switched_unless_fed_fp8():
    def rank(_):
        torch.manual_seed(0)
        model = converted(torch.nn.ModuleList([torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)]))
        plan = {"0": ColwiseParallel(), "1": Float8ColwiseParallel()}
        parallelize_module(model, init_device_mesh("cpu", (1,)), plan)
        warnings, x = [], torch.full((16, 32), 3.0)
        watch = Fp8Layers(model, warnings.append)
        (model[0](x) + model[1](x)).sum().backward()
        amaxes = Seen(watch).signals["amax"]
        return warnings, [watch.cannot_switch(layer) is None for layer in watch.layers], amaxes

    ((warnings, switchable, amaxes),) = run_ranks(1, rank)
    assert len(warnings) == 1 and "tensor parallelism" in warnings[0] and switchable == [True, False]
    assert np.isnan(amaxes).tolist() == [False, False, False, True, False, True] and amaxes[0] == 3
