"""The MXFP8 and NVFP4 linears of torchao and torchtitan, dense and grouped."""

import copy
import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import fp8guard
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.storage import plain_parts
from fp8guard.hooks.torchao.sampler import PATCH
from tests.support import blackwell
from tests.support.blackwell import DENSE, DEVICE, GROUPED, WIDTH, layer_of
from tests.support.processes import run_ranks
from tests.support.readings import Seen
from tests.support.toys import differing, interventions

ROWS = 256


@pytest.fixture(autouse=True)
def _kernels():
    with blackwell.kernels_here():
        yield


def call(layer, x):
    if layer.weight.dim() == 2:
        return layer(x)
    return layer(x, torch.tensor([ROWS // 2, ROWS], dtype=torch.int32, device=x.device))


def exactly(layer, x):
    (weight,) = plain_parts(layer.weight).values()
    if weight.dim() == 2:
        return F.linear(x, weight)
    return torch.cat([F.linear(rows, own) for rows, own in zip(x.split(ROWS // 2), weight, strict=True)])


def tokens(seed=0, rows=ROWS):
    x = torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(1000 + seed))
    return x.to(DEVICE, torch.bfloat16).requires_grad_()


class Job:
    def __init__(self, name):
        torch.manual_seed(0)
        self.model = torch.nn.ModuleDict({"up": layer_of(name), "down": layer_of(name)})
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3)

    def loss(self, step):
        x = tokens(step)
        return (call(self.model.down, F.gelu(call(self.model.up, x))) - x.detach()).float().square().mean()

    def train(self, steps, guard=None):
        losses = []
        for step in steps:
            (loss := self.loss(step)).backward()
            losses.append(loss.item())
            if guard is None:
                self.optimizer.step()
                self.optimizer.zero_grad()
            else:
                guard.step(loss)
        return losses

    def weights(self):
        return {n + s: t.clone() for n, p in self.model.named_parameters() for s, t in plain_parts(p).items()}


@pytest.mark.parametrize("name", DENSE + GROUPED)
def test_a_run_is_left_alone_while_healthy_and_takes_every_action_after_that(tmp_path, name):
    plain = Job(name)
    expected = plain.train(range(6))
    job = Job(name)
    with fp8guard.attach(job.model, job.optimizer, run_dir=tmp_path) as guard:
        assert job.train(range(6), guard) == expected and interventions(tmp_path) == []
        assert differing(job.weights(), plain.weights()) == []
        guard.snapshot()
        first = job.train(range(2), guard)
        guard.rollback()
        assert differing(job.weights(), plain.weights()) == [] and job.train(range(2), guard) == first

        def outlier(module, args):
            """In a channel that the weight ignores, and under NVFP4 beyond the range of the block scales."""
            with torch.no_grad():
                next(iter(plain_parts(module.weight).values()))[..., ::16] = 0
            x = args[0].clone()
            x[:, ::16] = 1e8
            x[:, 16::32] = 0
            return x, *args[1:]

        job.model.up.register_forward_pre_hook(outlier)
        job.train(range(4), guard)
        assert guard.bf16_layers == ["up"]


@pytest.mark.parametrize("name", DENSE + GROUPED)
def test_signals_match_the_layers_real_error_and_a_switch_is_exact(watching, name):
    layer, x = layer_of(name), tokens()
    watch = watching(layer)
    twin, y = copy.deepcopy(layer), call(layer, x)
    y.backward(tokens(1).detach())
    seen, exact = Seen(watch), exactly(layer, x.detach())
    library, recipe = (
        ("torchtitan" if "titan" in name else "torchao"),
        ("nvfp4" if "fp4" in name else "mxfp8"),
    )
    assert (seen.numerics.recipe, seen.numerics.fp8_layers) == (f"{library} {recipe}", 1)
    assert seen.signals["format_bits"].tolist() == [4 if recipe == "nvfp4" else 8] * 3
    assert (seen("amax", "input"), seen("amax", "grad_output")) == (x.abs().max(), tokens(1).abs().max())
    predicted = math.hypot(seen("quantization_error", "input"), seen("quantization_error", "weight"))
    assert float((y.detach() - exact).norm() / exact.norm()) == pytest.approx(predicted, rel=0.1)

    quantized = layer.weight.grad.clone()
    layer.zero_grad()
    with watch.outside_fp8(["model"]):
        (switched := call(layer, x)).backward(tokens(1).detach())
        assert torch.equal(call(twin, x), y)
    torch.testing.assert_close(switched, exact)
    assert 0 < (layer.weight.grad - quantized).norm() / quantized.norm() < 0.25
    assert torch.equal(call(layer, x), y)


@pytest.mark.gpu
@pytest.mark.skipif(not blackwell.REAL, reason="needs a Blackwell GPU")
@pytest.mark.parametrize("name", DENSE + GROUPED)
def test_the_real_kernels(watching, tmp_path, name):
    test_a_run_is_left_alone_while_healthy_and_takes_every_action_after_that(tmp_path, name)
    test_signals_match_the_layers_real_error_and_a_switch_is_exact(watching, name)


def lost_and_error(x, cast):
    x, cast = x.float(), cast.float()
    return float(((cast == 0) & (x != 0)).sum() / (x != 0).sum()), float((cast - x).norm() / x.norm())


@pytest.mark.parametrize("mode", [*ScaleCalculationMode, "nvfp4"])
def test_signals_agree_with_torchaos_own_cast(watching, mode):
    """4,096 elements, so that the sample is the whole tensor."""
    x = (torch.randn(32, WIDTH) * torch.randn(32, WIDTH).mul(3).exp()).to(DEVICE, torch.bfloat16)
    if mode == "nvfp4":
        x = x.clamp(-30, 30)  # torchao's plain cast, unlike its kernels, has no subnormal block scales
        layer, whole = layer_of("ao-nvfp4"), F.pad(x, (0, 0, 0, 96))
        cast = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max()))
    else:
        layer, whole = layer_of("ao-mxfp8", scale_calculation_mode=mode), x
        cast = MXTensor.to_mx(x, torch.float8_e4m3fn, scaling_mode=mode)
    watch = watching(layer)
    with mock.patch("fp8guard.hooks.samples.ELEMENTS", whole.numel()):
        layer(whole)
    seen = Seen(watch)
    found = seen("underflow_fraction", "input"), seen("quantization_error", "input")
    assert found == pytest.approx(lost_and_error(x, cast.dequantize(torch.float32)), rel=0.01)


@pytest.mark.parametrize("name", GROUPED)
def test_rows_that_belong_to_no_expert_give_no_signal(watching, name):
    layer = layer_of(name)
    watch = watching(layer)
    readings = []
    for garbage in (0.0, math.inf):
        x, grad = (F.pad(tokens(seed).detach(), (0, 0, 0, 128), value=garbage) for seed in (0, 1))
        call(layer, x).backward(grad)
        readings.append(Seen(watch).signals)
    np.testing.assert_equal(*readings)


@pytest.mark.parametrize("name", ["ao-mxfp8", "ao-wrapped", "titan-mxfp8-grouped"])
def test_a_compiled_layer_is_switched_under_activation_checkpointing(watching, name):
    layer, x = layer_of(name), tokens()
    watch = watching(layer)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def compiled(x):
        return torch.utils.checkpoint.checkpoint(call, layer, x, use_reentrant=False)

    torch.testing.assert_close(compiled(x), call(layer, x))
    with watch.outside_fp8(["model"]):
        torch.testing.assert_close(compiled(x), exactly(layer, x))


def test_compiled_experts_with_wrapped_weights_refuse_a_switch(watching):
    layer = layer_of("ao-wrapped-grouped")
    watch = watching(layer)
    torch.compile(lambda x: call(layer, x), backend="eager", fullgraph=True)(tokens())
    assert Seen(watch).numerics.only_in_graphs
    assert "torch.compile" in watch.cannot_switch("model")


def test_what_cannot_be_switched_is_named_at_attach_and_closing_leaves_no_patch():
    model = torch.nn.ModuleList([layer_of("ao-wrapped", bias=True), *map(layer_of, DENSE + GROUPED)])
    model[2].process_group = object()
    kinds = {kind for layer in model for kind in (*type(layer).__mro__, type(layer.weight))}
    before, warnings = {kind: dict(vars(kind)) for kind in kinds}, []
    Fp8Layers(model, warnings.append).close()
    assert len(warnings) == 2 and "its bias" in warnings[0] and "tensor parallelism" in warnings[1]
    assert {kind: dict(vars(kind)) for kind in kinds} == before


def stock_model(family, flavor, *converters):
    blackwell.titan()
    from torchtitan.config import ParallelismConfig
    from torchtitan.config.transform import quantization

    flavors = pytest.importorskip(f"torchtitan.models.{family}.flavors")
    configs = [getattr(quantization, f"{name}Converter").Config(**options) for name, options in converters]
    with mock.patch.object(quantization, "has_cuda_capability", lambda *_: True), torch.device("meta"):
        options = {"parallelism": ParallelismConfig(), "seq_len": ROWS, "converters": configs}
        return flavors.build_model_config(flavor, **options).build()


def test_every_layer_that_torchtitans_converters_make_is_watched(watching):
    dense = ("MXFP8Linear", {"fqns": ["attention"]}), ("NVFP4Linear", {"fqns": ["feed_forward"]})
    for family, flavor, converters in [
        ("llama3", "debugmodel_mxfp8", dense),
        ("deepseek_v3", "debugmodel", [("MXFP8GroupedLinear", {})]),
        ("deepseek_v3", "debugmodel", [("NVFP4GroupedLinear", {})]),
    ]:
        model = stock_model(family, flavor, *converters)
        converted = [n for n, m in model.named_modules() if type(m).__name__.startswith(("MXFP8", "NVFP4"))]
        assert watching(model).layers == converted != []


@pytest.mark.parametrize("recipe", ["MXFP8", "NVFP4"])
def test_under_fsdp_and_remat_torchtitans_layers_are_sampled_and_switched_exactly(tmp_path, recipe):
    """FSDP hands these layers only a quantized weight."""
    import torch_remat

    (tmp_path / "rules.yaml").write_text(
        "rules: [{name: mine, when: step == 2 and amax > 0, tensors: weight, action: bf16, bf16: {steps: 3}}]"
    )
    blackwell.titan()

    def sharded(*converters):
        model = stock_model("llama3", "debugmodel_mxfp8", *converters).layers["0"].feed_forward
        model.to_empty(device="cpu")
        generator = torch.Generator().manual_seed(9)
        for module in model.modules():
            module._init_self_buffers()
            for parameter in module.parameters(recurse=False):
                parameter.detach().copy_(torch.randn(parameter.shape, generator=generator) / 16)
        model.configure_remat_regions(["*w2*"], [])
        model.forward = torch_remat.checkpoint(region_name="block", preserve_rng_state=False)(model.forward)
        policy = {"mesh": init_device_mesh("cpu", (2,)), "mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
        fully_shard(model, reshard_after_forward=not evaluates, **policy)
        return model, torch.optim.SGD(model.parameters(), lr=0.0)

    def backward(model, rank):
        x = torch.randn(128, 256, generator=torch.Generator().manual_seed(rank)).bfloat16().requires_grad_()
        (loss := model(x).float().square().mean()).backward()
        return loss, [x.grad, *(p.grad.to_local().clone() for p in model.parameters())]

    evaluates = recipe == "NVFP4"  # and so leaves the weights gathered

    def rank(number):
        exact, (model, optimizer) = backward(sharded()[0], number)[1], sharded((f"{recipe}Linear", {}))
        found, held = [], []
        with fp8guard.attach(
            model, optimizer, rules=tmp_path / "rules.yaml", run_dir=tmp_path / "run"
        ) as guard:
            for step in range(7):
                if step == 1:
                    with torch.no_grad():
                        model(torch.zeros(128, 256))
                with guard.bf16() if step == 1 else torch.enable_grad():
                    loss, gradients = backward(model, number)
                found.append(all(map(torch.equal, gradients, exact)))
                guard.step(loss)
                held += [probe.gathered for probe in PATCH.probes.values() if probe.gathered is not None]
        return found, len(held)

    assert run_ranks(2, rank) == [([False, True, False, True, True, True, False], 0)] * 2
    assert interventions(tmp_path / "run") == [(2, "mine", "bf16"), (5, "mine", "fp8")]
