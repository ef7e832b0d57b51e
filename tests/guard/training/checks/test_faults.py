"""Failures that leave the amax and the loss looking healthy. Each is one alert that names its layers."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
from torch import nn

from tests.support import optimizers
from tests.support.learners import LENGTH, Block, Learner, Mixture, adamw, measured, said, te_linear
from tests.support.processes import run_ranks
from tests.support.recipes import fp8_weights, te_recipe
from tests.support.toys import WIDTH

LINEARS = {"block.qkv", "block.out", "block.up", "block.down"}


@pytest.fixture
def watch(attach):
    return lambda job, **options: attach(job, expect_fp8=bool(job.recipe), **options)


def only(guard, rule, cure):
    (line,) = said(guard)
    assert (line["rule"], line["action"]) == (rule, "alert")
    assert cure in line["message"] and line["finding"] in line["message"]
    assert "layer_" not in line["message"]
    return line


@pytest.mark.te
@pytest.mark.parametrize("replay", [False, True])
def test_a_stale_weight_cache_is_named_and_left_behind(watch, replay):
    job = Learner(te_recipe("delayed"), optimizer=lambda parameters: adamw(parameters, 1e-2))
    for name in ("up", "down"):
        getattr(job.model.block, name).register_forward_pre_hook(
            lambda _, args, kwargs: (args, {"is_first_microbatch": job.step == 0}), with_kwargs=True
        )
    guard = watch(job)
    job.train(guard, 45, replay=replay)
    assert sorted(guard.bf16_layers) == ["block.down", "block.up"]
    alerts = [line for line in said(guard) if line["action"] != "bf16"]
    assert [line["rule"] for line in alerts] == ["output-wrong"]
    assert "is_first_microbatch" in alerts[0]["message"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(WIDTH, WIDTH),
        lambda: te.LayerNormLinear(WIDTH, WIDTH),
        lambda: te.LayerNormMLP(WIDTH, 2 * WIDTH, activation="swiglu", bias=False),
    ],
    ids=["plain", "normed", "mlp"],
)
def test_a_wrong_kernel_outside_fp8_only_alerts(watch, make):
    job = Learner(block=make)
    forward = job.model.block.forward
    job.model.block.forward = lambda x: forward(x) * (3 if job.step > 4 else 1)
    guard = watch(job)
    job.train(guard, 18)
    assert only(guard, "output-wrong", "broken kernel")["layers"] == ["block"]


def test_a_cut_graph_names_the_layers_before_it(watch):
    job = Learner()
    for layer in (job.model.block.out, job.model.block.down):
        layer.register_forward_pre_hook(lambda _, args: (args[0].detach(),))
    guard = watch(job)
    job.train(guard, 25)
    assert set(only(guard, "gradient-missing", "detached")["layers"]) == {"block.qkv", "block.up"}


def test_a_gradient_cast_that_returns_zeros_is_named(watch):
    def flush(_, __, output):
        output.register_hook(lambda grad: (grad / 64).to(torch.float8_e4m3fn).float() * 64)

    job = Learner()
    job.model.block.up.register_forward_hook(flush)
    guard = watch(job)
    job.train(guard, 25)
    assert only(guard, "gradient-missing", "cast")["layers"] == ["block.up"]


def test_dying_channels_are_named(watch):
    def kill(step):
        if step == 14:
            job.model.block.up.bias.data[8:] = -30

    job = Learner()
    job.model.block.activation = F.relu
    guard = watch(job, rules="extends: checks")
    job.train(guard, 45, before=kill)
    assert set(only(guard, "gradient-dying", "channels")["layers"]) == {"block.up", "block.down"}


def test_probes_find_a_layer_that_loses_micro_batches_in_fp8(watch):
    job = Learner(te_recipe("current"))
    layer, index = job.model.block.up, 0

    def backward():
        nonlocal index
        for index in range(3):
            (loss := job.loss(3 * job.step + index) / 3).backward()
        return loss

    layer.weight.register_hook(lambda grad: grad * 0 if index < 2 and layer.fp8 else grad)
    job.backward = backward
    guard = watch(job, probe_every=2)
    job.train(guard, 11, replay=True)
    assert only(guard, "micro-batch-lost", "micro-batch")["layers"] == ["block.up"]
    assert measured(guard, "layer_gradient_lost")["block.up"] > 0.4
    assert max(v for name, v in measured(guard, "layer_gradient_error").items() if name != "block.up") < 0.25


@pytest.mark.parametrize("name", ["delayed", "mxfp8"])
def test_fp8_weights_without_masters_lose_their_updates(watch, name):
    def block():
        with fp8_weights(recipe):
            return Block(te_linear)

    recipe = te_recipe(name)
    job = Learner(recipe, block, optimizer=lambda parameters: torch.optim.AdamW(parameters, 1e-3))
    guard = watch(job)
    job.train(guard, 12)
    (line,) = (line for line in said(guard) if line["action"])
    assert (line["rule"], set(line["layers"])) == ("update-lost", LINEARS)
    assert "Keep FP32 master weights" in line["message"]


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_bf16_weights_lose_small_updates(watch, optimizer):
    job = Learner(prepare=nn.Module.bfloat16, optimizer=lambda parameters: optimizer(parameters, 5e-5))
    if optimizer is torch.optim.SGD:
        job.optimizer.param_groups[0]["lr"] = 1e-3
    guard = watch(job)
    job.train(guard, 12)
    assert set(only(guard, "update-lost", "master weights")["layers"]) >= LINEARS


class Masters:
    """FP32 copies of a BF16 model, kept by the loop."""

    def __init__(self):
        self.job = job = Learner(prepare=nn.Module.bfloat16)
        self.pairs = [(each, each.detach().float().requires_grad_()) for each in job.model.parameters()]
        job.optimizer = adamw([master for _, master in self.pairs])
        for weight, master in self.pairs:
            weight.register_post_accumulate_grad_hook(lambda w, m=master: setattr(m, "grad", w.grad.float()))

    def copy_back(self, _):
        for weight, master in self.pairs:
            weight.data.copy_(master)
            weight.grad = None


def test_masters_in_the_loop_are_no_finding(watch):
    masters = Masters()
    guard = watch(masters.job)
    masters.job.train(guard, 20, after=masters.copy_back)
    assert said(guard) == [] and min(measured(guard, "layer_update_ratio").values()) > 0


def test_masters_that_are_never_copied_back_are_named(watch):
    job = Masters().job
    guard = watch(job)
    job.train(guard, 14, after=lambda _: job.model.zero_grad())
    assert set(only(guard, "update-lost", "copied to the model")["layers"]) >= LINEARS


@pytest.mark.parametrize("kept_by", ["loop", "optimizer"])
def test_masters_that_missed_a_load_are_named(watch, kept_by):
    masters = Masters()
    job, after = masters.job, masters.copy_back
    with optimizers.without_a_gpu():
        if kept_by == "optimizer":
            fused = te.optimizers.FusedAdam(job.model.parameters(), lr=1e-3, master_weights=True)
            job.optimizer, after = fused, None
        guard = watch(job, rules="extends: checks")
        job.train(guard, 3, after=after)
        job.model.load_state_dict({name: value.flip(0) for name, value in job.model.state_dict().items()})
        job.train(guard, 3, after=after)
    line = only(guard, "master-stale", "load it before the masters are made")
    assert line["step"] == 4 and set(line["layers"]) >= LINEARS


def test_a_weight_that_no_optimizer_holds_is_named_at_attach(watch):
    job = Learner()
    job.model.block.up = copy.deepcopy(job.model.block.up)
    guard = watch(job)
    job.train(guard, 20)
    (line,) = said(guard)
    assert line["step"] == 0 and "no optimizer holds block.up.weight, block.up.bias" in line["message"]


def test_a_weight_that_is_replaced_after_attach_is_named(watch):
    job = Learner()
    guard = watch(job)
    job.model.block.up.load_state_dict(copy.deepcopy(job.model.block.up.state_dict()), assign=True)
    job.train(guard, 16)
    assert only(guard, "update-lost", "the optimizer holds them")["layers"] == ["block.up"]


def test_too_high_a_rate_is_named(watch):
    job = Learner(optimizer=lambda parameters: torch.optim.AdamW(parameters, 0.1, weight_decay=2))
    guard = watch(job, rules="extends: checks")
    job.train(guard, 25)
    lines = {line["rule"]: line for line in said(guard)}
    assert "Lower the learning rate" in lines["update-too-large"]["message"]


@pytest.mark.parametrize("loaded", ["before attach", "after attach"])
def test_moments_that_a_checkpoint_rounded_are_named_before_the_update(watch, loaded):
    job = Learner()
    job.model.head.register_full_backward_pre_hook(lambda _, grads: (grads[0] / 64,))
    guard = watch(job, rules="extends: checks") if loaded == "after attach" else None
    job.train(guard, 5)
    state = copy.deepcopy(job.optimizer.state_dict())
    for moments in state["state"].values():
        moments["exp_avg_sq"] = moments["exp_avg_sq"].half()
    job.optimizer.load_state_dict(state)
    guard = guard or watch(job, rules="extends: checks")
    job.train(guard, 1)
    assert set(only(guard, "moments-broken", "in FP32")["layers"]) >= LINEARS


def test_moments_that_a_load_left_empty_are_named(watch):
    job = Learner()
    job.train(None, 20)
    for moments in job.optimizer.state.values():
        moments["exp_avg"].zero_(), moments["exp_avg_sq"].zero_()
    guard = watch(job)
    job.train(guard, 1)
    assert set(only(guard, "moments-broken", "afresh")["layers"]) >= LINEARS


def te_attention(layout):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.proj, self.linear_qkv = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
            self.core = te.DotProductAttention(4, WIDTH // 4, num_gqa_groups=2, qkv_format=layout)

        def forward(self, x):
            q, k, v = self.linear_qkv(x).unflatten(-1, (8, -1)).split([4, 2, 2], 2)
            logits = q[:2].transpose(1, 2) @ k[:2].repeat_interleave(2, 2).permute(0, 2, 3, 1)
            self.logit = logits.detach().tril().abs().max() / q.shape[-1] ** 0.5
            turn = (lambda each: each.transpose(0, 1)) if layout == "sbhd" else (lambda each: each)
            return x + self.proj(turn(self.core(*(turn(each).contiguous() for each in (q, k, v)))))

    return Attention


@pytest.mark.parametrize(
    ("block", "layer"),
    [(None, "qkv"), (te_attention("sbhd"), "linear_qkv"), (te_attention("bshd"), "linear_qkv")],
    ids=["torch", "te-sbhd", "te-bshd"],
)
def test_growing_attention_logits_name_the_query_layer(watch, block, layer):
    job, logits = Learner(block=block), []
    guard = watch(job, rules="extends: checks")

    def grow(step):
        logits.append(float(job.model.block.logit))
        if 12 < step < 20:
            getattr(job.model.block, layer).weight.data *= 1.5

    job.train(guard, 32, after=grow)
    (line,) = (line for line in said(guard) if line["rule"] == "attention-logits-rising")
    assert line["layers"] == [f"block.{layer}"] and "queries and keys" in line["message"]
    assert line["value"] == pytest.approx(logits[line["step"]], rel=1e-4)
    assert torch._C._len_torch_function_stack() == 0


def test_a_pass_that_is_interrupted_leaves_no_mode_behind(watch):
    def interrupt(*_):
        if torch._C._len_torch_function_stack():
            raise KeyboardInterrupt

    job = Learner()
    job.model.block.out.register_forward_hook(interrupt)
    guard = watch(job)
    with pytest.raises(KeyboardInterrupt):
        job.train(guard, LENGTH)
    guard.close()
    assert torch._C._len_torch_function_stack() == 0


@pytest.mark.parametrize(
    ("sizes", "grouped", "layer"),
    [
        ([112, 16, 0, 0], True, "experts"),
        ([32, 16, 0, 16], True, "experts"),
        ([120, 3, 5, 0], False, "experts.0"),
    ],
    ids=["grouped", "capacity", "listed"],
)
def test_a_collapsed_router_is_named(watch, sizes, grouped, layer):
    job = Learner(block=lambda: Mixture(sizes, grouped))
    guard = watch(job)
    job.train(guard, 36)
    assert only(guard, "router-collapse", "load-balancing")["layers"] == [f"block.{layer}"]


def test_hugging_faces_experts_and_attention_are_measured(attach):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "vocab_size": 32}
    job = Learner()
    job.model = MixtralForCausalLM(MixtralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2))
    job.optimizer, tokens = adamw(job.model.parameters()), torch.randint(32, (4, 32))
    job.loss = lambda: job.model(tokens, labels=tokens).loss
    guard = attach(job, expect_fp8=False)
    job.train(guard, 10)
    assert said(guard) == []
    assert list(measured(guard, "layer_attention_logit")) == ["model.layers.0.self_attn.q_proj"]
    assert 1 / 8 < measured(guard, "layer_expert_share")["model.layers.0.mlp.experts"] <= 1 / 2


@pytest.mark.parametrize("fault", [None, "unsynchronised", "flipped bit"])
def test_replicas_that_part_are_named(watch, fault):
    def train(rank):
        job = Learner()
        job.model = model = nn.parallel.DistributedDataParallel(job.model)
        job.step = 100 * rank

        def harm(step):
            model.require_backward_grad_sync = fault != "unsynchronised"
            if fault == "flipped bit" and (rank, step) == (0, 2):
                model.module.block.norm.weight.data.view(torch.int32)[5] ^= 1

        guard = watch(job)
        job.train(guard, 16, before=harm)
        guard.close()
        return said(guard) if rank == 0 else None

    lines = run_ranks(3 if fault == "flipped bit" else 2, train)[0]
    assert [(line["rule"], line["action"]) for line in lines] == [("replicas-differ", "alert")] * bool(fault)
    if fault == "flipped bit":
        assert (lines[0]["rank"], lines[0]["layers"]) == (0, ["block.norm"])


def test_adam_rms_is_measured_on_flat_shards(watch):
    job = Learner()
    weight = job.model.block.up.weight
    shard = weight.detach().view(-1)[100:1100].requires_grad_()
    weight.main_grad = torch.zeros_like(weight)
    weight.register_post_accumulate_grad_hook(
        lambda _: setattr(shard, "grad", weight.grad.view(-1)[100:1100])
    )
    job.optimizer = adamw([shard])
    guard = watch(job)
    readings = [guard.step(job.backward()).signals.get("adam_rms") for _ in range(4)]
    assert 0.5 < readings[-1] < 2
