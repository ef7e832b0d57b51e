"""The compiler against a plain evaluation of random expressions, and the language's fixed points."""

import math
import operator
import random

import numpy as np
import pytest

from fp8guard.rules import RuleError
from fp8guard.rules.engine import Engine
from fp8guard.rules.ruleset import Rule, RuleSet
from fp8guard.rules.verdict import Frame
from tests.support.rule_runs import engine_for, fired, frame, play, ruleset

VALUES = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, -3.0, 7.25, 1e200, math.inf, -math.inf, math.nan]
BINARY = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "%": np.mod}
CALLS = {"abs": np.abs, "sqrt": np.sqrt, "log": np.log, "greater": np.maximum, "lesser": np.minimum}
ORDER = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
ORDER |= {"==": operator.eq, "!=": operator.ne}


def quantity(rng, names, depth):
    """Text, and a function from one value a signal to what the text means."""
    pick = rng.random()
    if depth == 0 or pick < 0.25:
        name, number = rng.choice(names), rng.choice([0, 1, 2, 0.5, 3])
        return (name, lambda v: v[name]) if rng.random() < 0.7 else (str(number), lambda v: float(number))
    (a, f), (b, g) = quantity(rng, names, depth - 1), quantity(rng, names, depth - 1)
    if pick < 0.35:
        return f"(-{a})", lambda v: -f(v)
    if pick < 0.75:
        op = rng.choice(list(BINARY))
        return f"({a} {op} {b})", lambda v: BINARY[op](f(v), g(v))
    call = rng.choice(list(CALLS))
    if CALLS[call].nin == 1:
        return f"{call}({a})", lambda v: CALLS[call](f(v))
    # Adding 0 settles which zero wins a tie between 0 and -0, which IEEE 754 leaves open.
    return f"({call}({a}, {b}) + 0)", lambda v: CALLS[call](f(v), g(v)) + 0


def compare(op, a, b):
    return 0.5 if math.isnan(a) or math.isnan(b) else float(ORDER[op](a, b))


def condition(rng, names, depth):
    """Three-valued logic: 1 is true, 0 false and 0.5 missing."""
    pick = rng.random()
    if depth == 0 or pick < 0.3:
        (a, f), (b, g), (c, h) = (quantity(rng, names, 2) for _ in range(3))
        op, other, name = rng.choice(list(ORDER)), rng.choice(list(ORDER)), rng.choice(names)
        return rng.choices(
            [
                (f"{a} {op} {b}", lambda v: compare(op, f(v), g(v))),
                (
                    f"{a} {op} {b} {other} {c}",
                    lambda v: min(compare(op, f(v), g(v)), compare(other, g(v), h(v))),
                ),
                (name, lambda v: compare("!=", v[name], 0)),
                (f"isinf({a})", lambda v: compare("==", abs(f(v)), math.inf)),
            ],
            [5, 2, 1, 1],
        )[0]
    (a, f), (b, g) = condition(rng, names, depth - 1), condition(rng, names, depth - 1)
    if pick < 0.5:
        return f"not ({a})", lambda v: 1 - f(v)
    word, join = rng.choice([("and", min), ("or", max)])
    return f"({a}) {word} ({b})", lambda v: join(f(v), g(v))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("names", [["loss", "lr"], ["loss", "amax", "scale"]], ids=["run", "tensor"])
def test_random_conditions_match_a_plain_evaluation(seed, names):
    rng, size, outcomes = random.Random(seed), 8, set()
    for _ in range(80):
        text, meaning = condition(rng, names, 3)
        rule = Rule("r", text, ("alert",))
        engine = Engine(RuleSet((rule,)), [(f"l{i}", "input", "") for i in range(size)])
        for step in range(6):
            run = {name: rng.choice(VALUES) for name in ("loss", "lr")}
            tensors = {name: np.array(rng.choices(VALUES, k=size)) for name in ("amax", "scale")}
            with np.errstate(all="ignore"):
                rows = [run | {name: column[i] for name, column in tensors.items()} for i in range(size)]
                wanted = [i for i, row in enumerate(rows) if meaning(row) == 1]
            got = [sorted(v.tensors) or list(range(size)) for v in engine.step(Frame(step, run, tensors))]
            assert got == ([wanted] if wanted else []), (text, run, tensors)
            outcomes.add(bool(wanted))
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    "when", ["loss > 1", "not loss > 1", "loss != 1", "loss", "not loss", "not amax < 1"]
)
def test_a_missing_signal_never_holds(when):
    assert fired(engine_for(when), loss=[None, math.nan], amax=[None, [math.nan] * 3]) == []


def test_not_isfinite_tells_a_nan_from_a_missing_value():
    assert fired(engine_for("not isfinite(val_loss)"), val_loss=[None, 1, math.nan, -math.inf]) == [2, 3]
    [(_, verdict)] = play(engine_for("not isfinite(amax)"), amax=[[1, math.nan, math.inf]])
    assert (verdict.tensors, verdict.reason) == ((2,), "amax is infinite")


@pytest.mark.parametrize(
    ("when", "steps"),
    [('cause == "data"', [1]), ('cause != "data"', [2]), ('not cause in ("weights", "precision")', [1])],
)
def test_cause(when, steps):
    assert fired(engine_for(when), cause=[None, "data", "weights"]) == steps


@pytest.mark.parametrize(
    ("when", "reason", "value", "threshold"),
    [
        ("16 < overflow_ratio", "overflow_ratio 3.1e+05 > 16", 3.1e5, 16),
        ("step > 2 and overflow_ratio > 16", "overflow_ratio 3.1e+05 > 16", 3.1e5, 16),
        ("overflow_ratio > 16 and (step > 2 or loss > 9)", "overflow_ratio 3.1e+05 > 16", 3.1e5, 16),
        ("step > 2 and step < 9", "step 5 > 2 and step 5 < 9", 5, 2),
        ("loss > 9 or loss > 2 * lr", "loss 2.0001 > 2 (2 * lr)", 2.0001, 2),
        (f"loss > 2 * lr{' + 0' * 9} and loss < 3 * lr{' + 0' * 9}", "loss 2.0001 > 2", 2.0001, 2),
        ("overflow_ratio < 50", "overflow_ratio 1 < 50", 1, 50),
        ("nonfinite", "nonfinite", 1, None),
    ],
)
def test_the_reason_gives_the_deciding_comparison_for_the_worst_tensor(when, reason, value, threshold):
    [verdict] = engine_for(when).step(frame(5, loss=2.0001, lr=1, nonfinite=1, overflow_ratio=[20, 1, 3.1e5]))
    assert (verdict.reason, verdict.value, verdict.threshold) == (reason, value, threshold)


@pytest.mark.parametrize(
    ("when", "message"),
    [
        ("__import__('os').system('true') > 0", "not part of the rule language"),
        ("loss.real > 1", "not part of the rule language"),
        ("[x for x in loss]", "not part of the rule language"),
        ("loss > '3'", "not part of the rule language"),
        ("loss > 9 ** 9 ** 9", "no powers"),
        ("meen(loss, 8) > 1", "Did you mean `mean`"),
        ("loss > 1 && lr > 1", "Write `and`"),
        ("loss = 1", "`==`"),
        ("loss \u2265 1", "ASCII"),
        ("underflow_fraction > 60%", "0.6, not 60%"),
        ("loss > 0,5", "unexpected comma"),
        ("loss + 1", "not a condition"),
        ("(loss > 1) + 1 > 1", "a number is needed"),
        ("loss != nan", "isfinite"),
        ("loss > max(lr, grad_norm)", "greater"),
        ("loss > mean(loss + 1, 8)", "takes a signal"),
        ("loss > mean(loss, 1000000000)", "from 1 to 10000"),
        ("amax > mean(amax, 2000)", "from 1 to 1024"),
        ("loss > mean(loss, 8, 9)", "warm-up"),
        ("abs(loss, 1) > 1", "takes 1 argument"),
        ('cause == "dta"', "Did you mean `data`"),
        ('cause == "data" and amax > 1', "cannot read tensor signals"),
        ("1 > 0", "reads no signal"),
        ("loss >", "cannot read the expression"),
        ("-" * 900 + "loss > 1", "nested"),
        ("(" * 400 + "loss" + ")" * 400, "nested"),
        ("loss > 1 or " * 200 + "loss", "1000 characters"),
    ],
    ids=lambda text: text[:24],
)
def test_refused(when, message):
    with pytest.raises(RuleError) as caught:
        ruleset(when)
    assert message in str(caught.value)
