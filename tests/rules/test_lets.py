"""Named expressions: what they mean, how files share them, and their mistakes."""

import pickle

import jsonschema
import numpy as np
import pytest
import yaml

from fp8guard.rules import RuleError, load_rules, parse_rules
from fp8guard.rules.engine import Engine
from fp8guard.rules.ruleset import Rule, RuleSet
from fp8guard.rules.schema import json_schema
from tests.support.rule_runs import engine_for, fired, frame, play, ruleset

TAIL = {
    "raised": "excess > 0.05 and excess > 0.5 * earlier_tail",
    "earlier_tail": "fallback(previous(tail, 3), 0)",
    "tail": "quantile(excess, length, share, 4)",
    "excess": "loss - median(loss, 5, 2)",
    "length": 20,
    "share": 0.9,
}
BASE = "let: {limit: 5, high: loss > limit}\nrules: [{name: base, when: high, action: alert}]\n"


def extended(tmp_path, text):
    (tmp_path / "base.yaml").write_text(BASE)
    (tmp_path / "top.yaml").write_text("extends: base.yaml\n" + text)
    return load_rules(tmp_path / "top.yaml")


@pytest.mark.parametrize("signal", ["loss", "amax"])
@pytest.mark.parametrize("negation", ["", "not "])
def test_a_let_decides_like_its_text(signal, negation):
    lets = {
        "high": f"{signal} > k * level or {signal} < 0.2",
        "level": f"median({signal}, n)",
        "k": 2,
        "n": 9,
    }
    values = np.random.default_rng(0).lognormal(size=(200, 3))
    series = {signal: values.tolist() if signal == "amax" else values[:, 0]}
    plain = engine_for(f"{negation}({signal} > 2 * median({signal}, 9) or {signal} < 0.2)")
    assert fired(engine_for(negation + "high", let=lets), **series) == fired(plain, **series) != []


def test_nested_windows_over_lets_match_numpy_and_take_flagged_values():
    losses = np.random.default_rng(0).lognormal(size=80)
    engine = engine_for(
        {"when": "earlier_tail > -inf", "action": "skip"}, let=TAIL, budgets={"skip": {"limit": 99}}
    )
    excesses, tails, wanted = [], [], []
    for step, loss in enumerate(losses):
        wanted.append(tails[-3] if len(tails) >= 3 else 0)
        tails += [np.quantile(excesses[-20:], 0.9)] if len(excesses) >= 4 else []
        excesses += [loss - np.median(losses[:step][-5:])] if step >= 2 else []
    assert [verdict.value for _, verdict in play(engine, loss=losses)] == pytest.approx(wanted)


def test_zscore_of_a_let():
    engine = engine_for("zscore(ratio, 8) > 6", let={"ratio": "loss / lr"})
    assert [v.value for _, v in play(engine, loss=[2, 6] * 4 + [18], lr=[2] * 9)] == [pytest.approx(7)]


def test_a_reason_names_the_let_and_the_signals_are_real():
    rules = ruleset(
        "excess > limit", let={"excess": "loss - mean(ratio, 1)", "ratio": "lr / mfu", "limit": 0.6}
    )
    [(_, verdict)] = play(Engine(rules), loss=[1, 2.2], lr=[1, 1], mfu=[1, 1])
    assert (verdict.reason, verdict.signals) == ("excess 1.2 > 0.6 (limit)", ("loss", "lr", "mfu"))
    assert rules.rules[0].signals == {"loss", "lr", "mfu"}


def test_lets_in_the_options_of_a_rule():
    rule = {"when": "loss > 1", "for": "n", "cooldown": "n", "action": "lr", "lr": {"ceiling": "safe"}}
    verdicts = play(engine_for(rule, let={"n": 2, "safe": "lr / n"}), loss=[2] * 5, lr=[8] * 5)
    assert [(step, verdict.lr.ceiling) for step, verdict in verdicts] == [(1, 4), (3, 4)]


def test_a_rule_set_with_lets_survives_a_dump_and_a_pickle():
    rule = {"when": "raised", "mode": "observe", "action": ["rollback", "lr"], "rollback": {"trial": True}}
    rules = ruleset(rule | {"lr": {"steps": "never"}}, let=TAIL | {"spare": "1e-3"})
    assert parse_rules(rules.dump()) == rules == pickle.loads(pickle.dumps(rules))
    assert rules.rules[0].lr.steps is None
    assert rules.digest != parse_rules(rules.dump().replace("share: 0.9", "share: 0.8")).digest
    data = yaml.safe_load(rules.dump())
    data["rules"][0]["for"] = "length"
    jsonschema.validate(data, json_schema())


def test_a_rule_built_in_code_carries_its_lets():
    rules = RuleSet((Rule("r", "loss > limit", ("alert",), lets=(("limit", "2"),)),))
    assert fired(Engine(parse_rules(rules.dump())), loss=[1, 3]) == [1]
    with pytest.raises(RuleError, match="reads itself"):
        Engine(RuleSet((Rule("r", "loss > a", ("alert",), lets=(("a", "a"),)),)))


def test_a_replaced_let_changes_the_inherited_rules(tmp_path):
    rules = extended(tmp_path, "let: {limit: 2}\nrules: [{name: top, when: not high, action: alert}]")
    assert [v.rule for _, v in play(Engine(rules), loss=[1, 3])] == ["top", "base"]


def test_a_declared_signal_hides_an_inherited_let_only_in_its_own_file(tmp_path):
    rules = extended(tmp_path, "signals: [limit]\nrules: [{name: top, when: limit > 7, action: alert}]")
    assert [v.rule for _, v in play(Engine(rules), loss=[6, 1], limit=[7, 8])] == ["base", "top"]
    assert [rule.signals for rule in rules.rules] == [{"loss"}, {"limit"}]
    assert parse_rules(rules.dump()) == rules


@pytest.mark.parametrize("change", ["high: 3", "limit: high", "limit: lr > 1"])
def test_a_replacement_that_breaks_an_inherited_expression_is_blamed(tmp_path, change):
    with pytest.raises(RuleError) as caught:
        extended(tmp_path, f"let:\n  {change}\n")
    assert [(p.file, p.line) for p in caught.value.problems] == [(str(tmp_path / "top.yaml"), 3)]


def test_misspelt_lets_get_a_suggestion(tmp_path):
    rules = extended(tmp_path, "let: {limt: 2}\nrules: [{name: top, when: hihg, action: alert}]")
    assert ["`limit`?" in rules.warnings[0].message, "`high`?" in rules.warnings[1].message] == [True, True]


@pytest.mark.parametrize(
    ("let", "message"),
    [
        ("x: x + 1", "x > x"),
        ("x: rewrd", "signals: [rewrd]"),
        ("x: levl", "Did you mean `level`"),
        ("x: high + 1", "`high` is a condition"),
        ("x: mean(high, 8)", "`high` is a condition"),
        ("x: not level", "not a condition"),
        ("x: mean(loss, level)", "plain whole number"),
        ("x: mean(loss, half)", "plain whole number"),
        ("x: max(half, 3)", "greater"),
        ("x: mean(wide, 8)", "reads a tensor signal"),
        ("x: quantile(loss, 8, 98)", "from 0 to 1"),
        ("x: quantile(loss, 8)", "quantile(loss, 64, 0.9)"),
        ("x: quantile(loss, 8, half, 9)", "warm-up"),
        ("x: [1]", "one piece of text"),
        ("x:", "is empty"),
        ("loss: 1", "built-in signal"),
        ("median: 1", "is a function"),
        ("cause: 1", "reserved word"),
        ("own: 1", "declared under `signals`"),
        ("a-b: 1", "cannot name a let"),
    ],
)
def test_a_faulty_let_is_one_error_at_its_line(let, message):
    others = "  level: mean(loss, 8)\n  high: loss > 1\n  wide: amax * 2\n  half: 0.5\n"
    rules = "rules: [{name: r, when: 'x or mean(x, 8) > x', action: skip}]"
    with pytest.raises(RuleError) as caught:
        parse_rules(f"signals: [own]\nlet:\n  {let}\n{others}{rules}")
    [problem] = caught.value.problems
    assert problem.line == 3 and message in problem.message


@pytest.mark.parametrize("link", ["{0} + {0}", "{0}", "-{0}", "zscore({0}, 8)"])
def test_a_chain_of_lets_cannot_grow_without_bound(link):
    lets = {"a0": "loss"} | {f"a{i + 1}": link.format(f"a{i}") for i in range(150)}
    with pytest.raises(RuleError, match="with its lets expanded") as caught:
        ruleset("a150 > 1", let=lets)
    assert len(caught.value.problems) == 1


def test_a_reload_keeps_a_window_over_a_let_only_if_its_expression_is_unchanged():
    engine = engine_for("max(twice, 4) > 99", let={"twice": "2 * loss"})
    play(engine, loss=[1, 2, 3, 4])
    engine.reload(ruleset({"name": "new", "when": "max(double, 4) > 0"}, let={"double": "2*loss"}))
    assert [v.value for v in engine.step(frame(4, loss=1))] == [8]
    engine.reload(ruleset({"name": "new", "when": "max(double, 4) > 0"}, let={"double": "3*loss"}))
    assert fired(engine, 5, loss=[1] * 5) == [9]


def test_a_changed_let_restarts_the_streak():
    rule = {"when": "loss > limit", "for": 2}
    engine = engine_for(rule, let={"limit": 1})
    play(engine, loss=[9])
    engine.reload(ruleset(rule, let={"limit": 2}))
    assert fired(engine, 1, loss=[9, 9]) == [2]
