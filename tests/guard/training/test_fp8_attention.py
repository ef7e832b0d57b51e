"""FP8 attention is a layer. Transformer Engine emulates its casts on a CPU."""

import numpy as np
import pytest
import torch
import transformer_engine.pytorch as te

import fp8guard
from fp8guard.cli.main import main
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.te import private
from fp8guard.record import RunReader
from tests.support.learners import measured, said
from tests.support.processes import run_ranks
from tests.support.readings import Seen
from tests.support.recipes import te_recipe
from tests.support.toys import WIDTH, Toy, differing, interventions, journal

pytestmark = [
    pytest.mark.te,
    pytest.mark.skipif(private.version() < (2, 8), reason="this Transformer Engine has no emulation"),
]
QKV, CORE, PROJ = LAYERS = ["attention.qkv", "attention.core_attention", "attention.proj"]
RECIPES = {
    "delayed": ("delayed", {"fp8_dpa": True}),
    "mha": ("delayed", {"fp8_dpa": True, "fp8_mha": True}),
    "current": ("current", {"fp8_dpa": True}),
}


@pytest.fixture(autouse=True)
def _emulation(monkeypatch):
    monkeypatch.setenv("NVTE_UnfusedDPA_Emulate_FP8", "1")


class Attending(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = te.MultiheadAttention(
            WIDTH, 2, attention_dropout=0, params_dtype=torch.bfloat16, fuse_qkv_params=True
        )
        self.head = torch.nn.Linear(WIDTH, 8)

    def forward(self, x):
        return self.head(x + self.attention(x.bfloat16().view(16, 4, WIDTH)).view(x.shape))


def job_of(name="delayed", **options):
    return Toy(recipe=te_recipe(name, **options), model=Attending)


def fp8_job(kind="delayed"):
    name, options = RECIPES[kind]
    return job_of(name, **options)


def rules(*texts):
    return "rules:\n" + "".join(f"  - {{name: r{at}, {text}}}\n" for at, text in enumerate(texts))


@pytest.mark.parametrize("in_fp8", [True, False])
def test_attention_may_be_a_models_only_fp8(attach, in_fp8):
    class Core(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.core = te.DotProductAttention(2, WIDTH // 2, qkv_format="bshd")
            self.qkv, self.head = torch.nn.Linear(WIDTH, 3 * WIDTH), torch.nn.Linear(WIDTH, 8)

        def forward(self, x):
            parts = self.qkv(x).bfloat16().view(4, 16, 3, 2, -1).unbind(2)
            return self.head(x + self.core(*(each.contiguous() for each in parts)).view(x.shape))

    job = Toy(recipe=te_recipe("current", fp8_dpa=in_fp8), model=Core)
    guard = attach(job)
    job.guarded(guard, 6)
    assert [line["rule"] for line in said(guard)] == ([] if in_fp8 else ["no-fp8-layers"])
    assert list(measured(guard, "amax")) == ["core"] * in_fp8


def test_each_cast_is_read_under_its_own_name():
    core = te.DotProductAttention(2, 16, qkv_format="bshd")
    watch, recipe = Fp8Layers(core, pytest.fail), te_recipe("delayed", fp8_dpa=True)
    q, k, v = (torch.randn(2, 16, 2, 16).bfloat16().requires_grad_() for _ in range(3))
    for factor in (1, 1, 4):
        with te.autocast(recipe=recipe):
            output = core(q, k * factor, v / 1e6)
        output.backward(torch.full_like(output, 3))
        seen = Seen(watch)
        watch.plan()
    watch.close()
    largest = float(max(q.abs().max(), k.abs().max()))
    assert watch.layers == ["model"] and seen.numerics.fp8_layers == 1
    assert seen("amax", "input", part="qkv") == 4 * k.abs().max()
    assert seen("scale", "input", part="qkv") == pytest.approx(448 / largest)
    assert seen("overflow_ratio", "input", part="qkv") > 2 and seen("overflow_fraction", "input", part="qkv")
    assert seen("underflow_fraction", "input", part="qkv") == pytest.approx(1 / 3, abs=0.02)  # the values
    assert seen("amax", "input", part="softmax") == 1 and seen("amax", "grad_output", part="out") == 3
    assert seen("underflow_fraction", "grad_output", part="out") == 0
    assert np.isnan([seen("amax", "weight", part=part) for part in ("qkv", "out", "softmax")]).all()


@pytest.mark.parametrize("kind", RECIPES)
def test_a_healthy_run_is_left_as_it_is(attach, run_dir, kind):
    plain = fp8_job(kind)
    plain.plain(12)
    expected, toy = plain.state(), fp8_job(kind)
    guard = attach(toy)
    assert {decision.signals["fp8_layers"] for decision in toy.guarded(guard, 12)} == {3}
    assert differing(toy.state(), expected) == [] and interventions(run_dir) == []
    assert list(measured(guard, "fp8_attention_logit")) == [CORE]
    assert RunReader(run_dir).state()["layers"] == LAYERS
    assert main(["report", str(run_dir), "--output", str(run_dir / "page.html")]) == 0


@pytest.mark.parametrize("kind", RECIPES)
def test_switched_attention_computes_what_a_recipe_without_fp8_attention_does(kind):
    plain, toy = job_of(RECIPES[kind][0]), fp8_job(kind)
    watch = Fp8Layers(toy.model, pytest.fail)
    watch.set_precision(CORE, fp8=False)
    for job in (plain, toy):
        job.plain(3)
    watch.close()
    assert differing(toy.learned(), plain.learned()) == []


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("kind", RECIPES)
def test_each_layer_of_the_block_leaves_fp8_alone_and_returns(attach, run_dir, kind, layer):
    toy = fp8_job(kind)
    guard = attach(toy, rules(f"when: step == 1, action: bf16, layers: {layer}, bf16: {{steps: 2}}"))
    decisions = toy.guarded(guard, 6, replay=True)
    assert [decision.signals["fp8_layers"] for decision in decisions] == [3, 3, 2, 2, 3, 3]
    assert [(e["action"], e["targets"]) for e in journal(run_dir) if e["action"]] == [
        ("bf16", [layer]),
        ("fp8", [layer]),
    ]


def test_attention_is_a_layer_only_once_it_has_run_in_fp8(attach, run_dir):
    toy = job_of()
    guard = attach(
        toy, rules("when: step == 1 or step == 2 or step == 6, action: bf16", "when: step == 3, action: fp8")
    )
    toy.guarded(guard, 3)
    assert guard.bf16_layers == [QKV, PROJ] and "guarding 2 FP8 layers" in journal(run_dir)[0]["message"]
    toy.guarded(guard, 2)
    toy.recipe = te_recipe("delayed", fp8_dpa=True)
    toy.guarded(guard, 2)
    assert guard.bf16_layers == LAYERS
    assert [action for _, _, action in interventions(run_dir)] == ["bf16", "fp8", "bf16"]


@pytest.mark.parametrize("fp8", [True, False])
def test_the_default_pack_moves_attention_whose_logits_are_not_held(attach, run_dir, fp8):
    toy = job_of("current", fp8_dpa=fp8)
    toy.model.attention.qkv.weight.data.mul_(300)  # from the start, so that no clip lowers them
    guard = attach(toy, "{extends: default, let: {most_weight_ratio: 1000}}")
    toy.guarded(guard, 8)
    guard.close()
    assert guard.bf16_layers == [CORE] * fp8 and (CORE in RunReader(run_dir).layers()) == fp8
    assert [event[1:] for event in interventions(run_dir)] == [("fp8-attention-logits", "bf16")] * fp8


def test_a_switch_by_command_outlasts_a_restart(attach, run_dir, ctl):
    toy = fp8_job()
    with attach(toy, checkpoint_every=100) as guard:
        toy.guarded(guard, 2)
        assert ctl(lambda: toy.guarded(guard, 1), "bf16", "*core*") == 0
        before = toy.state()
    toy = fp8_job()
    guard = attach(toy, checkpoint_every=100)
    guard.resume()
    assert guard.bf16_layers == [CORE] and toy.guarded(guard, 1)[0].signals["fp8_layers"] == 2
    assert [name for name in differing(before, toy.state()) if CORE in name] == []
    assert ctl(lambda: toy.guarded(guard, 1), "fp8") == 0
    assert toy.guarded(guard, 1)[0].signals["fp8_layers"] == 3


def test_a_rollback_restores_the_scales_of_attention(attach):
    toy = fp8_job()
    guard = attach(toy, snapshot_every=100)
    toy.guarded(guard, 3)
    guard.snapshot()
    before = toy.state()
    toy.guarded(guard, 3)
    assert f"{CORE}/scaling_bwd/history" in differing(before, toy.state())
    guard.rollback()
    assert differing(before, toy.state()) == []


def test_all_ranks_switch_attention_that_one_of_them_holds(tmp_path):
    (tmp_path / "rules.yaml").write_text(rules("when: step == 1, action: bf16, layers: '*core*'"))

    def train(rank):
        recipe = te_recipe("delayed", fp8_dpa=True, reduce_amax=False)
        toy = Toy(recipe=recipe, model=Attending) if rank else Toy(recipe=recipe)
        with fp8guard.attach(
            toy.model, toy.optimizer, rules=tmp_path / "rules.yaml", run_dir=tmp_path
        ) as guard:
            toy.guarded(guard, 3)
            return guard.bf16_layers, [
                private.ran_in_fp8(m) for m in toy.model.modules() if private.is_attention(m)
            ]

    assert run_ranks(2, train) == [([CORE], []), ([CORE], [False])]


def test_an_audit_scores_the_linears_and_says_why_not_the_attention():
    toy = fp8_job()
    plan = fp8guard.audit(toy.model, lambda: toy.loss(0))
    assert {layer.name for layer in plan.layers} == {QKV, PROJ} and "attention" in plan.unscored[CORE]
    toy = job_of()
    assert fp8guard.audit(toy.model, lambda: toy.loss(0)).unscored == {}
