"""TE's own modules, trained on the reference kernels."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from fp8guard.hooks import reference

pytestmark = [
    pytest.mark.skipif(not reference.install(), reason="Transformer Engine is compiled"),
    pytest.mark.filterwarnings("ignore:.*quantized"),
]

import transformer_engine.pytorch as te  # noqa: E402
from transformer_engine.common import recipe as recipes  # noqa: E402
from transformer_engine.pytorch.attention import rope  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODULES = {
    "Linear": lambda: te.Linear(128, 128),
    "LayerNormLinear": lambda: te.LayerNormLinear(128, 128, normalization="RMSNorm"),
    "LayerNormMLP": lambda: te.LayerNormMLP(128, 128, activation="swiglu"),
    "GroupedLinear": lambda: te.GroupedLinear(2, 128, 128),
    "TransformerLayer": lambda: te.TransformerLayer(
        128, 128, 2, fuse_qkv_params=True, hidden_dropout=0, attention_dropout=0
    ),
    "ops": lambda: te.ops.Sequential(te.ops.LayerNorm(128), te.ops.Linear(128, 128), te.ops.GELU()),
}
# The largest relative error of an output or gradient that the format explains.
RECIPES = {
    "DelayedScaling": 0.15,
    "Float8CurrentScaling": 0.15,
    "Float8BlockScaling": 0.1,
    "MXFP8BlockScaling": 0.1,
    "NVFP4BlockScaling": 0.4,
}


def autocast(recipe):
    if hasattr(te, "autocast"):
        return te.autocast(enabled=recipe is not None, recipe=recipe)
    return te.fp8_autocast(enabled=recipe is not None, fp8_recipe=recipe)


def randn(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def backward(module, recipe):
    """The output, the input's gradient and the matrices' gradients."""
    module.zero_grad()
    x = randn(32, 8, 128).requires_grad_()
    with autocast(recipe):
        y = module(x.flatten(0, 1), [128, 128]) if isinstance(module, te.GroupedLinear) else module(x)
    y.backward(randn(*y.shape, seed=2))
    return [y.detach(), x.grad, *(p.grad for p in module.parameters() if p.dim() == 2)]


def check_against_full_precision(kind, name):
    torch.manual_seed(0)
    module, recipe = MODULES[kind](), getattr(recipes, name)()
    exact = backward(module, None)
    backward(module, recipe)  # delayed scaling finds its scales
    errors = [(a - b).norm() / b.norm() for a, b in zip(backward(module, recipe), exact, strict=True)]
    assert 0.005 < max(errors) < RECIPES[name]


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("kind", MODULES)
def test_every_recipe_is_near_full_precision_but_really_rounds(kind, name):
    check_against_full_precision(kind, name)


@pytest.mark.te
@pytest.mark.parametrize("name", list(RECIPES)[:4])
def test_recipes_that_the_oldest_release_has(name):
    check_against_full_precision("LayerNormMLP", name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECIPES)
def test_reference_kernels_train_cuda_tensors(name):
    check_against_full_precision("LayerNormMLP", name)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("kind", ["Linear", "ops"])
def test_quantized_weights_learn(kind, name):
    torch.manual_seed(0)
    recipe = getattr(recipes, name)()
    with te.quantized_model_init(recipe=recipe):
        module = MODULES[kind]()
    assert any(isinstance(p, te.QuantizedTensor) for p in module.parameters())
    optimizer, x, losses = torch.optim.Adam(module.parameters(), lr=0.01), randn(128, 128), []
    for _ in range(8):
        with autocast(recipe):
            loss = F.mse_loss(module(x), x.relu())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.te
@pytest.mark.parametrize(("norm", "activation"), [("LayerNorm", "gelu"), ("RMSNorm", "swiglu")])
def test_norms_activations_and_gemms_equal_torch(norm, activation):
    module = te.LayerNormMLP(32, 64, normalization=norm, activation=activation, zero_centered_gamma=True)
    for parameter in module.parameters():
        parameter.data.copy_(randn(*parameter.shape, seed=parameter.numel()) / 4)
    x = randn(16, 32).requires_grad_()
    if norm == "LayerNorm":
        hidden = F.layer_norm(x, (32,), module.layer_norm_weight + 1, module.layer_norm_bias)
    else:
        hidden = F.rms_norm(x, (32,), module.layer_norm_weight + 1, eps=1e-5)
    hidden = F.linear(hidden, module.fc1_weight, module.fc1_bias)
    hidden = (
        F.gelu(hidden, approximate="tanh")
        if activation == "gelu"
        else F.silu(hidden[:, :64]) * hidden[:, 64:]
    )
    results = [
        (y, *torch.autograd.grad(y, [x, *module.parameters()], randn(16, 32, seed=2)))
        for y in (module(x), F.linear(hidden, module.fc2_weight, module.fc2_bias))
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.te
def test_delayed_scales_follow_the_history_as_in_the_cuda_kernel():
    module, recipe = te.Linear(32, 32), recipes.DelayedScaling(amax_history_len=4, margin=1)
    scales = []
    for peak in (8, 2, 0, 4, 1, 1, float("inf"), 100):
        with autocast(recipe):
            module(torch.full((16, 32), float(peak), device=DEVICE)).sum().backward()
        scales.append(224 / module.fp8_meta["scaling_fwd"].scale[0].item())
    # An amax of 0 does not age the history, and an Inf in it freezes the scale.
    assert scales == pytest.approx([8, 8, 8, 8, 8, 4, 4, 4])


@pytest.mark.te
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_repeats_dropout_and_fp8_exactly(reentrant):
    gradients = []
    for recompute in (False, True):
        torch.manual_seed(0)
        layer, x = te.TransformerLayer(32, 64, 2, hidden_dropout=0.5), randn(8, 2, 32).requires_grad_()
        with autocast(recipes.DelayedScaling()):
            y = te.checkpoint(layer, x, use_reentrant=reentrant) if recompute else layer(x)
        y.square().sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)


@pytest.mark.te
@pytest.mark.parametrize("amp", [False, True])
def test_te_follows_torch_autocast(amp):
    with torch.autocast(DEVICE, torch.bfloat16) if amp else contextlib.nullcontext():
        y = te.TransformerLayer(32, 64, 2).self_attention(randn(8, 2, 32))
    assert y[0].dtype == (torch.bfloat16 if amp else torch.float32)


@pytest.mark.te
@pytest.mark.parametrize("layout", ["sbhd", "bshd"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_fused_rotary_embedding_equals_tes_plain_one(layout, interleaved):
    x, angles = randn(6, 4, 2, 16).requires_grad_(), randn(8, 1, 1, 8)
    outputs = [
        rope.apply_rotary_pos_emb(x, angles, tensor_format=layout, interleaved=interleaved, fused=fused)
        for fused in (True, False)
    ]
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y, x, randn(*x.shape, seed=2))) for y in outputs])


def test_expert_padding_is_undone_by_unpadding():
    x = randn(8, 32).requires_grad_()
    padded, sizes = te.Fp8Padding(2, 16)(x, [3, 5])
    assert sizes == [16, 16] and torch.equal(padded[16:21], x[3:]) and not padded[3:16].any()
    y = te.Fp8Unpadding(2, 16)(padded, [3, 5])
    assert torch.equal(y, x) and torch.equal(torch.autograd.grad(y, x, x)[0], x)


def test_dropout_keeps_the_mean_and_masks_the_gradient():
    x = torch.ones(128, 128, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    y = te.ops.Dropout(0.75)(x)
    y.sum().backward()
    assert y.unique().tolist() == [0, 4] and torch.equal(x.grad, y)
    assert y.float().mean().item() == pytest.approx(1, abs=0.1)
