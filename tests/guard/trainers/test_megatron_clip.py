"""The attention clip on Megatron Core's real GPTModel, on two ranks."""

from unittest import mock

import pytest
import torch

from tests.support.attention import CLIP_FROM_STEP_3, recorded_logits, was_clipped
from tests.support.processes import run_ranks
from tests.support.toys import differing, interventions, journal
from tests.support.trainers import gpt, ruin

# The optimizer still steps, and so writes its masters to the weights, but it moves nothing.
RULES = (
    CLIP_FROM_STEP_3 + "  - {name: still, when: step == 0, action: lr, lr: {factor: 1.0e-9, steps: never}}\n"
)
QKV = "linear_qkv.weight"


@pytest.fixture
def trainer():
    return "megatron"


def train(options, steps=9, **how):
    with mock.patch.dict(ruin.FACTORS, grow=100.0):
        return gpt.train(steps, options, faults={2: "grow"}, ruined=QKV, **how)


MXFP8 = {"fp8_param_gather": True, "reuse_grad_buf_for_mxfp8_param_ag": True}
LAYOUTS = {
    "plain": {"sharding": None},
    "overlapped": {"overlap": True, "num_attention_heads": 4, "num_query_groups": 2},
    "fp8-parameters": {"fp8_param": True, "fp8_recipe": "mxfp8", "overlap": True, "ddp": MXFP8},
    "tensor-parallel": {"tensor_model_parallel_size": 2, "sequence_parallel": True},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_clip_reaches_weights_and_masters(runs, layout):
    options = runs.job(0, RULES).guard
    first, second = run_ranks(2, lambda _: train(options, **LAYOUTS[layout]))
    assert was_clipped(runs.run_dir) and [rule for _, rule, _ in interventions(runs.run_dir)] == [
        "still",
        "start",
    ]
    if layout != "tensor-parallel":
        assert [differing(*pair) for pair in zip(first.weights, second.weights, strict=True)] == [[]] * 9


def test_layer_graphs_are_watched_and_clipped_with_no_hook_in_their_way(runs):
    options, build = runs.job(0, RULES).guard, gpt.build

    def replay(layer, args, kwargs):
        """Stands in for Megatron's manager, which refuses pre-hooks. A graph runs no other hook."""
        hooks = {module: module._forward_hooks for module in layer.modules()}
        assert all("fp8guard" not in str(module._forward_pre_hooks) for module in hooks)
        for module in hooks:
            module._forward_hooks = {}
        try:
            return layer.forward(*args, **kwargs)
        finally:
            for module, own in hooks.items():
                module._forward_hooks = own

    def graphed(**how):
        model, *rest = build(**how)
        model.config.cuda_graph_impl, model.decoder.layers[0].cudagraph_manager = "local", replay
        return model, *rest

    with mock.patch.object(gpt, "build", graphed):
        run_ranks(1, lambda _: train(options, 12))
        assert was_clipped(runs.run_dir) and 1 in recorded_logits(runs.run_dir)
        # A sample must not set off the overlapped gather, which the next pass would then leave out.
        options = runs.job(0).guard
        guarded, _ = run_ranks(2, lambda _: gpt.train(4, options, overlap=True))
        plain, _ = run_ranks(2, lambda _: gpt.train(4, overlap=True))
    assert differing(guarded.weights[-1], plain.weights[-1]) == [] and recorded_logits(runs.run_dir)


def test_megatrons_own_clip_is_left_to_do_the_work(runs):
    options = runs.job(0, RULES).guard
    (run,) = run_ranks(1, lambda _: train(options, sharding=None, qk_clip=True, qk_clip_threshold=1e6))
    (name,) = (name for name in run.weights[0] if name.endswith(QKV))
    assert torch.equal(run.weights[3][name], run.weights[-1][name])
    assert any("own QK clip is on -> alert" in line["message"] for line in journal(runs.run_dir))
