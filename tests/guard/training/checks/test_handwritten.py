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


class Activated(Handwritten):
    def forward(self, x):
        return 3 * F.gelu(Product.apply(x, self.weight, {}))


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
        (lambda: handwritten(input_scale=1e5), "output-wrong"),
    ],
)
def test_a_fixed_scale_that_never_fitted_only_alerts(attach, layer, rule):
    guard = attach(job := Job(layer))
    job.train(guard, 16)
    assert finding(guard, rule, "scale")


def test_a_multiplier_and_an_activation_inside_the_layer_are_no_fault(attach):
    guard = attach(job := Job(lambda: Activated(WIDTH, WIDTH, bias=False)))
    job.train(guard, 16)
    assert said(guard) == []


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
