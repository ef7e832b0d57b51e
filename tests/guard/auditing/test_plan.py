"""The choice of layers, and the files that apply it."""

import dataclasses
import itertools
import json

import numpy as np
import pytest
import transformer_engine.pytorch as te

import fp8guard
from fp8guard.auditing import LayerScore, Plan
from fp8guard.auditing.selection import choose
from fp8guard.cli.main import main
from fp8guard.rules import load_rules
from tests.support.recipes import Stack, toy_of
from tests.support.toys import Toy, interventions


@pytest.fixture
def plan():
    toy = toy_of("nvfp4")
    return fp8guard.audit(toy.model, toy.loss, budget=0.5)


def renamed(plan, names):
    layers = [LayerScore(name, *[1 / len(names)] * 4) for name in names]
    return dataclasses.replace(plan, keep=names, layers=layers)


@pytest.mark.parametrize("seed", range(5))
def test_the_choice_is_the_best_that_fits(seed):
    random = np.random.default_rng(seed)
    flops, harms = (each / each.sum() for each in (random.integers(1, 9, 10), random.lognormal(size=10)))
    layers = [LayerScore(str(at), flops[at], 0, 0, harms[at]) for at in range(10)]
    subsets = np.array(list(itertools.product([0, 1], repeat=10)))
    for budget in (0, 0.15, flops[:3].sum(), 1):
        chosen, curve = choose(layers, budget)
        best = (subsets @ harms)[subsets @ flops <= budget + 1e-9].max()
        assert sum(layer.flops for layer in chosen) <= budget + 1e-9
        assert sum(layer.harm for layer in chosen) == pytest.approx(best)
        assert dict(curve)[budget] == pytest.approx(1 - best, abs=1e-6)


def test_the_files(plan, tmp_path, capsys):
    data, page, rules, _ = plan.save(tmp_path / "new")
    assert Plan.from_dict(json.loads(data.read_text())) == plan
    assert "Remaining gap" in page.read_text() and "measured: squared gradient gap" in page.read_text()
    assert main(["rules", "check", "--strict", str(rules)]) == 0
    with pytest.raises(fp8guard.GuardError, match="Name another folder"):
        plan.save(data)


def test_the_table_stays_short_and_plain(plan):
    text = str(renamed(plan, [f"\x1b[2Jlayer{at}" for at in range(500)]))
    assert len(text.splitlines()) < 26 and "488 more" in text and "\x1b" not in text


@pytest.mark.parametrize("replay", [False, True])
def test_the_rule_file_applies_the_plan_for_good(plan, tmp_path, replay):
    toy = toy_of("nvfp4")
    rules = plan.save(tmp_path)[2]
    with fp8guard.attach(toy.model, toy.optimizer, rules, tmp_path / "run", snapshot_every=2) as guard:
        decisions = toy.guarded(guard, 6, replay)
        guard.rollback()
        toy.guarded(guard, 2, replay)
        low = [name for name, module in toy.model.named_modules() if getattr(module, "fp8", False)]
    assert sorted(low + plan.keep) == sorted(layer.name for layer in plan.layers)
    assert all(decision.updated for decision in decisions)
    assert interventions(tmp_path / "run")[0] == (0, "audit-plan", "bf16")


def test_an_empty_plan_switches_nothing(tmp_path):
    toy = Toy(model=lambda: Stack(te.Linear))
    rules = fp8guard.audit(toy.model, toy.loss).save(tmp_path)[2]
    assert load_rules(rules).digest == load_rules("default").digest


def test_megatron_reads_its_file(plan, tmp_path):
    pytest.importorskip("megatron.core")
    from megatron.core.extensions.transformer_engine import TEQuantizationParams
    from megatron.core.extensions.transformer_engine import (
        _get_should_context_be_quantized_params as stays_low,
    )
    from megatron.core.quantization.utils import get_quant_config_or_none, load_quantization_recipe

    def low(keep, name):
        recipe = load_quantization_recipe(renamed(plan, keep).save(tmp_path)[3])
        config = get_quant_config_or_none(name, recipe)
        params = config and TEQuantizationParams.parse_from_config(config)
        return stays_low(params, True, True) or stays_low(params, False, True)

    name = "decoder.layers.1.mlp.linear_fc2"
    for wrapped in (name, f"module.module.{name}", f"1.module.{name}"):
        assert not low([wrapped], name)
    assert low([name], name.replace("1", "11")) and low([name], f"mtp.{name}")
    assert not low(["odd[0]: *"], "odd[0]: *") and low(["odd[0]: *"], "odd0: x")
    plan = dataclasses.replace(plan, verdict="no_gap")
    assert low([], name)
