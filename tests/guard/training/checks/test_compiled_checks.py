"""The checks see inside compiled and graphed models, whose graphs and results they leave as they are."""

import pytest
import torch
import transformer_engine.pytorch as te
from torch import nn
from torch._dynamo.testing import CompileCounter

from tests.support import attention
from tests.support.learners import Learner, Mixture, adamw, measured, said
from tests.support.recipes import converted, te_recipe
from tests.support.toys import WIDTH, differing

QUERIES = [f"layers.{at}.mixer.into.0" for at in range(2)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def whole(model, **how):
    return (compiled := torch.compile(model, **how)), compiled


def unseen_wrapper(model, **how):
    return model, torch.compile(model, **how)


def method(model, **how):
    model.compile(**how)
    return model, model


def blocks(model, **how):
    for layer in model.layers:
        layer.compile(**how)
    return model, model


def wrapped_blocks(model, **how):
    model.layers = nn.ModuleList(torch.compile(layer, **how) for layer in model.layers)
    return model, model


def graphed_blocks(model, **_):
    """Like a CUDA graph's replay, a call runs no Python of the modules inside, and so none of their hooks."""

    def make_graphed_forward(layer):
        traced = torch.jit.trace(layer, torch.randn(4, attention.LENGTH, attention.WIDTH), check_trace=False)
        return lambda x: traced(x)

    for layer in model.layers:
        layer.forward = make_graphed_forward(layer)
    return model, model


class Job:
    def __init__(self, prepare, rows=4):
        torch.manual_seed(0)
        self.plain, self.counter, self.rows = attention.own(depth=2), CompileCounter(), rows
        self.model, self.called = prepare(self.plain, backend=self.counter, fullgraph=True)
        self.optimizer = adamw(self.plain.parameters())

    def train(self, guard, steps):
        for step in range(steps):
            (loss := attention.loss_of(self.called, step, self.rows)).backward()
            if guard:
                guard.step(loss)
            else:
                self.optimizer.step()
                self.optimizer.zero_grad()
        return dict(self.plain.named_parameters()) | {"rng": torch.get_rng_state()}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("prepare", [whole, unseen_wrapper, method, blocks, wrapped_blocks, graphed_blocks])
def test_logits_are_sampled_with_the_same_graphs_and_the_same_bits(attach, prepare):
    unguarded = Job(prepare)
    expected = unguarded.train(None, 14)
    torch._dynamo.reset()
    job = Job(prepare)
    guard = attach(job, expect_fp8=False, clip_grad_norm=None)
    assert differing(job.train(guard, 14), expected) == [] and said(guard) == []
    assert vars(job.counter) == vars(unguarded.counter)
    assert list(measured(guard, "layer_attention_logit")) == QUERIES
    checked = any(layer.startswith("layers") for layer in measured(guard, "layer_output_error"))
    assert checked == (prepare is not graphed_blocks)


def test_a_large_batch_is_cut_to_a_few_sequences_whose_logits_are_the_true_ones(attach):
    job, rows = Job(whole, rows=256), []
    job.optimizer.param_groups[0]["lr"] = 0
    guard = attach(job, expect_fp8=False)
    job.train(guard, 1)
    with job.plain.layers[1].norm.register_forward_hook(lambda _, args, __: rows.append(len(args[0]))):
        job.train(guard, 1)
    assert rows == [64]
    truth = [float(attention.true_logits(job.plain, layer=at).max()) for at in range(2)]
    assert list(measured(guard, "layer_attention_logit").values()) == pytest.approx(truth, rel=1e-4)


def test_a_wrong_cast_in_a_compiled_model_is_named(attach):
    job = Learner(prepare=lambda model: converted(model.block))
    forward = job.model.block.up.forward
    job.model.block.up.forward = lambda x: forward(x) * gain
    gain = torch.ones(())
    job.model = torch.compile(job.model, backend="eager")
    guard = attach(job, "extends: checks\nrules: [{name: cast-broken, enabled: false}]", sample_every=1)
    job.train(guard, 10)
    gain.fill_(3)
    job.train(guard, 22)
    assert [(line["rule"], line["layers"]) for line in said(guard)] == [("output-wrong", ["block.up"])]


@pytest.mark.te
def test_a_stale_weight_cache_is_named_between_compiled_graphs(attach):
    def prepare(model):
        model.block.up = te.LayerNormLinear(WIDTH, 2 * WIDTH)

    job = Learner(te_recipe("delayed"), prepare=prepare, optimizer=lambda each: adamw(each, 1e-2))
    counter = CompileCounter()
    first = {"is_first_microbatch": True}
    job.model.block.up.register_forward_pre_hook(lambda _, args, __: (args, dict(first)), with_kwargs=True)
    job.model = torch.compile(job.model, backend=counter)
    guard = attach(job)
    job.train(guard, 1)
    first["is_first_microbatch"] = False
    job.train(guard, 3)
    graphs = counter.frame_count
    job.train(guard, 16)
    assert counter.frame_count == graphs
    job.train(guard, 25)
    assert guard.bf16_layers == ["block.up"]


def test_a_collapsed_router_in_a_compiled_model_is_named(attach):
    job = Learner(block=lambda: Mixture([120, 3, 5, 0], grouped=False))
    job.model.compile(backend="eager", fullgraph=True)
    guard = attach(job, expect_fp8=False)
    job.train(guard, 40)
    assert [(line["rule"], line["layers"]) for line in said(guard)] == [
        ("router-collapse", ["block.experts.0"])
    ]


def test_a_compiled_function_inside_eager_attention_is_compiled_once(attach, monkeypatch):
    counter = CompileCounter()
    monkeypatch.setattr(attention, "rotated", torch.compile(attention.rotated, backend=counter))
    job = Job(lambda model, **_: (model, model))
    guard = attach(job, expect_fp8=False)
    job.train(guard, 4)
    assert counter.frame_count == 1 and list(measured(guard, "layer_attention_logit")) == QUERIES


def test_a_model_inside_a_compiled_function_is_said_to_be_unseen(attach, capsys):
    job = Job(lambda model, **how: (model, torch.compile(lambda tokens: model(tokens), **how)))
    guard = attach(job, expect_fp8=False)
    job.train(guard, 10)
    assert "Compile the model or its blocks" in capsys.readouterr().err and job.counter.frame_count == 1
