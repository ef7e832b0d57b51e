"""Faults that are there from the first step, each beside healthy runs that resemble it."""

import copy
import functools

import pytest
import torch
import transformer_engine.pytorch as te
from torch import nn
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling, Format, QParams

from fp8guard.hooks.te import private
from fp8guard.hooks.wrapping import has_library_forward
from tests.support.learners import Block, Learner, adamw, measured, said
from tests.support.processes import run_ranks
from tests.support.recipes import te_recipe
from tests.support.toys import WIDTH, autocast

LINEARS = {"block.qkv", "block.out", "block.up", "block.down"}


@pytest.fixture
def watch(attach):
    return lambda job, **options: attach(job, expect_fp8=bool(job.recipe), **options)


def alert(guard, rule, cure):
    (line,) = (line for line in said(guard) if line["action"] == "alert")
    assert line["rule"] == rule and cure in line["message"] and line["finding"] in line["message"]
    return line


def linears(job):
    return [job.model.get_submodule(name) for name in sorted(LINEARS)]


@pytest.mark.te
def test_a_cast_that_flushes_gradients_is_named_and_left(watch):
    job = Learner(te_recipe("block"))
    job.recipe.fp8_quant_bwd_grad = QParams(power_2_scale=True, amax_epsilon=300)
    guard = watch(job)
    job.train(guard, 14)
    assert set(guard.bf16_layers) == LINEARS
    assert set(alert(guard, "gradient-flushed", "amax_epsilon")["layers"]) == LINEARS


@pytest.mark.te
def test_gradients_that_round_to_zero_beside_those_that_matter_are_no_finding(watch):
    weights = torch.full([2 * WIDTH], 1e-12).index_fill_(0, torch.arange(4), 1)
    job = Learner(te_recipe("current"))
    job.model.block.up.register_forward_hook(lambda _, __, output: output * weights)
    guard = watch(job)
    job.train(guard, 14)
    assert said(guard) == [] and measured(guard, "underflow_fraction")["block.up"] > 0.9


@pytest.mark.te
@pytest.mark.parametrize("recipe", [Float8CurrentScaling, DelayedScaling])
def test_a_sample_that_misses_all_gradients_that_matter_is_no_finding(watch, recipe):
    """A confident head's gradient lies in a few classes of each token, which a sample seldom holds."""
    job, classes = Learner(recipe(fp8_format=Format.E4M3)), 2**14
    table = nn.functional.normalize(torch.randn(classes, WIDTH))
    job.model = nn.Sequential(te.Linear(WIDTH, classes, bias=False))
    job.model[0].weight.data.copy_(table)
    job.optimizer = adamw(job.model.parameters(), 1e-5)

    def loss():
        labels = torch.randint(classes, [16])
        with autocast(job.recipe):
            logits = job.model(40 * table[labels])
        return nn.functional.cross_entropy(logits, labels + (torch.arange(16) < 4))

    job.loss = loss
    guard = watch(job, rules="extends: checks")
    job.train(guard, 12)
    assert said(guard) == [] and measured(guard, "underflow_fraction")["0"] > 0.99


def codes(weight):
    return (weight * 448 / weight.abs().max()).to(torch.float8_e4m3fn).float()


@pytest.mark.parametrize("names", [{"block.down"}, LINEARS | {"head"}], ids=["one", "all"])
@pytest.mark.parametrize("loaded", ["before attach", "later"])
def test_weights_that_were_loaded_without_their_scale_are_named(watch, names, loaded):
    job = Learner()
    guard = watch(job, rules="extends: checks") if loaded == "later" else None
    job.train(guard, 3)
    state = job.model.state_dict()
    job.model.load_state_dict(state | {f"{name}.weight": codes(state[f"{name}.weight"]) for name in names})
    guard = guard or watch(job, rules="extends: checks")
    job.train(guard, 1)
    assert set(alert(guard, "weight-oversized", "without its scales")["layers"]) == names


def test_outliers_zeros_and_a_large_tied_embedding_are_no_finding(watch):
    job = Learner()
    model = job.model
    model.head.weight = model.tokens.weight
    model.tokens.weight.data *= 30
    model.block.down.weight.data[0, 0] = 100
    for layer in (model.block.qkv, model.block.out):
        layer.weight.data *= 1e-5
    guard = watch(job)
    job.train(guard, 1)
    assert said(guard) == [] and 0.5 < max(measured(guard, "layer_weight_ratio").values()) < 5


def test_codes_that_are_stored_as_such_and_the_factors_of_a_weight_are_no_finding(watch):
    job = Learner()
    weight = job.model.head.weight.detach()
    stored = {
        "weight": codes(weight).to(torch.float8_e4m3fn),
        "weight_scale_inv": torch.full([2, 2], 448.0),
        "weight_g": torch.full([1, 1, 8], 9.0),
    }
    job.model.base = nn.ParameterDict({name: nn.Parameter(each, False) for name, each in stored.items()})
    guard = watch(job)
    job.train(guard, 1)
    assert said(guard) == []


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_buffer_that_holds_the_weights_is_named(watch, compiled):
    def gather(_):
        for layer in linears(job):
            layer.weight.grad = layer.weight.detach().clone()

    job = Learner(prepare=lambda model: compiled and model.block.compile(backend="eager"))
    guard = watch(job)
    job.train(guard, 12, before=gather)
    assert set(alert(guard, "gradient-leftover", "gather the weights")["layers"]) == LINEARS


def test_a_loop_that_never_clears_its_shards_is_named(watch):
    def train(_):
        job = Learner(prepare=torch.distributed.fsdp.fully_shard)
        job.optimizer.zero_grad = lambda: None
        guard = watch(job)
        job.train(guard, 11)
        guard.close()
        return said(guard) if torch.distributed.get_rank() == 0 else None

    (line,) = run_ranks(2, train)[0]
    assert line["rule"] == "gradient-leftover" and set(line["layers"]) >= LINEARS


@pytest.mark.te
@pytest.mark.parametrize("first", [None, True], ids=["adds", "overwrites"])
def test_a_main_grad_that_is_never_cleared_counts_only_if_it_is_added_to(watch, first):
    job = Learner(block=lambda: te.Linear(WIDTH, WIDTH, fuse_wgrad_accumulation=True))
    layer = job.model.block
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    layer.register_forward_pre_hook(lambda _, x, __: (x, {"is_first_microbatch": first}), with_kwargs=True)
    guard = watch(job)
    for job.step in range(13):
        loss = job.backward()
        layer.weight.grad = layer.weight.main_grad.clone()
        guard.step(loss)
    found = [(line["rule"], line["layers"]) for line in said(guard)]
    assert found == ([] if first else [("gradient-leftover", ["block"])])


def test_micro_batches_a_penalty_and_a_late_zero_grad_leave_nothing_over(watch):
    job = Learner()
    guard = watch(job)
    for step in range(12):
        losses = [job.loss(3 * step + index) / 3 for index in range(3)]
        job.optimizer.zero_grad(set_to_none=False)
        (1e-3 * sum(each.square().sum() for each in job.model.parameters())).backward()
        for loss in losses:
            loss.backward()
        if (decision := guard.decide(sum(losses))).updated:
            job.optimizer.step()
        guard.finish(decision)
    assert said(guard) == [] and set(measured(guard, "layer_gradient_leftover").values()) == {0}


@pytest.mark.te
def test_scales_that_are_reset_on_every_step_are_named(watch):
    job = Learner(te_recipe("delayed"))
    guard = watch(job)
    job.train(guard, 10, after=lambda _: job.model.block.up.fp8_meta["scaling_fwd"].scale[0].fill_(1))
    assert alert(guard, "scales-stuck", "resets or reloads")["tensors"] == ["block.up/input"]


@pytest.mark.skipif(private.version() < private.NEWEST, reason="TE 2.5 itself raises a KeyError for this")
def test_an_autocast_inside_a_reentrant_checkpoint_is_among_the_hints(attach):
    def inner(x):
        with autocast(recipe):
            return forward(x)

    recipe = DelayedScaling()
    job = Learner(block=lambda: Block(te.Linear))
    forward, job.model.block.forward = job.model.block.forward, lambda x: te.checkpoint(inner, x)
    guard = attach(job)
    job.train(guard, 10)
    (line,) = (line for line in said(guard) if line["action"] == "alert")
    assert line["rule"] == "scales-frozen" and "inside a reentrant te.checkpoint" in line["message"]


@pytest.mark.parametrize("shard", [slice(None), slice(100, 900)], ids=["whole", "shard"])
def test_a_gather_of_zeros_is_not_blamed_on_the_masters(watch, shard):
    job = Learner()
    weight = job.model.block.down.weight
    master = weight.main_param = weight.detach().flatten()[shard].clone().requires_grad_()
    weight.main_grad = torch.zeros_like(weight)

    def hand_over(_):
        master.grad, weight.grad = weight.main_grad.copy_(weight.grad).flatten()[shard].clone(), None

    weight.register_post_accumulate_grad_hook(hand_over)
    job.optimizer = adamw([getattr(each, "main_param", each) for each in job.model.parameters()])
    guard = watch(job)
    job.train(guard, 8, after=lambda _: weight.data.zero_())
    assert alert(guard, "master-not-copied", "Do not reload them")["layers"] == ["block.down"]


def test_an_optimizer_without_masters_is_not_told_to_reload_them(watch):
    def flush(optimizer, *_):
        state = optimizer.state[job.model.block.up.weight]
        if state:
            state["exp_avg"][0, 0], state["exp_avg_sq"][0, 0] = 10, 0

    job = Learner()
    job.optimizer.register_step_pre_hook(flush)
    guard = watch(job, rules="extends: checks")
    job.train(guard, 7)
    assert alert(guard, "moments-broken", "BF16 or FP32")["layers"] == ["block.up"]


@pytest.mark.te
@pytest.mark.parametrize("where", ["instance", "class"])
def test_a_forward_that_was_replaced_before_attach_is_not_called_broken(watch, monkeypatch, where):
    job = Learner(te_recipe("delayed"))
    kinds = (te.LayerNormLinear(WIDTH, WIDTH), te.LayerNormMLP(WIDTH, WIDTH), te.GroupedLinear(2, 16, 16))
    assert all(map(has_library_forward, (*kinds, copy.deepcopy(job.model.block.up), nn.Linear(1, 1))))
    owner = job.model.block.up if where == "instance" else te.Linear
    forward = owner.forward
    monkeypatch.setattr(owner, "forward", functools.wraps(forward)(lambda *args: forward(*args) / 4))
    guard = watch(job)
    job.train(guard, 14)
    assert said(guard) == []
