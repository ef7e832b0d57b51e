"""The clip scales the right rows of every kind of attention, and every copy of them."""

import contextlib
import functools
import types

import pytest
import torch
from torch import nn

from fp8guard.hooks.storage import plain_parts
from tests.support import attention, optimizers
from tests.support.attention import CLIP_FROM_STEP_3, HEAD, HEADS, WIDTH, own, true_logits, was_clipped
from tests.support.learners import said, te_linear
from tests.support.recipes import converted, fp8_weights, te_recipe
from tests.support.toys import autocast, differing


class Job:
    def __init__(self, build, optimizer=None, recipe=None):
        torch.manual_seed(0)
        self.model, self.recipe = build(), recipe
        self.optimizer = (optimizer or torch.optim.AdamW)(list(self.model.parameters()))
        for group in self.optimizer.param_groups:
            group["lr"] = 0.0

    def step(self, guard):
        with autocast(self.recipe) if self.recipe else contextlib.nullcontext():
            loss = attention.loss_of(self.model, 0)
        loss.backward()
        guard.step(loss)

    def run(self, guard, grow, steps=9):
        for step in range(steps):
            if step == 2:
                with torch.no_grad():
                    grow(self.model)
            self.step(guard)
        return [line for line in said(guard) if line["rule"] != "start" and line["action"]]

    def weights(self):
        return {name: weight.detach().clone() for name, weight in self.model.named_parameters()}


def larger_inputs(model, gain=16):
    """By way of the first norm, so that no master weight of a projection has to be known here."""
    next(each for name, each in model.named_parameters() if "norm" in name or "ln_1" in name).mul_(gain)


@pytest.fixture
def clipping(attach):
    return lambda job, **options: attach(job, CLIP_FROM_STEP_3, expect_fp8=bool(job.recipe), **options)


@pytest.mark.parametrize("layout", ["fused", "interleaved", "separate", "grouped", "raw"])
def test_only_the_head_that_ran_away_changes_and_it_ends_at_the_limit(clipping, layout):
    job, grown = Job(lambda: own(layout=layout)), {}
    rows = slice(3 * HEAD, 4 * HEAD) if layout == "interleaved" else slice(HEAD, 2 * HEAD)

    def grow(model):
        mixer = model.layers[0].mixer
        for part in [mixer.matrix.T] if layout == "raw" else mixer.into[0].parameters():
            part[rows] *= 400
        grown.update(logits=true_logits(model), weights=job.weights())

    job.model.layers[0].drop.p = 0
    assert job.run(clipping(job), grow) == []
    after = true_logits(job.model)
    assert grown["logits"][1] > 200 and after[1] == pytest.approx(50, rel=1e-3)
    assert torch.equal(after[[0, 2, 3]], grown["logits"][[0, 2, 3]])
    changed = sum(int((job.weights()[name] != was).sum()) for name, was in grown["weights"].items())
    # A key that two heads share stays as it is.
    assert changed == HEAD * (WIDTH + (layout != "raw")) * (1 if layout == "grouped" else 2)


def titan():
    from examples.without_gpu import for_torchtitan  # noqa: F401

    # isort: split
    from torchtitan.models.common.attention import FlexInnerAttention
    from torchtitan.models.common.config_utils import make_gqa_config
    from torchtitan.models.common.rope import ComplexRoPE

    init = {"weight": functools.partial(nn.init.normal_, std=0.02)}
    mixer = make_gqa_config(
        **{"dim": WIDTH, "n_heads": HEADS, "n_kv_heads": 2, "wqkv_param_init": init, "wo_param_init": init},
        inner_attention=FlexInnerAttention.Config(),
        rope=ComplexRoPE.Config(dim=HEAD, max_context_length=64),
        enable_sp=False,
    ).build()
    mixer.init_states()

    def without_a_kernel(_, q, k, v, **__):  # flex attention has no backward pass on a CPU
        heads = (each.transpose(0, 1) for each in (q, k, v))
        return attention.attend(*heads, is_causal=True, enable_gqa=True).transpose(0, 1)

    mixer.inner_attention.forward = types.MethodType(without_a_kernel, mixer.inner_attention)
    mixer.register_forward_pre_hook(lambda _, args: (args[0].flatten(0, 1), None))
    mixer.register_forward_hook(lambda _, __, out: out.unflatten(0, (-1, attention.LENGTH)))
    return attention.Decoder(attention.Layer(mixer))


LIBRARIES = {
    "te-split": attention.te_layer,
    "te-fused-grouped": lambda: attention.te_layer(fuse_qkv_params=True, num_gqa_groups=2),
    "torchtitan": titan,
    "llama": attention.llama,
    "llama-eager": lambda: attention.llama("eager"),
    "gpt2": attention.gpt2,
    "gpt2-eager": lambda: attention.gpt2("eager"),
    "gpt2-upcast": lambda: attention.gpt2("eager", reorder_and_upcast_attn=True),
    "folded": lambda: own(layout="folded"),
    "torchao": lambda: converted(own()),
    "compiled": lambda: torch.compile(own(depth=2), backend="eager", fullgraph=True),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_each_library_is_clipped(clipping, run_dir, library):
    job = Job(LIBRARIES[library])
    gain = 16 if library in ("folded", "torchao", "compiled") else 64
    assert job.run(clipping(job), lambda model: larger_inputs(model, gain)) == [] and was_clipped(run_dir)


@pytest.mark.te
@pytest.mark.parametrize("kind", ["fp32", "fp16 masters", "remainders"])
def test_fused_adams_masters_are_scaled_too(attach, run_dir, kind):
    with optimizers.without_a_gpu():
        job, gain = Job(lambda: own().bfloat16(), optimizers.fused(kind)), torch.ones(()).bfloat16()
        job.model.layers[0].norm.register_forward_hook(lambda _, __, out: out * gain)
        assert job.run(attach(job, CLIP_FROM_STEP_3, expect_fp8=False), lambda _: gain.fill_(16)) == []
    assert was_clipped(run_dir)


def test_a_loops_own_masters_are_found_by_their_values(clipping, run_dir):
    job = Job(lambda: own().bfloat16(), lambda each: torch.optim.AdamW([p.detach().float() for p in each]))
    pairs = list(zip(job.model.parameters(), job.optimizer.param_groups[0]["params"], strict=True))
    job.optimizer.register_step_post_hook(
        lambda *_: [weight.data.copy_(master) for weight, master in pairs] and None
    )
    gain = torch.ones(()).bfloat16()
    job.model.layers[0].norm.register_forward_hook(lambda _, __, out: out * gain)
    assert job.run(clipping(job), lambda _: gain.fill_(16)) == [] and was_clipped(run_dir)


@pytest.mark.te
@pytest.mark.parametrize("name", ["delayed", "current", "block"])
@pytest.mark.parametrize("stored", [False, True], ids=["cached", "stored"])
def test_weights_in_fp8_are_scaled_where_they_lie(clipping, run_dir, name, stored):
    recipe = te_recipe(name)

    def build():
        with fp8_weights(recipe) if stored else contextlib.nullcontext():
            model = own(linear=te_linear)
        first = {"is_first_microbatch": True}
        model.layers[0].mixer.into[0].register_forward_pre_hook(lambda _, a, __: (a, first), with_kwargs=True)
        return model

    job = Job(build, lambda each: torch.optim.SGD(each), recipe)
    weight = job.model.layers[0].mixer.into[0].weight
    addresses = [part.data_ptr() for part in plain_parts(weight).values()]
    assert job.run(clipping(job), lambda model: larger_inputs(model, 8), steps=10) == [] and was_clipped(
        run_dir
    )
    assert [part.data_ptr() for part in plain_parts(weight).values()] == addresses


def lora():
    model = own()
    mixer = model.layers[0].mixer
    mixer.into[0] = Adapted(mixer.into[0].requires_grad_(False))
    return model


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.low = base, nn.Sequential(nn.Linear(WIDTH, 2), nn.Linear(2, 3 * WIDTH))

    def forward(self, x):
        return self.base(x) + self.low(x)


def sharpen(model):
    model.layers[0].mixer.sharpness = 16


@pytest.mark.parametrize(
    ("build", "grow", "why"),
    [
        (lambda: own(normalised=True), sharpen, "normalised"),
        (lambda: attention.te_layer(qk_norm_type="RMSNorm"), None, "normalised"),
        (lora, larger_inputs, "frozen"),
    ],
    ids=["normalised", "te-normalised", "adapter"],
)
def test_a_layer_that_cannot_be_clipped_keeps_its_bits_and_alerts_once(clipping, build, grow, why):
    job, before = Job(build), {}

    def gains(model):
        for name, gain in model.named_parameters():
            if "q_norm" in name or "k_norm" in name:
                gain.mul_(16)

    def grow_and_note(model):
        (grow or gains)(model)
        before.update(job.weights())

    (alert,) = job.run(clipping(job), grow_and_note, steps=20)
    assert alert["action"] == "alert" and why in alert["message"] and len(alert["layers"]) == 1
    assert differing(job.weights(), before) == []
