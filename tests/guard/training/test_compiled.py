"""Compiled and captured models."""

import pytest
import torch
import transformer_engine.pytorch as te
from torch._dynamo.testing import CompileCounterWithBackend
from torchao.float8.float8_linear import Float8Linear

from fp8guard.hooks.layers import Fp8Layers
from tests.support.readings import Seen
from tests.support.recipes import Stack, converted, plant_outlier, te_recipe, toy_of
from tests.support.toys import Toy, differing, interventions, journal

SWITCH_ALL = "rules:\n  - {name: mine, when: step == 3, action: bf16}\n"


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


@pytest.mark.parametrize("wrapper_given", [True, False])
def test_the_search_for_a_cause_compiles_nothing(attach, wrapper_given):
    toy, counter = toy_of("tensorwise", depth=1), CompileCounterWithBackend("eager")
    plant_outlier(toy.model.blocks[0].up, 1e9)
    compiled = torch.compile(toy.model, backend=counter, fullgraph=True)
    toy.model = compiled if wrapper_given else toy.model
    guard = attach(toy, "rules: [{name: mine, when: underflow_fraction > 0.9 and step == 2, action: skip}]")
    toy.model = compiled
    assert toy.guarded(guard, 3, replay=True)[-1].cause == "precision" and counter.frame_count == 1


def test_ten_compiled_blocks_share_one_graph_and_a_switch_adds_one(attach, run_dir):
    toy, counter = toy_of("tensorwise", depth=10), CompileCounterWithBackend("eager")
    toy.model.blocks.register_forward_pre_hook(lambda _, args: (args[0].requires_grad_(),))
    for block in toy.model.blocks:
        block.forward = torch.compile(block.forward, backend=counter, fullgraph=True)
    guard = attach(toy, "extends: default\nrules: [{name: later, when: step == 11, action: fp8}]")
    scale = torch.ones(32)
    toy.model.blocks[6].register_forward_pre_hook(lambda _, args: (args[0] * scale,))
    toy.model.blocks[6].register_forward_hook(lambda _, args, y: y / scale)
    toy.guarded(guard, 2)
    assert counter.frame_count == 1
    toy.model.blocks[6].up.weight.data[:, 0] = 0
    toy.model.blocks[6].up.weight.register_hook(torch.zeros_like)
    toy.optimizer.state.pop(toy.model.blocks[6].up.weight)
    scale[0] = 1e7
    toy.guarded(guard, 11)
    assert interventions(run_dir)[:2] == [(8, "underflow", "bf16"), (11, "later", "fp8")]
    assert guard.bf16_layers == [] and counter.frame_count == 2


def test_a_whole_model_survives_more_switches_than_the_compilers_limit():
    model = converted(torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)))
    counter, x, forward = CompileCounterWithBackend("eager"), torch.randn(16, 16), Float8Linear.forward
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    torch._dynamo.config.recompile_limit, limit = 2, torch._dynamo.config.recompile_limit
    try:
        in_fp8 = compiled(x)  # before attach
        watch = Fp8Layers(compiled, pytest.fail)
        compiled(x).sum().backward()
        assert Seen(watch).numerics.fp8_layers == 2 and counter.frame_count == 1
        for layer in watch.layers:
            watch.set_precision(layer, fp8=False)
            y = compiled(x)
        assert torch.equal(y, torch.nn.Linear.forward(model[1], torch.nn.Linear.forward(model[0], x)))
        assert Seen(watch).numerics.hooks_fired and counter.frame_count == 3
        watch.set_precision("1", fp8=True)
        compiled(x)
        with watch.rerun(as_used=True), watch.outside_fp8([]):
            watch.set_precision("0", fp8=True)
            watch.set_precision("1", fp8=False)
            assert not torch.equal(compiled(x), y)
        assert counter.frame_count == 3
        watch.close()
        assert torch._dynamo.config.recompile_limit == 2 and Float8Linear.forward is forward
        assert torch.equal(compiled(x), in_fp8)
    finally:
        torch._dynamo.config.recompile_limit = limit


def test_te_modules_between_graphs_are_sampled_and_switched_without_a_compile_per_step(attach, run_dir):
    toy = Toy(recipe=te_recipe("current"), model=lambda: Stack(te.LayerNormLinear))
    counter = CompileCounterWithBackend("eager")
    guard = attach(toy, SWITCH_ALL + "  - {name: seen, when: amax > 0 and step == 2, action: alert}")
    inner, toy.model = toy.model, torch.compile(toy.model, backend=counter)
    toy.guarded(guard, 1)
    graphs = counter.frame_count
    assert toy.guarded(guard, 3)[-1].signals["fp8_layers"] == 4 and counter.frame_count == graphs
    assert toy.guarded(guard, 1)[-1].signals["fp8_layers"] == 0 and not inner.blocks[0].up.fp8
    assert interventions(run_dir) == [(2, "seen", "alert"), (3, "mine", "bf16")]


class Traceable(te.Linear):
    def forward(self, x):
        return x @ self.weight.T


def test_a_te_module_inside_a_graph_costs_no_break_and_is_not_switched(attach, run_dir):
    toy = Toy(recipe=te_recipe("current"), model=lambda: Stack(Traceable, 3))
    toy.model.blocks[0].up = te.Linear(32, 64)
    counter = CompileCounterWithBackend("eager")
    guard = attach(toy, SWITCH_ALL)
    for block in toy.model.blocks[1:]:
        block.compile(backend=counter, fullgraph=True)
    toy.guarded(guard, 2)
    graphs = counter.frame_count
    toy.guarded(guard, 4)
    assert guard.bf16_layers == ["blocks.0.up", "blocks.0.down"] and counter.frame_count == graphs


def take_over(module):
    """What torch's and TE's `make_graphed_callables` leave behind, less the graph."""

    def make_graphed_forward(forward):
        def new_fwd(*args):
            return forward(*args)

        return new_fwd

    module.forward = make_graphed_forward(module.forward)


@pytest.mark.parametrize("name", ["current", "tensorwise"])
def test_a_graphed_module_is_named_at_attach_and_its_switch_escalates(attach, run_dir, capsys, name):
    toy = toy_of(name)
    take_over(toy.model.blocks[0])
    rule = "{name: mine, when: step == 1, action: bf16, escalate: {after: 9, within: 99, to: skip}}"
    guard = attach(toy, f"rules: [{rule}]")
    assert (
        "cannot switch 2 of 4 layers, and will escalate: it runs from a CUDA graph" in capsys.readouterr().err
    )
    take_over(toy.model.blocks[1])
    toy.guarded(guard, 2)
    assert interventions(run_dir) == [(1, "mine", "skip")]
    assert "cannot bf16: it runs from a CUDA graph" in journal(run_dir)[-1]["message"]


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [None, "default", "reduce-overhead"])
@pytest.mark.parametrize("name", ["tensorwise", "rowwise"])
def test_real_torchao_fp8_on_cuda(attach, run_dir, name, compiled):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8 GEMM")
    check_torchao(attach, run_dir, name, compiled, "cuda")


def check_torchao(attach, run_dir, name, compiled, device):
    def start():
        toy = Toy(model=lambda: converted(Stack().to(device, torch.bfloat16), name, emulate=device == "cpu"))
        toy.model.register_forward_pre_hook(lambda _, args: (args[0].bfloat16(),))
        toy.model.register_forward_hook(lambda _, args, logits: logits.float())
        if compiled:
            for block in toy.model.blocks:
                block.compile(fullgraph=True, mode=compiled)
            toy.model.register_forward_pre_hook(lambda *_: torch.compiler.cudagraph_mark_step_begin())
        return toy

    plain = start()
    plain.plain(12)
    toy = start()
    guard = attach(toy)
    toy.guarded(guard, 12)
    assert differing(toy.learned(), plain.learned()) == [] and interventions(run_dir) == []
    guard.snapshot()
    first = [decision.signals["loss"] for decision in toy.guarded(guard, 3)]
    guard.rollback()
    toy.step -= 3
    assert [decision.signals["loss"] for decision in toy.guarded(guard, 3)] == first
    plant_outlier(toy.model.blocks[1].up, 1e7)
    torch._dynamo.reset_code_caches()  # a graph ignores a new hook
    toy.guarded(guard, 4)
    assert guard.bf16_layers == ["blocks.1.up"]


def test_the_gpu_check_passes_in_emulation(attach, run_dir):
    check_torchao(attach, run_dir, "rowwise", compiled=None, device="cpu")


@pytest.mark.gpu
def test_a_real_cuda_graph_is_recognised():
    model = converted(Stack().cuda())
    torch.cuda.make_graphed_callables(model.blocks[0], (torch.randn(64, 32, device="cuda"),))
    warnings = []
    Fp8Layers(model, warnings.append).close()
    assert len(warnings) == 1 and "2 of 4 layers" in warnings[0]
