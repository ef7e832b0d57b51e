"""Both backward products of a layer, and the sum of its weight's gradients over a step."""

import weakref

import pytest
import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from fp8guard.hooks.backward import LinearCall
from fp8guard.record import RunReader
from fp8guard.training import launcher
from tests.support.backward import Job, Stack, finding, handwritten, values
from tests.support.learners import measured, said
from tests.support.recipes import converted, te_recipe
from tests.support.toys import WIDTH

INPUT, WEIGHT = "layer_input_gradient_error", "layer_weight_gradient_error"
LOST, REPLACED = "layer_micro_batches_lost", "layer_gradient_replaced"


@pytest.fixture
def watch(attach):
    return lambda job, **options: attach(job, "extends: checks", expect_fp8=False, **options)


def fused(**options):
    layer = te.Linear(WIDTH, WIDTH, fuse_wgrad_accumulation=True, **options)
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    return layer


class Grouped(te.GroupedLinear):
    def __call__(self, x):
        return super().__call__(x, [16, 0, len(x) - 16])


def te_linear(**options):
    return te.Linear(WIDTH, WIDTH, **options)


LAYERS = {
    "linear": ("delayed", te_linear),
    "split": ("current", lambda: te_linear(parameters_split=("query", "key"))),
    "normed": ("block", lambda: te.LayerNormLinear(WIDTH, WIDTH, zero_centered_gamma=True)),
    "gated": ("mxfp8", lambda: te.LayerNormMLP(WIDTH, WIDTH, activation="swiglu", normalization="RMSNorm")),
    "relu": ("nvfp4", lambda: te.LayerNormMLP(WIDTH, WIDTH, activation="relu")),
    "grouped": ("current", lambda: Grouped(3, WIDTH, WIDTH)),
    "main-grad": ("current", fused),
    "torchao": (None, lambda: converted(nn.Linear(WIDTH, WIDTH))),
}


@pytest.mark.parametrize("name", LAYERS)
def test_healthy_products_are_well_within_the_limits(watch, name):
    recipe, layer = LAYERS[name]
    job = Job(layer, recipe and te_recipe(recipe), micro_batches=2)
    guard = watch(job)
    job.train(guard, 8)
    found = values(guard, "layer", INPUT, WEIGHT, LOST, REPLACED)
    assert 0.01 < min(found[:2]) <= max(found[:2]) < (0.22 if recipe == "nvfp4" else 0.12)
    assert found[2] == 0 and found[3] < 0.01 and said(guard) == []


@pytest.mark.parametrize("name", ["linear", "normed", "gated", "grouped", "main-grad"])
def test_outside_fp8_the_recomputed_products_are_exact(watch, name):
    job = Job(LAYERS[name][1], micro_batches=2)
    guard = watch(job)
    job.train(guard, 8)
    assert max(values(guard, "layer", INPUT, WEIGHT)) < 1e-4


@pytest.mark.parametrize(
    ("fault", "words"),
    [({"dx": lambda dx: dx / 2}, "input's gradient is"), ({"dw": torch.neg}, "weight's gradient is")],
    ids=["input", "weight"],
)
def test_a_wrong_product_is_one_alert_that_names_its_layer(watch, fault, words):
    job = Job(lambda: handwritten(**fault))
    guard = watch(job)
    job.train(guard, 14)
    assert words in finding(guard, "gradient-wrong", "saturates")["message"]


def test_a_product_that_no_other_rank_gets_right_blames_no_gpu(watch, monkeypatch):
    sent, job = [], Job(lambda: handwritten(dw=torch.neg))
    monkeypatch.setattr(launcher, "ask_fault_tolerant_launcher", lambda action, *_: sent.append(action))
    guard = watch(job)
    job.train(guard, 14)
    assert finding(guard, "gradient-wrong", "saturates")
    health = RunReader(guard.run_dir).health().message
    assert sent == [] and "GPU" not in health and "gradient-wrong" in health


def test_a_frozen_layer_still_has_to_pass_on_its_gradient(watch):
    job = Job(lambda: handwritten(dx=torch.zeros_like).requires_grad_(False))
    guard = watch(job)
    job.train(guard, 14)
    assert finding(guard, "gradient-wrong", "input's gradient is")


@pytest.mark.te
def test_a_gradient_cast_that_rounds_to_zero_is_left_behind(attach):
    from transformer_engine.common.recipe import QParams

    recipe = te_recipe("current")
    recipe.fp8_quant_bwd_grad = QParams(amax_epsilon=1e7)
    job = Job(te_linear, recipe)
    guard = attach(job)
    job.train(guard, 20)
    assert list(guard.bf16_layers) == ["layer"]
    assert [line["action"] for line in said(guard) if "layer" in line["layers"]].count("alert") == 1


def zeroed_by_a_hook(job):
    job.model.layer.weight.register_hook(lambda grad: grad * (job.index != 3))


def overwritten(job):
    job.model.layer.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {"is_first_microbatch": job.index in (0, 1)}), with_kwargs=True
    )


def cleared(job):
    job.between = lambda: job.index == 0 and setattr(job.model.layer.weight, "grad", None)


def zeroed(job):
    job.between = lambda: job.index == 0 and job.model.layer.weight.grad.zero_()


@pytest.mark.parametrize(
    ("layer", "fault"),
    [(te_linear, zeroed_by_a_hook), (fused, overwritten), (nn.Identity, cleared), (nn.Identity, zeroed)],
)
def test_one_lost_micro_batch_of_eight_is_named(watch, layer, fault):
    in_fp8 = layer is not nn.Identity
    job = Job(layer if in_fp8 else lambda: nn.Linear(WIDTH, WIDTH), in_fp8 and te_recipe("current"), 8)
    fault(job)
    guard = watch(job)
    job.train(guard, 12)
    assert "12% of the micro-batches" in finding(guard, "micro-batch-lost", "is_first_microbatch")["message"]


def test_a_gradient_that_is_overwritten_before_the_update_is_named(watch):
    job = Job()
    job.after = lambda: job.model.layer.weight.grad.copy_(job.model.layer.weight.detach())
    guard = watch(job)
    job.train(guard, 14)
    assert finding(guard, "gradient-replaced", "shares its buffer")


def tied(job):
    job.model.layer.weight = job.model.first.weight
    job.model.first.register_forward_hook(lambda own, args, out: out + (args[0] @ own.weight).sin())


def shared(job):
    job.model.first = job.model.layer
    job.optimizer = torch.optim.AdamW(job.model.parameters())
    job.model.forward = torch.autocast("cpu", torch.bfloat16)(job.model.forward)


def hooked(job):
    mask = torch.rand(WIDTH, WIDTH) > 0.5
    job.model.layer.weight.register_hook(lambda grad: grad * mask * 100)
    job.model.layer.register_forward_hook(lambda _, __, out: out.register_hook(torch.neg) and None)


def pruned(job):
    prune.random_unstructured(job.model.layer, "weight", 0.5)


def clipped_by_value(job):
    job.after = lambda: nn.utils.clip_grad_value_(job.model.parameters(), 1e-5)


def first_pass_discarded(job):
    job.between = lambda: job.index == 0 and job.optimizer.zero_grad()


def first_pass_zeroed(job):
    job.between = lambda: job.index == 0 and job.optimizer.zero_grad(set_to_none=False)


def penalised(job):
    def loss(index=None):
        x = torch.randn(64, WIDTH, requires_grad=True)
        value = job.model(x).square().mean()
        torch.autograd.grad(value, job.model.layer.weight, retain_graph=True)
        return value + 100 * torch.autograd.grad(value, x, create_graph=True)[0].square().sum()

    job.loss = loss


def added_by_hand(job):
    def after():
        weight = job.model.layer.weight
        other = job.model(torch.randn(64, WIDTH)).sin().sum()
        weight.grad += torch.autograd.grad(other, weight)[0]

    job.after = after


def changed_in_place(job):
    def forward(x):
        out = job.model.layer(job.model.first(x)[None])
        return (3 * out + out.relu_())[0]

    job.model.forward = forward


def recomputed(reentrant):
    def change(job):
        def forward(x):
            return checkpoint(Stack.forward, job.model, x.requires_grad_(), use_reentrant=reentrant)

        job.model.forward = forward

    return change


HABITS = {
    **{
        each.__name__: each
        for each in (tied, shared, hooked, pruned, clipped_by_value, first_pass_discarded, penalised)
    },
    **{each.__name__: each for each in (first_pass_zeroed, added_by_hand, changed_in_place)},
    "recomputed": recomputed(False),
    "reentrant": recomputed(True),
}


@pytest.mark.parametrize("name", HABITS)
def test_what_a_loop_does_on_purpose_is_no_fault_and_keeps_its_bits(watch, name):
    weights = []
    for guarded in (False, True):
        job = Job(micro_batches=3)
        HABITS[name](job)
        guard = watch(job) if guarded else None
        job.train(guard, 6)
        weights.append(job.model.layer.weight)
    assert torch.equal(*weights)
    found = {
        signal: measured(guard, signal) for signal in ("layer_output_error", INPUT, WEIGHT, LOST, REPLACED)
    }
    assert all(value < 0.02 for each in found.values() for value in each.values()), found
    assert name in ("penalised", "pruned") or (found[INPUT] and found[WEIGHT] and found[REPLACED])


class Masked(nn.Linear):
    def forward(self, x):
        size = self.weight.abs()
        return F.linear(x, self.weight * (size > size.quantile(0.25)), self.bias)


class Reversing(nn.Linear):
    def forward(self, x):
        return super().forward(2 * x.detach() - x)


class StoredInFp8(nn.Linear):
    """A frozen base whose scales are a buffer."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs, bias=False)
        self.weight = nn.Parameter(torch.randn(outputs, inputs).to(torch.float8_e4m3fn), requires_grad=False)
        self.register_buffer("fp8_scale", torch.rand(outputs, 1) / inputs)

    def forward(self, x):
        return F.linear(x, self.weight.float() * self.fp8_scale)


@pytest.mark.parametrize("layer", [Masked, Reversing, StoredInFp8])
def test_what_a_layer_does_on_purpose_is_no_fault(watch, layer):
    job = Job(lambda: layer(WIDTH, WIDTH))
    guard = watch(job)
    job.train(guard, 14)
    assert [line["message"] for line in said(guard) if line["action"] or "sample" in line["message"]] == []


def test_a_loss_that_the_loop_keeps_holds_nothing_of_the_checks(watch, monkeypatch):
    job, losses = Job(), []
    job.loss = lambda: losses.append(Job.loss(job)) or losses[-1]
    guard = watch(job)
    calls, begin = [], LinearCall.__init__

    def noted(call, *args, **kwargs):
        calls.append(weakref.ref(call))
        begin(call, *args, **kwargs)

    monkeypatch.setattr(LinearCall, "__init__", noted)
    job.train(guard, 4)
    assert calls and not any(call() for call in calls)


def test_loss_scaling_is_no_fault(watch):
    job = Job(micro_batches=2)
    job.scaler = torch.amp.GradScaler("cpu")
    guard = watch(job, scaler=job.scaler)
    job.train(guard, 6)
    assert max(values(guard, "layer", INPUT, WEIGHT, LOST, REPLACED)) < 1e-4


def test_many_like_tokens_at_convergence_are_no_fault(watch):
    """Their rounding errors add up, while their gradients cancel."""
    job = Job(lambda: converted(nn.Linear(WIDTH, WIDTH)))
    words = torch.randn(64, WIDTH).repeat(256, 1)
    # Each word has the same few gradients, whose sum is zero.
    gradient = torch.randn(8, 1, 64, WIDTH).expand(8, 32, 64, WIDTH)
    gradient = (gradient - gradient.mean(0)).reshape(-1, WIDTH)
    job.loss = lambda: (job.model.layer(words) * gradient).sum()
    guard = watch(job)
    job.train(guard, 5)
    assert values(guard, "layer", WEIGHT)[0] < 0.15
