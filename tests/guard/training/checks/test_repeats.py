"""A repeat leaves no trace, takes bounded memory, and keeps the ranks together."""

import collections
import gc
import types

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.attention import flex_attention as flex

import fp8guard
from fp8guard.record import RunReader
from fp8guard.training.measure.checks import calls, flex_attention
from fp8guard.training.measure.checks.calls import Call
from tests.support import attention
from tests.support.late import as_if_on_a_gpu
from tests.support.learners import adamw, measured, said
from tests.support.processes import run_ranks
from tests.support.recipes import converted


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


class _Accumulating(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        if ctx.weight.grad is None:
            ctx.weight.grad = torch.zeros_like(ctx.weight)
        ctx.weight.grad += gradient
        return gradient, None


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.generator = nn.Parameter(torch.ones(4)), torch.Generator()
        self.count, self.history, self.by_size = torch.zeros(()), collections.deque(), collections.Counter()

    def forward(self, x):
        self.count += 1
        self.history.append(len(x))
        self.by_size[len(x)] += 1
        return _Accumulating.apply(x + torch.rand(4, generator=self.generator), self.weight).sum()

    def state(self):
        tensors = (self.count, self.weight.grad, self.generator.get_state())
        return [each.tolist() for each in tensors], list(self.history), dict(self.by_size)


def test_a_modules_own_generator_counters_and_gradients_are_as_before():
    module, x = Stateful(), torch.ones(4)
    module(x).backward()
    before, gradient = module.state(), module.weight.grad
    Call.of(module, module.forward, (x,), {}, whole=True).repeat([module.weight])
    assert module.state() == before and module.weight.grad is gradient


def test_hugging_faces_layers_still_recompute_their_activations():
    model, passes = attention.llama(), []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: passes.append(1))
    tokens = attention.tokens(0)[:, 1:]
    call = Call.of(model, model.forward, (tokens,), {"labels": tokens}, whole=True)
    call.repeat([model.model.embed_tokens.weight])
    assert len(passes) == 2


def test_flex_attention_forms_a_few_rows_of_logits_at_a_time(monkeypatch):
    x, documents = torch.randn(1, 2, 32, 16, requires_grad=True), torch.arange(32) // 10
    allowed = (documents[:, None] == documents).tril()
    mask = flex.create_block_mask(lambda _, __, row, column: allowed[row, column], 1, 1, 32, 32, "cpu")
    rows, gradients, whole = [], [], flex.flex_attention_hop
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # it refuses gradients on a CPU
    monkeypatch.setattr(flex, "flex_attention_hop", lambda q, *a: rows.append(q.shape[2]) or whole(q, *a))
    monkeypatch.setattr(flex_attention, "_MOST_LOGITS", 2 * 32 * 20)
    (expected,) = torch.autograd.grad(attention.attend(x, x, x, allowed).square().sum(), x)

    def loss():
        return torch.compile(flex.flex_attention)(x, x, x, block_mask=mask).square().sum()

    x.register_hook(gradients.append)
    Call.of(nn.Identity(), loss, (), {}, whole=True).repeat([x])
    assert rows == [20, 12]
    torch.testing.assert_close(gradients, [expected], atol=1e-4, rtol=1e-4)


def compiled_stack(depth):
    model = converted(nn.Sequential(*(nn.Sequential(nn.Linear(16, 16)) for _ in range(depth))))
    for block in model:
        block.compile(backend="eager")
    return types.SimpleNamespace(model=model, optimizer=adamw(model.parameters()))


def train(guard, model, steps):
    for _ in range(steps):
        (loss := model(torch.randn(16, 16, requires_grad=True)).square().mean()).backward()
        guard.step(loss)


def test_a_look_at_all_blocks_holds_a_few_inputs_at_a_time_and_none_between_steps(attach, monkeypatch):
    job, copies, copy = compiled_stack(20), torch.utils.weak.WeakIdKeyDictionary(), calls._copy

    def counted(*args):
        copies[kept := copy(*args)] = None
        held.append(len(copies))
        return kept

    held = []
    monkeypatch.setattr(calls, "_copy", counted)
    guard = attach(job, mode="observe")
    for _ in range(4):
        train(guard, job.model, 1)
        assert not copies
    assert max(held) <= 20 and len(measured(guard, "amax")) == 20


def test_a_gradient_that_cannot_be_kept_does_not_end_the_backward_pass(attach, monkeypatch, capsys):
    job, copy = compiled_stack(1), calls._copy

    def only_forward(*args):
        if torch._C._current_graph_task_id() != -1:
            raise torch.OutOfMemoryError("no room")
        return copy(*args)

    monkeypatch.setattr(calls, "_copy", only_forward)
    train(attach(job, mode="observe"), job.model, 2)
    assert "no room" in capsys.readouterr().err


@pytest.mark.parametrize(("older", "trains"), [(False, True), (True, True), (False, False)])
def test_the_heap_is_searched_for_a_wrapper_only_if_it_was_compiled_before_attach(
    attach, monkeypatch, older, trains
):
    model, searches, objects = converted(nn.Sequential(nn.Linear(16, 16))), [], gc.get_objects
    wrapper = torch.compile(model, backend="eager")
    if older:
        wrapper(torch.randn(16, 16, requires_grad=True))
    guard = attach(types.SimpleNamespace(model=model, optimizer=adamw(model.parameters())), mode="observe")
    monkeypatch.setattr(gc, "get_objects", lambda: searches.append(1) or objects())
    if not trains:  # a wrapper that only evaluates hides nothing
        torch.no_grad()(wrapper)(torch.randn(16, 16))
    train(guard, wrapper if trains else model, 8)
    assert len(searches) == older and list(measured(guard, "layer_output_error")) == ["0"]


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = converted(nn.ModuleList(nn.Linear(16, 16) for _ in range(2)))

    def forward(self, x):
        own = self.experts[torch.distributed.get_rank()](x)
        return own + sum(0 * each.sum() for each in self.parameters())


def test_ranks_stay_together_where_their_calls_differ(tmp_path):
    def on_rank(rank):
        mesh, model = init_device_mesh("cpu", (2,)), Routed()
        for expert in model.experts:
            expert.forward = torch.compile(expert.forward, backend="eager")
        fully_shard(model, mesh=mesh)
        with fp8guard.attach(model, adamw(model.parameters()), run_dir=tmp_path / "experts") as guard:
            train(guard, model, 3)

        # Cut to a few tokens, the second rank's batch would fail between two of FSDP's all-gathers.
        model = attention.own(depth=2)
        model.head = converted(nn.Sequential(model.head))
        for part in (*model.layers, model):
            fully_shard(part, mesh=mesh)
        model.forward = torch.compiler.disable(model.forward)
        model.forward = torch.compile(lambda tokens, inner=model.forward: inner(tokens), backend="eager")
        model.layers[0].register_forward_hook(lambda _, __, y: y + torch.zeros(4 + 76 * rank, 1, 1))
        with fp8guard.attach(model, adamw(model.parameters()), run_dir=tmp_path / "outer") as guard:
            for step in range(3):
                (loss := attention.loss_of(model, step, 4 + 76 * rank)).backward()
                guard.step(loss)
        return guard.bf16_layers

    assert run_ranks(2, on_rank, group_timeout=20) == [[], []]
    assert (RunReader(tmp_path / "outer").tensor_series("amax").values > 0).any()


def test_ranks_that_judge_late_come_back_to_a_suspect_before_its_next_turn(run_dir):
    rules = "rules: [{name: large, when: amax > 1000, for: 3, action: alert}]"

    def on_rank(rank):
        job, size = compiled_stack(4), torch.ones(())
        job.model[0].register_forward_pre_hook(lambda _, args: (args[0] * size,))
        job.model[0].register_forward_hook(lambda _, __, y: y / size)
        options = {"run_dir": run_dir, "rules": rules_file, "mode": "observe", "sample_every": 8}
        with as_if_on_a_gpu(), fp8guard.attach(job.model, job.optimizer, **options) as guard:
            train(guard, job.model, 8)
            size.fill_(1 + 1e4 * rank)
            train(guard, job.model, 22)  # the block's turns are at steps 16 and 32
        return {line["rule"] for line in said(guard)}

    (rules_file := run_dir.with_suffix(".yaml")).write_text(rules)
    assert run_ranks(2, on_rank)[0] == {"large"}
