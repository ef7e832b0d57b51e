"""FP8 layers that the user has written: found by their code, checked, and switched once they are declared."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8guard
from tests.support.backward import Handwritten, Job, Product, finding, handwritten, values
from tests.support.learners import said
from tests.support.simulated_device import WAIT, SimulatedDevice
from tests.support.toys import WIDTH

SATURATES = {"gradient_scale": 2.0**36}
PRODUCTS = ("layer_output_error", "layer_input_gradient_error", "layer_weight_gradient_error")


class InputsFirst(nn.Module):
    def __init__(self, use_fp8=True, **faults):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH)
        self.use_fp8, self.faults = use_fp8, faults

    def forward(self, x):
        return Product.apply(x, self.weight.t(), self.faults) if self.use_fp8 else x @ self.weight


class Fused(torch.autograd.Function):
    """Hides from the graph what the layer does besides its product."""

    @staticmethod
    def forward(ctx, x, weight, function):
        with torch.enable_grad():
            ctx.inputs = x.detach().requires_grad_(), weight.detach().requires_grad_()
            ctx.output = function(*ctx.inputs)
        return ctx.output.detach()

    @staticmethod
    def backward(ctx, dy):
        return *torch.autograd.grad(ctx.output, ctx.inputs, dy), None


class DoesMore(nn.Linear):
    def __init__(self, more, fused=False):
        super().__init__(WIDTH, WIDTH, bias=False)
        self.more, self.fused, self.calls = more, fused, 0

    def forward(self, x):
        def whole(x, weight):
            return self.more(x, lambda x: Product.apply(x, weight, {}), max(self.calls - 4, 0))

        self.calls += 1
        return Fused.apply(x, self.weight, whole) if self.fused else whole(x, self.weight)


MORE = {
    "residual": lambda x, product, _: x + product(x),
    "scaled residual": lambda x, product, _: 3 * (0.15 * x + product(x)),
    "activation": lambda x, product, _: 3 * F.gelu(product(x)),
    "activation first": lambda x, product, _: product(x.relu()),
    "dropout": lambda x, product, _: F.dropout(product(x), 0.3),
    "rotation": lambda x, product, _: product(x).roll(1, -1),
    "channel scales": lambda x, product, _: product(x * torch.linspace(0.1, 3, WIDTH)),
    "token shift": lambda x, product, _: product(x + x.roll(1, 0)),
}
SEEN_ONLY_IN_THE_GRAPH = {
    "cap first": lambda x, product, _: product((9 * x).tanh()),
    "gate that opens": lambda x, product, late: product(x) + min(late, 2) / 4 * x,
    "gate from zero": lambda x, product, late: min(late, 2) / 4 * product(x),
    "reversal": lambda x, product, _: product(2 * x.detach() - x),
}


def declared(layer, **options):
    fp8guard.declare_layer(layer, **options)
    return layer


@pytest.mark.parametrize("layer", [handwritten, InputsFirst])
def test_an_undeclared_layer_is_found_measured_and_left_as_it_is(attach, layer):
    plain = Job(layer)
    plain.train(None, 8)
    guard = attach(job := Job(layer))
    job.train(guard, 8)
    assert torch.equal(job.model.layer.weight, plain.model.layer.weight) and said(guard) == []
    assert all(0.01 < value < 0.1 for value in values(guard, "layer", *PRODUCTS))
    amax, kurtosis = values(guard, "layer", "amax", "kurtosis")
    assert 1 < amax < 5 and 2.5 < kurtosis < 4


def test_a_layer_whose_flag_is_off_is_no_fp8_layer(attach):
    assert [line["rule"] for line in said(attach(Job(lambda: InputsFirst(use_fp8=False))))] == [
        "no-fp8-layers"
    ]


@pytest.mark.parametrize(
    ("layer", "rule"),
    [
        (lambda: InputsFirst(**SATURATES), "gradient-wrong"),
        *((lambda scale=scale: handwritten(input_scale=scale), "output-wrong") for scale in (1e5, 2e3, 1e-3)),
    ],
)
def test_a_fixed_scale_that_never_fitted_only_alerts(attach, layer, rule):
    guard = attach(job := Job(layer))
    job.train(guard, 16)
    assert finding(guard, rule, "scale")


@pytest.mark.parametrize(
    ("name", "fused"),
    [*((name, False) for name in MORE | SEEN_ONLY_IN_THE_GRAPH), *((name, True) for name in MORE)],
)
def test_a_layer_that_rightly_does_more_than_its_product_is_no_fault(attach, name, fused):
    guard = attach(
        job := Job(lambda: DoesMore((MORE | SEEN_ONLY_IN_THE_GRAPH)[name], fused)), "extends: checks"
    )
    job.train(guard, 18)
    assert said(guard) == []


def test_nor_is_one_whose_declared_function_does_more(attach):
    job = Job(
        lambda: declared(DoesMore(MORE["residual"]), high_precision=lambda own, x: x + x @ own.weight.T)
    )
    guard = attach(job)
    job.train(guard, 14)
    assert said(guard) == []


@pytest.mark.parametrize("fault", [lambda y: y * torch.logspace(-1, 1, WIDTH), lambda y: 8 * y])
def test_an_output_that_was_never_right_is_named_if_the_backward_pass_is_the_products(attach, fault):
    """As when block scales are applied in the wrong layout, or an inverse scale is left out."""
    guard = attach(job := Job(lambda: handwritten(y=fault)))
    job.train(guard, 18)
    assert [(line["rule"], line["layers"]) for line in said(guard)] == [("output-wrong", ["layer"])]


def withholding():
    return handwritten(dx=lambda _: None)


def behind_a_norm(layer, **options):
    job = Job(layer)
    model = job.model
    model.norm = nn.LayerNorm(WIDTH, **options)
    model.forward = lambda x: (x := model.first(x)) + model.layer(model.norm(x))
    job.optimizer = torch.optim.AdamW(model.parameters())
    return job


@pytest.mark.parametrize("frozen", [False, True])
def test_a_backward_pass_whose_none_leaves_a_parameter_without_a_gradient_is_named(attach, frozen):
    guard = attach(job := behind_a_norm(lambda: withholding().requires_grad_(not frozen)))
    job.train(guard, 16)
    assert finding(guard, "gradient-wrong", "input's gradient is")


def tail_zeroed(gradient):
    return gradient.index_fill(0, torch.arange(len(gradient) - 3, len(gradient)), 0)


DROPPED = {
    "none": {"dx": lambda _: None},
    "tokens": {"dx": tail_zeroed},
    "rows": {"dw": tail_zeroed},
    "columns": {"dw": lambda dw: tail_zeroed(dw.T).T},
}


@pytest.mark.parametrize("name", DROPPED)
def test_a_layer_that_is_declared_a_linear_may_drop_no_part_of_a_gradient(attach, name):
    guard = attach(job := Job(lambda: declared(handwritten(**DROPPED[name]))))
    job.train(guard, 16)
    assert [line["rule"] for line in said(guard)] == ["gradient-wrong", "gradient-cast-broken"]


@pytest.mark.parametrize("name", DROPPED)
def test_an_undeclared_layer_may_stop_or_mask_a_gradient_on_purpose(attach, name):
    guard = attach(job := Job(lambda: handwritten(**DROPPED[name])))
    job.train(guard, 16)
    assert said(guard) == []


@pytest.mark.parametrize("asked", [False, True])
def test_a_gradient_that_nothing_needs_may_be_left_out(attach, asked):
    """Either the pass does not ask for the parameters below the layer, or they are not trained."""
    job = Job(lambda: declared(withholding()))
    own = list(job.model.layer.parameters())
    guard = attach(job if not asked else setattr(job, "optimizer", torch.optim.AdamW(own)) or job)
    for _ in range(16):
        (loss := job.loss()).backward(inputs=None if asked else own)
        guard.step(loss)
    assert not [line for line in said(guard) if "layer" in line["layers"]]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_declared_layer_with_a_broken_cast_moves_to_its_high_precision_path(attach, compiled):
    job = Job(lambda: declared(InputsFirst(**SATURATES), transposed=True))
    layer, x = job.model.layer, torch.randn(64, WIDTH)
    if compiled:
        job.model = torch.compile(job.model, backend="eager", fullgraph=True)
    guard = attach(job)
    job.train(guard, 24)
    assert list(guard.bf16_layers) == ["layer"]
    first = job.model.first(x)
    assert torch.allclose(job.model(x), first + first @ layer.weight, atol=1e-6)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x), InputsFirst.forward(layer, x))
    assert [line["rule"] for line in said(guard)] == ["gradient-wrong", "gradient-cast-broken"]
    assert "forward" not in vars(layer) and not layer._forward_hooks


def test_the_audit_finds_the_worst_of_a_declared_class():
    class Own(Handwritten):
        pass

    fp8guard.declare_layer(Own, lambda module, x: x @ module.weight.T)
    torch.manual_seed(0)
    model, x = nn.Sequential(*(Own(WIDTH, WIDTH, bias=False) for _ in range(3))), torch.randn(64, WIDTH)
    for at, layer in enumerate(model):
        layer.faults = SATURATES if at == 1 else {}
    worst, *others = fp8guard.audit(model, lambda: model(x).square().mean()).layers
    assert worst.name == "1" and worst.gradient > 0.9 and len(others) == 2


def test_a_wrong_declaration_is_refused():
    with pytest.raises(fp8guard.GuardError, match="Module or its class"):
        fp8guard.declare_layer("head")
    with pytest.raises(fp8guard.GuardError, match="must be a function"):
        fp8guard.declare_layer(handwritten(), "linear")


def test_a_broken_cast_is_also_left_behind_when_steps_are_judged_late(attach):
    with SimulatedDevice() as device:
        job = Job(lambda: declared(handwritten(**SATURATES)))
        device.place(job.model)
        job.optimizer = torch.optim.AdamW(job.model.parameters(), fused=True)
        job.loss = lambda: job.model(device.place(torch.randn(64, WIDTH))).square().mean()
        guard = attach(job, snapshot_every=0)
        job.train(guard, 3)
        device.take()
        job.train(guard, 4)
        assert device.take().count(WAIT) == 0
        job.train(guard, 12)
        assert [line["rule"] for line in said(guard)] == ["gradient-wrong", "gradient-cast-broken"]
