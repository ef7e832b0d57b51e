"""The checks see inside compiled and graphed models, whose graphs and results they leave as they are."""

import types

import numpy as np
import pytest
import torch
import transformer_engine.pytorch as te
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fp8guard
from fp8guard.record import RunReader
from tests.support import attention
from tests.support.learners import Learner, Mixture, adamw, measured, said
from tests.support.processes import run_ranks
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


def function(model, **how):
    return model, torch.compile(lambda tokens: model(tokens).float(), **how)


def eager(model, **_):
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
    def __init__(self, prepare, rows=4, fp8=False):
        torch.manual_seed(0)
        self.model = self.plain = attention.own(depth=2)
        if fp8:
            for layer in self.plain.layers:
                converted(layer.mixer.into)
        self.rows, self.graphs, self.optimizer = rows, [], adamw(self.plain.parameters())
        self.compile(prepare)

    def compile(self, prepare):
        self.model, self.called = prepare(self.plain, backend=self.record, fullgraph=True)

    def record(self, graph, _):
        """Each operation with its operands, by place since names follow the traced code's variables."""
        nodes = [node for node in graph.graph.nodes if node.op != "placeholder"]
        places = {node: at for at, node in enumerate(nodes)}
        operands = [[places.get(each, each.name) for each in node.all_input_nodes] for node in nodes]
        self.graphs.append(([getattr(node.target, "__name__", node.target) for node in nodes], operands))
        return graph

    def train(self, guard, steps):
        for step in range(steps):
            (loss := attention.loss_of(self.called, step, self.rows)).backward()
            if guard:
                guard.step(loss, replay=lambda at=step: attention.loss_of(self.called, at, self.rows))
            else:
                self.optimizer.step()
                self.optimizer.zero_grad()
        return dict(self.plain.named_parameters()) | {"rng": torch.get_rng_state()}


@pytest.mark.parametrize(
    ("prepare", "attached"),
    [
        *((whole, "after"), (unseen_wrapper, "before"), (method, "after a pass")),
        *((blocks, "before"), (wrapped_blocks, "after"), (function, "before")),
    ],
)
def test_everything_is_sampled_with_the_same_graphs_and_the_same_bits(attach, prepare, attached):
    unguarded = Job(prepare, fp8=True)
    unguarded.train(None, attached == "after a pass")
    expected = unguarded.train(None, 10)
    torch._dynamo.reset()
    job = Job(eager if attached == "before" else prepare, fp8=True)
    job.train(None, attached == "after a pass")
    guard = attach(job, clip_grad_norm=None)
    if attached == "before":
        job.compile(prepare)
    assert differing(job.train(guard, 10), expected) == [] and said(guard) == []
    assert job.graphs == unguarded.graphs
    assert list(measured(guard, "layer_attention_logit")) == list(measured(guard, "amax")) == QUERIES
    assert any(layer.startswith("layers") for layer in measured(guard, "layer_output_error"))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_logits_are_sampled_around_a_cuda_graph(attach):
    expected, job = Job(graphed_blocks).train(None, 14), Job(graphed_blocks)
    guard = attach(job, expect_fp8=False, clip_grad_norm=None)
    assert differing(job.train(guard, 14), expected) == [] and said(guard) == []
    assert list(measured(guard, "layer_attention_logit")) == QUERIES


def test_a_repeat_reads_the_operands_and_the_gradients_that_an_eager_pass_reads(attach, tmp_path):
    readings = []
    for prepare in (eager, blocks):
        job = Job(prepare, fp8=True)
        for layer in job.plain.layers:
            layer.drop.p = 0
        with attach(job, run_dir=(run_dir := tmp_path / prepare.__name__)) as guard:
            job.train(guard, 2)
        series = RunReader(run_dir).tensor_series("amax")
        readings.append(series.values[list(series.steps).index(1)])
    assert (readings[0] > 0).sum() == 6
    np.testing.assert_array_equal(*readings)


def test_an_outlier_in_one_sequence_of_a_large_batch_is_in_the_cut(attach):
    model = converted(nn.Sequential(nn.Linear(16, 16)))
    model.compile(backend="eager")
    job, x = types.SimpleNamespace(model=model, optimizer=adamw(model.parameters())), torch.randn(8, 1024, 16)
    x[5, 3, 0], lengths = 1e4, []
    guard = attach(job, mode="observe")
    for _ in range(2):
        (loss := model(x).mean()).backward()
        with model[0].register_forward_hook(lambda _, args, __: lengths.append(len(args[0]))):
            guard.step(loss)
    assert measured(guard, "amax") == {"0": 1e4} and lengths == [1]


def test_a_block_that_cannot_run_on_a_cut_is_given_the_whole_batch(attach, capsys):
    job = Job(blocks, rows=80)  # so the tokens are taken for the batch, and the rotary angles do not fit
    guard = attach(job, expect_fp8=False)
    job.train(guard, 5)
    assert list(measured(guard, "layer_attention_logit")) == QUERIES
    assert "cannot sample" not in capsys.readouterr().err


def outlier_of(layer):
    """Gives the first input channel an outlier once `size` is set, with no change to the graph."""
    size = torch.zeros(attention.WIDTH)
    layer.weight.data[:, 0] = 0
    layer.weight.register_hook(lambda gradient: gradient.index_fill(1, torch.tensor(0), 0))
    layer.register_forward_pre_hook(lambda _, args: (args[0] + size,))
    return size[0]


def parts_in_a_function(model, **how):
    """As Lightning's `training_step` may do, this never calls the model itself."""
    model.body = nn.Sequential(model.tokens, *model.layers)
    return model, torch.compile(lambda tokens: model.head(model.body(tokens)), **how)


def one_method(model, **how):
    class Partly(attention.Layer):
        @torch.compile(**how)
        def branch(self, x):
            return self.mixer(self.norm(x))

        def forward(self, x):
            return x + self.branch(x)

    model.layers[1].__class__ = Partly
    return model, model


@pytest.mark.parametrize("prepare", [function, parts_in_a_function, one_method])
def test_an_outlier_inside_a_compiled_function_is_cured(attach, prepare):
    job = Job(prepare, fp8=True)
    size = outlier_of(job.plain.layers[1].mixer.into[0])
    job.train(None, prepare is function)  # a graph from before attach knows nothing of the guard
    guard = attach(job)
    job.train(guard, 6)
    size.fill_(1e7)
    job.train(guard, 6)
    assert guard.bf16_layers == QUERIES[1:]
    assert attention.loss_of(job.called, 0).item() < 4


def test_attention_inside_a_compiled_function_is_clipped(attach):
    job = Job(function)
    job.optimizer.param_groups[0]["lr"] = 0
    guard = attach(job, attention.CLIP_FROM_STEP_3, expect_fp8=False)
    job.train(guard, 2)
    job.plain.layers[0].mixer.into[0].weight.data[: attention.HEAD] *= 400
    job.train(guard, 6)
    assert attention.true_logits(job.plain)[0] < 80 and len(job.graphs) == 1


def test_sharded_blocks_share_one_graph_and_an_outlier_on_one_rank_is_cured_on_both(run_dir):
    def train(rank):
        job = Job(blocks, fp8=True)
        size, *_ = [outlier_of(layer.mixer.into[0]) for layer in job.plain.layers]
        for part in (*job.plain.layers, job.plain):
            fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
        job.optimizer = adamw(job.plain.parameters(), 0.0)
        with fp8guard.attach(job.model, job.optimizer, run_dir=run_dir) as guard:
            job.train(guard, 1)
            graphs = len(job.graphs)
            job.train(guard, 3)
            assert len(job.graphs) == graphs == 1
            size.fill_(1e7 * rank)
            job.train(guard, 6)
            return guard.bf16_layers

    assert run_ranks(2, train) == [QUERIES[:1]] * 2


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
    job = Job(eager)
    guard = attach(job, expect_fp8=False)
    job.train(guard, 4)
    assert counter.frame_count == 1 and list(measured(guard, "layer_attention_logit")) == QUERIES


def test_a_model_whose_input_the_graph_would_have_to_hand_out_is_said_to_be_unseen(attach, capsys):
    def prepare(model, **how):
        return (layer := model.layers[0]), torch.compile(lambda tokens: layer(model.tokens(tokens)), **how)

    job = Job(prepare)
    guard = attach(job, expect_fp8=False)
    job.train(guard, 10)
    assert "Compile the model or its blocks" in capsys.readouterr().err and len(job.graphs) == 1
