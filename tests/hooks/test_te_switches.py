"""A TE layer outside FP8 or in a safer recipe, under the options that Megatron turns on."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import transformer_engine.pytorch as te
from transformer_engine.pytorch.module import base

from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.te import private
from tests.support.processes import run_ranks
from tests.support.readings import Seen
from tests.support.recipes import fp8_weights, te_recipe
from tests.support.toys import autocast

pytestmark = pytest.mark.te
newest = pytest.mark.skipif(private.version() < private.NEWEST, reason="needs the newest Transformer Engine")
KINDS = ["Linear", "LayerNormLinear", "LayerNormMLP", "GroupedLinear"]


def build(kind, width=128, **options):
    torch.manual_seed(0)
    if kind == "op":
        return te.ops.Linear(width, width, **options)
    if kind == "ops":
        return te.ops.Sequential(te.ops.LayerNorm(width), te.ops.Linear(width, width, **options))
    return getattr(te, kind)(*[2] * (kind == "GroupedLinear"), width, width, **options)


def run(layer, recipe, rows=256, dtype=torch.float32, call=lambda layer, *args: layer(*args)):
    """The output and the gradients of one pass, in high precision if `recipe` is None."""
    x = torch.randn(rows, 128, generator=torch.Generator().manual_seed(1)).to(dtype).requires_grad_()
    splits = [[rows // 2] * 2] if isinstance(layer, te.GroupedLinear) else []
    layer.zero_grad()
    with autocast(recipe, enabled=recipe is not None):
        y = call(layer, x, *splits)
    y.float().square().sum().backward()
    return [y, x.grad, *(p.grad for p in layer.parameters() if p.grad is not None)]


def same(first, second):
    return len(first) == len(second) and all(map(torch.equal, first, second))


def accumulate_as_megatron_does(layer):
    def add(parameter):
        if not parameter.grad_added_to_main_grad:
            parameter.main_grad += parameter.grad
        parameter.grad = None
        ready.append(parameter)

    ready = []
    for parameter in layer.parameters():
        if parameter.dim() == 2:
            parameter.main_grad, parameter.grad_added_to_main_grad = torch.zeros(parameter.shape), False
            parameter.register_post_accumulate_grad_hook(add)
    return ready


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["delayed", "current", "block", "mxfp8"])
def test_fp8_weights_outside_fp8_add_their_exact_gradient_to_main_grad_once(watching, kind, name):
    recipe = te_recipe(name)
    options = {"bias": False, "fuse_wgrad_accumulation": True, "params_dtype": torch.bfloat16}
    with fp8_weights(recipe):
        layer = build(kind, **options)
    plain = build(kind, **options)
    with torch.no_grad():
        for stored, weight in zip(layer.parameters(), plain.parameters(), strict=True):
            weight.copy_(stored.dequantize() if stored.dim() == 2 else stored)
    ready, expected = accumulate_as_megatron_does(layer), accumulate_as_megatron_does(plain)
    watch = watching(layer, lambda _: None)
    assert watch.cannot_switch("model") is None
    with watch.outside_fp8(["model"]):
        for _ in range(2):
            assert same(run(layer, recipe, dtype=torch.bfloat16), run(plain, None, dtype=torch.bfloat16))
    assert expected[0].main_grad.any() and len(ready) == len(expected)
    assert same(*([p.main_grad for p in each.parameters() if p.dim() == 2] for each in (layer, plain)))
    assert not same(run(layer, recipe, dtype=torch.bfloat16), run(plain, None, dtype=torch.bfloat16))


@newest
def test_an_op_with_an_fp8_weight_adds_to_main_grad_outside_fp8(watching):
    with fp8_weights(te_recipe("current")):
        op = build("op", bias=False, accumulate_into_main_grad=True)
    accumulate_as_megatron_does(op)
    with watching(op, lambda _: None).outside_fp8(["model"]):
        y, _ = run(op, te_recipe("current"))
    x = torch.randn(256, 128, generator=torch.Generator().manual_seed(1))
    torch.testing.assert_close(op.weight.main_grad, 2 * y.T @ x)


@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_that_could_not_reach_an_fp8_weight_is_refused_at_attach(watching, fused):
    with fp8_weights(te_recipe("current")):
        layer = build("Linear", fuse_wgrad_accumulation=fused, delay_wgrad_compute=not fused)
    if fused:
        layer.weight.__fsdp_param__ = True
    warnings = []
    assert ("Megatron's FSDP" if fused else "delayed") in watching(layer, warnings.append).cannot_switch(
        "model"
    )
    assert any("cannot switch 1 of 1 layers, and will escalate" in warning for warning in warnings)


@contextlib.contextmanager
def userbuffers(*modes):
    """Stand-ins, which are looked up by TE's own code. Using one raises LookupError."""
    names = [
        f"{layer}_{way}" for layer in ("qkv", "proj", "fc1", "fc2") for way in ("fprop", "dgrad", "wgrad")
    ]
    used = mock.Mock(**{"is_fp8_ubuf.side_effect": LookupError("overlapped")})
    buffers = {(name, base.UserBufferQuantizationMode[mode]): used for name in names for mode in modes}
    with mock.patch.multiple(base, _ub_initialized=True, _ub_communicators=buffers):
        yield


def overlapped(kind):
    """With the options that its constructor sets under sequence parallelism, on a group of one."""
    layer = build(kind)
    options = [name for name in vars(layer) if name.startswith(("ub_overlap_", "ub_bulk_"))]
    vars(layer).update(dict.fromkeys(options, True), ub_name="proj")
    return layer


@newest
@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_switched_layer_gives_up_overlap_that_is_set_up_for_fp8_alone(watching, kind):
    layer, recipe = overlapped(kind), te_recipe("current")
    watch = watching(layer)
    with userbuffers("FP8"):
        with watch.outside_fp8(["model"]):
            assert same(run(layer, recipe), run(build(kind), None))
        watch.set_recipe("model", "block")
        assert same(run(layer, recipe), run(build(kind), te_recipe("block")))
        watch.set_recipe("model", None)
        with pytest.raises(LookupError, match="overlapped"):
            run(layer, recipe)
    with (
        userbuffers("FP8", "NONE"),
        watch.outside_fp8(["model"]),
        pytest.raises(LookupError, match="overlapped"),
    ):
        run(layer, recipe)


@newest
def test_sequence_parallel_peers_without_overlap_give_the_whole_layers_result():
    def rank(number):
        torch.manual_seed(0)
        x, up, down = torch.randn(256, 128), torch.randn(256, 128) / 8, torch.randn(128, 256) / 8
        options = {"bias": False, "tp_group": torch.distributed.group.WORLD, "sequence_parallel": True}
        options |= {"ub_overlap_ag": True, "ub_overlap_rs": True}
        ops_options = {
            "tensor_parallel_group": options["tp_group"],
            "tensor_parallel_mode": "row",
            "sequence_parallel": True,
        }
        with userbuffers("FP8"):
            first = te.Linear(128, 256, parallel_mode="column", ub_name="fc1", **options)
            second = te.Linear(256, 128, parallel_mode="row", ub_name="fc2", **options)
            op = te.ops.BasicLinear(256, 128, userbuffers_options={"comm_name": "fc2"}, **ops_options)
            model = torch.nn.ModuleList([first, second, te.ops.Sequential(op)])
            with torch.no_grad():
                for layer, weight in (
                    (first, up.chunk(2)),
                    (second, down.chunk(2, 1)),
                    (op, down.chunk(2, 1)),
                ):
                    layer.weight.copy_(weight[number])
            watch, own = Fp8Layers(model, print), x.chunk(2)[number].requires_grad_()
            with watch.outside_fp8(watch.layers), autocast(te_recipe("current")):
                results = [last(first(own)) for last in model[1:]]
            sum(results).sum().backward()
        for result in results:
            torch.testing.assert_close(result, (x @ up.T @ down.T).chunk(2)[number], rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(own.grad, 2 * torch.ones(128, 128) @ down @ up, rtol=1e-4, atol=1e-4)
        return first.ub_overlap_ag_fprop and second.ub_overlap_rs_fprop

    assert run_ranks(2, rank) == [True, True]


@pytest.mark.parametrize(
    "kind", [*KINDS, pytest.param("op", marks=newest), pytest.param("ops", marks=newest)]
)
@pytest.mark.parametrize(("own", "safer"), [("nvfp4", "mxfp8"), ("delayed", "block"), ("current", "mxfp8")])
def test_a_moved_layer_computes_as_one_built_for_that_recipe_and_returns_as_it_left(
    watching, kind, own, safer
):
    layer, twin, recipe = build(kind), build(kind), te_recipe(own)
    watch = watching(layer)
    (name,) = watch.layers
    run(layer, recipe)
    assert watch.safer_recipes(name)[safer] is None
    scales = {key: tensor.clone() for key, tensor in watch.state().items() if key.endswith(".scale")}
    Seen(watch)
    watch.set_recipe(name, safer)
    assert same(run(layer, recipe), run(build(kind), te_recipe(safer)))
    seen = Seen(watch)
    part = watch.tensors[0][2]
    sizes = [seen("block_size", operand, name, part) for operand in ("input", "grad_output")]
    assert (
        sizes == [{"mxfp8": 32, "block": 128}[safer]] * 2 and seen("format_bits", "weight", name, part) == 8
    )
    assert seen.numerics.fp8_layers == 1 and seen.numerics.hooks_fired and not seen.numerics.scales_frozen
    assert same(run(layer, None), run(twin, None))  # an evaluation in high precision stays there
    with watch.outside_fp8([name]):
        assert same(run(layer, recipe), run(twin, None))
    assert same(run(layer, recipe), run(build(kind), te_recipe(safer)))
    watch.set_recipe(name, None)
    assert all(torch.equal(watch.state()[key], scale) for key, scale in scales.items())
    run(twin, recipe)
    for _ in range(2):  # and its scales are updated again
        torch.manual_seed(2)
        returned = run(layer, recipe)
        torch.manual_seed(2)
        assert same(returned, run(twin, recipe))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["Linear", pytest.param("op", marks=newest)])
@pytest.mark.parametrize("to", ["block", None])
def test_the_other_layers_scales_are_updated_once_a_step_also_under_recompute(watching, kind, to, reentrant):
    model = torch.nn.Sequential(build(kind), build("Linear"))
    watch, recipe = watching(model), te_recipe("delayed", amax_history_len=8)
    watch.set_recipe("0", to) if to else watch.set_precision("0", fp8=False)
    for _ in range(3):
        run(model, recipe, call=lambda model, x: te.checkpoint(model, x, use_reentrant=reentrant))
    history = private.delayed(model[1], private.BACKWARD).history[:, 0]
    assert (history > 0).tolist() == [False] * 5 + [True] * 3


def test_a_layer_lists_only_the_recipes_that_are_safer_and_says_what_prevents_them(watching):
    def choices(layer, name, width=128):
        watch = watching(layer, lambda _: None)
        with autocast(te_recipe(name)):
            layer(torch.randn(128, width))
        return watch.safer_recipes("model")

    assert choices(build("Linear"), "delayed") == {"block": None, "mxfp8": None, "current": None}
    assert choices(build("Linear"), "mxfp8") == {}
    assert "multiples of 32" in choices(build("Linear", 48), "current", 48)["mxfp8"]
    with fp8_weights(te_recipe("current")):
        stored = build("Linear")
    assert "stored in the format" in choices(stored, "current")["block"]
    with mock.patch.object(private._manager, "is_mxfp8_available", return_value=(False, "Needs 10.0.")):
        assert choices(build("Linear"), "current")["mxfp8"] == "mxfp8 cannot run here: Needs 10.0"


@pytest.mark.parametrize("kind", ["Linear", "GroupedLinear"])
def test_rows_that_mxfp8_cannot_divide_run_in_high_precision(watching, kind):
    layer, warnings, recipe = build(kind), [], te_recipe("current")
    watching(layer, warnings.append).set_recipe("model", "mxfp8")
    rows = 96 if kind == "GroupedLinear" else 48
    for _ in range(2):
        assert same(run(layer, recipe), run(build(kind), te_recipe("mxfp8")))
        assert same(run(layer, recipe, rows), run(build(kind), None, rows))
    assert "run in high precision" in warnings[0]


def test_a_move_that_a_resumed_runs_gpu_cannot_follow_runs_in_high_precision(watching):
    layer, warnings = build("Linear"), []
    with mock.patch.object(private._manager, "is_mxfp8_available", return_value=(False, "Needs 10.0.")):
        watching(layer, warnings.append).set_recipe("model", "mxfp8")
    assert same(run(layer, te_recipe("current")), run(build("Linear"), None)) and "Needs 10.0" in warnings[0]


@newest
def test_a_backward_pass_in_high_precision_stays_there_and_a_copy_is_not_moved(watching):
    layer, override = build("Linear"), {"backward_override": "high_precision"}
    watching(layer).set_recipe("model", "mxfp8")
    twin, recipe = copy.deepcopy(layer), te_recipe("nvfp4", **override)
    assert same(run(layer, recipe), run(build("Linear"), te_recipe("mxfp8", **override)))
    assert same(run(twin, recipe), run(build("Linear"), recipe))


def test_a_layer_that_sets_its_own_autocast_is_reported(watching):
    class Fixed(te.Linear):
        def forward(self, x):
            with autocast(te_recipe("current")):
                return super().forward(x)

    layer, warnings = Fixed(128, 128), []
    watch = watching(layer, warnings.append)
    watch.set_recipe("model", "block")
    run(layer, te_recipe("current"))
    assert Seen(watch).numerics.layers_bypassed and watch.cannot_switch("model")
