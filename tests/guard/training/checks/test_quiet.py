"""Healthy training that looks odd. The checks must measure it, say nothing and change nothing."""

import pytest
import torch
import transformer_engine.pytorch as te
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8guard.record import RunReader
from tests.support import blackwell
from tests.support.learners import Block, Learner, Mixture, adamw, measured, said, te_linear
from tests.support.processes import run_ranks
from tests.support.recipes import TE_RECIPES, TORCHAO, converted, te_recipe
from tests.support.toys import WIDTH, differing, interventions


class Lora(nn.Module):
    def __init__(self, base, linear):
        super().__init__()
        self.base, self.a, self.b = (
            base.requires_grad_(False),
            linear(WIDTH, 16),
            linear(16, base.out_features),
        )
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + 8 * self.b(self.a(x))


class LoraSubclass(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.a, self.b = nn.Parameter(torch.randn(inputs, 4)), nn.Parameter(torch.zeros(4, outputs))

    def forward(self, x):
        return super().forward(x) + 4 * x @ self.a @ self.b


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x) / 4


def lora(linear):
    def prepare(model):
        model.requires_grad_(False)
        model.block.qkv, model.block.up = Lora(model.block.qkv, linear), Lora(model.block.up, linear)

    return prepare


def warm_up(job, step):
    job.optimizer.param_groups[0]["lr"] = 3e-3 * max(0, step - 14) / 100


def decay(job, step):
    job.optimizer.param_groups[0]["lr"] = max(1e-12, 3e-3 / 3**step)


def unfreeze(job, step):
    job.model.block.requires_grad_(step > 12)


def join_optimizer(job, step):
    if step == 12:
        job.optimizer.add_param_group({"params": job.model.block.requires_grad_(True).parameters()})


def drop_gradients(job, step):
    if step == 0:
        job.model.block.up.weight.register_post_accumulate_grad_hook(lambda w: setattr(w, "grad", None))


def nothing_to_learn(job, step):
    job.loss = lambda: Learner.loss(job) * (step < 3)


def tie(model):
    model.head.weight = model.tokens.weight
    model.tokens.weight.data /= 8


def sparse(model):
    model.tokens.sparse = True


def large_from_the_start(model):
    model.block.qkv.weight.data *= 15
    model.block.qkv.weight.data[2 * WIDTH :] /= 15
    model.tokens.weight.data[:, 3] = 300


def checkpointed(reentrant):
    def prepare(model):
        forward = model.block.forward
        model.block.forward = lambda x: checkpoint(forward, x, use_reentrant=reentrant)

    return prepare


def scripted(model):
    model.block.up = torch.jit.script(model.block.up)


def muon(parameters):
    matrices, rest = ([each for each in parameters if (each.dim() == 2) == kind] for kind in (True, False))
    return [torch.optim.Muon(matrices, lr=0.02), adamw(rest)]


class Lookahead(torch.optim.AdamW):
    """Has Adam's moments, and takes another step."""

    def step(self):
        self.param_groups[0]["lr"] /= 10
        super().step()
        self.param_groups[0]["lr"] *= 10


def trainable(parameters):
    return adamw([each for each in parameters if each.requires_grad])


KINDS = {
    "lora": ({"prepare": lora(nn.Linear), "optimizer": trainable}, warm_up),
    "lora-fp8": ({"recipe": "delayed", "prepare": lora(te_linear), "optimizer": trainable}, warm_up),
    "lora-subclass": ({"block": lambda: Block(LoraSubclass)}, None),
    "scaled-subclass": ({"block": lambda: Block(Scaled)}, None),
    "bf16-warm-up": ({"prepare": nn.Module.bfloat16}, warm_up),
    "decay-to-nothing": ({}, decay),
    "unfreezing": ({}, unfreeze),
    "new-group": (
        {"prepare": lambda m: m.block.requires_grad_(False), "optimizer": trainable},
        join_optimizer,
    ),
    "dropped-gradients": ({}, drop_gradients),
    "zero-advantages": ({}, nothing_to_learn),
    "muon": ({"optimizer": muon}, None),
    "sgd": ({"optimizer": lambda p: torch.optim.SGD(p, 0.05, momentum=0.9, nesterov=True)}, None),
    "sgd-tiny-rate": ({"optimizer": lambda p: torch.optim.SGD(p, 1e-7)}, None),
    "radam": ({"optimizer": torch.optim.RAdam}, None),
    "adam-subclass": ({"optimizer": Lookahead}, None),
    "heavy-decay": ({"optimizer": lambda p: torch.optim.AdamW(p, 3e-3, weight_decay=3)}, None),
    "sparse-embedding": ({"prepare": sparse, "optimizer": lambda p: torch.optim.SGD(p, 0.1)}, None),
    "torchscript": ({"prepare": scripted}, None),
    "tied": ({"prepare": tie}, None),
    "idle-experts": ({"recipe": "delayed", "block": lambda: Mixture([64, 0, 64, 0])}, None),
    "idle-listed-experts": ({"block": lambda: Mixture([60, 0, 28, 40], grouped=False)}, None),
    "checkpointing": ({"prepare": checkpointed(False)}, None),
    "reentrant-checkpointing": ({"prepare": checkpointed(True)}, None),
    "large-logits": ({"prepare": large_from_the_start}, None),
}


def learner(recipe=None, **options):
    return Learner(recipe and te_recipe(recipe), **options)


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_said(attach, kind):
    options, change = KINDS[kind]
    job = learner(**options)
    guard = attach(job, "extends: checks", expect_fp8=False)
    job.train(guard, 36, before=change and (lambda step: change(job, step)))
    assert said(guard) == []
    assert measured(guard, "layer_output_error") and measured(guard, "layer_update_ratio")


@pytest.mark.parametrize("name", [*TE_RECIPES, *TORCHAO])
def test_each_recipe_is_well_within_the_limit_and_trains_to_the_same_bits(attach, name):
    weights = []
    for guarded in (False, True):
        job = learner(name) if name in TE_RECIPES else Learner(prepare=lambda model: converted(model, name))
        guard = attach(job) if guarded else None
        job.train(guard, 8)
        weights.append(dict(job.model.named_parameters()))
    assert differing(*({key: each.detach() for key, each in found.items()} for found in weights)) == []
    errors = measured(guard, "layer_output_error")
    assert said(guard) == [] and errors["head"] < 1e-5
    assert 0.01 < errors["block.down"] < (0.25 if name == "nvfp4" else 0.08)
    assert list(measured(guard, "layer_attention_logit")) == ["block.qkv"]


@pytest.mark.te
@pytest.mark.parametrize(
    "make",
    [
        lambda: te.Linear(WIDTH, WIDTH, parameters_split=("query", "key")),
        lambda: te.LayerNormLinear(WIDTH, WIDTH, normalization="RMSNorm", zero_centered_gamma=True),
        lambda: te.LayerNormLinear(WIDTH, WIDTH, return_bias=True),
        lambda: te.LayerNormMLP(WIDTH, 2 * WIDTH, activation="geglu"),
        lambda: te.TransformerLayer(WIDTH, WIDTH, 2, attn_input_format="bshd"),
        lambda: Mixture([32, 16, 64, 16]),
    ],
    ids=["split", "rms", "returned-bias", "mlp", "layer", "grouped"],
)
def test_tes_fused_modules_match_their_recomputed_outputs(attach, make):
    def prepare(model):
        for name, parameter in model.block.named_parameters():
            if "bias" in name and parameter.numel():
                nn.init.normal_(parameter, std=0.1)
        model.block.register_forward_hook(lambda _, __, out: out[0] if isinstance(out, tuple) else out)

    job = Learner(block=make, prepare=prepare)
    guard = attach(job, expect_fp8=False)
    job.train(guard, 12)
    errors = {name: e for name, e in measured(guard, "layer_output_error").items() if name != "head"}
    assert errors and max(errors.values()) < 1e-4 and said(guard) == []


@pytest.mark.parametrize("name", blackwell.DENSE)
def test_mxfp8_and_nvfp4_linears_are_checked(attach, name):
    with blackwell.kernels_here():
        job = Learner()
        job.model = nn.Sequential(blackwell.layer_of(name))
        job.optimizer = adamw(job.model.parameters())
        x = torch.randn(128, job.model[0].weight.shape[1], dtype=torch.bfloat16)
        job.loss = lambda: job.model(x).float().square().mean()
        guard = attach(job, "extends: checks")
        job.train(guard, 3)
    assert 0.01 < measured(guard, "layer_output_error")["0"] < 0.25


def test_the_names_that_users_log_stay_theirs(attach):
    job = Learner()
    rules = "{extends: default, rules: [{name: own, when: attention_logit > update_ratio, action: skip}]}"
    guard = attach(job, rules, expect_fp8=False)
    guard.log(attention_logit=2, update_ratio=1, expert_load=1, output_error=0)
    assert guard.step(job.backward()).actions == ("skip",)


@pytest.mark.parametrize("experts", [False, True])
def test_megatrons_flat_shards_are_measured_and_quiet(tmp_path, experts):
    from tests.support.trainers import gpt

    options, model = {"run_dir": tmp_path, "rules": "checks"}, gpt.EXPERTS if experts else {}
    run_ranks(2, lambda _: gpt.train(20, options, overlap=True, **model) and None)
    reader = RunReader(tmp_path)
    lag = [signals["adam_rms"] for _, signals, _ in reader.steps() if "adam_rms" in signals]
    assert interventions(tmp_path) == [] and len(lag) == 5 and 0.1 < min(lag) < max(lag) < 3
    checked = {"layer_output_error", "layer_update_ratio", "layer_broken_moments", "layer_attention_logit"}
    assert checked | ({"layer_expert_usage"} if experts else set()) <= set(reader.tensor_signal_names())
