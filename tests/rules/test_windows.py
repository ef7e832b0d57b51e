"""Window functions against numpy, and which values become the baseline."""

import math
from functools import partial

import numpy as np
import pytest

from fp8guard.rules.engine import Engine
from fp8guard.rules.ruleset import Rule, RuleSet
from fp8guard.rules.verdict import Frame
from tests.support.rule_runs import engine_for, fired, play


def mad(x):
    return np.median(np.abs(x - np.median(x)))


REFERENCES = {
    "mean": np.mean,
    "median": np.median,
    "min": np.min,
    "max": np.max,
    "std": np.std,
    "mad": mad,
    "noise": lambda x: 1.4826 * mad(np.diff(x)) / math.sqrt(2),
    "previous": lambda x: x[0],
    **{f"quantile {q}": partial(np.quantile, q=q) for q in (0, 0.3, 0.98, 1)},
}


@pytest.fixture(params=["loss", "amax"])
def signal(request):
    """Run and tensor windows are separate code, so every behaviour is checked on both."""
    return request.param


def series(signal, values):
    return {
        signal: values
        if signal == "loss"
        else [None if v is None else [v, math.nan, math.nan] for v in values]
    }


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("function", REFERENCES)
def test_random_series_match_numpy(signal, function, seed):
    rng = np.random.default_rng(seed)
    length, size = int(rng.integers(3, 20)), 1 if signal == "loss" else 3
    least = length if function == "previous" else min(length, 8)
    names = [(f"l{i}", "input", "") for i in range(size)]
    # Each rule shows the statistic of one tensor as its value, on the steps that set the flag.
    name, *share = function.split()
    when = f"overflow and ({name}({', '.join([signal, str(length), *share])}) > -inf or {signal} < -inf)"
    rules = [Rule(layer, when, ("alert",), layers=(layer,)) for layer, _, _ in names]
    engine = Engine(RuleSet(tuple(rules)), names)
    history = [[] for _ in names]
    for step in range(120):
        values = rng.normal(1000, 1, size) * rng.choice(
            [1, 1e20, np.nan, np.inf], size, p=[0.8, 0.03, 0.12, 0.05]
        )
        values = values.astype(np.float32)
        match, run = (
            engine.match_run if signal == "loss" else engine.match_tensors,
            {"loss": float(values[0])},
        )
        engine.begin_step()
        got = {v.rule: v.value for v in match(Frame(step, run | {"overflow": 1}, {"amax": values}))}
        past = {name[0]: np.array(h[-length:], float) for name, h in zip(names, history, strict=True)}
        assert got == pytest.approx(
            {k: REFERENCES[function](x) for k, x in past.items() if len(x) >= least}, rel=1e-6
        )
        # The step again without the flag, so that only `dropped` keeps a value out.
        engine.begin_step()
        assert not match(Frame(step, run, {"amax": values}))
        dropped = bool(rng.random() < 0.15)
        engine.commit(dropped)
        for kept, value in zip(history, values, strict=True):
            kept += [value] if np.isfinite(value) and not dropped else []


def test_noise_estimates_the_sigma_of_one_value_despite_a_trend():
    values = np.random.default_rng(0).normal(0, 0.1, 2001) + np.linspace(50, 2, 2001)
    [(_, verdict)] = play(engine_for("noise(loss, 2000, 2000) > 0"), loss=values)
    assert verdict.value == pytest.approx(0.1, rel=0.1)


def test_zscore_leaves_out_the_present_value(signal):
    [(_, verdict)] = play(engine_for(f"zscore({signal}, 8) > 6"), **series(signal, [1, 3] * 4 + [9]))
    assert verdict.value == pytest.approx(7)


@pytest.mark.parametrize("level", [0, 0.1, 3e7])
@pytest.mark.parametrize("when", ["zscore({0}, 16) > 6", "{0} > mean({0}, 16) + 6 * std({0}, 16)"])
def test_a_constant_series_has_no_spike_but_a_jump_is_one(signal, level, when):
    assert fired(engine_for(when.format(signal)), **series(signal, [level] * 30 + [level * 1.1 + 1e-3])) == [
        30
    ]


def test_warm_up_counts_observations(signal):
    values = series(signal, [1, None, 1, None, 9, 99])
    assert fired(engine_for(f"{signal} > 2 * median({signal}, 64)"), **values) == []
    assert fired(engine_for(f"{signal} > 2 * median({signal}, 64, 3)"), **values) == [5]


def test_a_fault_stays_out_of_the_baseline_until_it_has_lasted(signal):
    steps = fired(
        engine_for(f"{signal} > 2 * max({signal}, 8)"), **series(signal, [1] * 8 + [9] * 300 + [99] * 20)
    )
    assert steps == [*range(8, 8 + 257), *range(308, 328)]


def test_baseline_all_lets_faults_in(signal):
    rule = {"when": f"{signal} > 2 * max({signal}, 8)", "baseline": "all", "action": "skip"}
    assert fired(engine_for(rule), **series(signal, [1] * 8 + [9] * 5)) == [8]


def test_windows_belong_to_one_rule(signal):
    engine = engine_for(f"{signal} > 2 * max({signal}, 8)", f"{signal} > 4 * max({signal}, 8)")
    verdicts = play(engine, **series(signal, [1] * 8 + [3, 9]))
    assert [(step, v.rule) for step, v in verdicts] == [(8, "r0"), (9, "r0")]


def test_a_step_that_another_rule_drops_stays_out(signal):
    engine = engine_for({"when": "step == 8", "action": "skip"}, f"{signal} > 4 * max({signal}, 8)")
    assert fired(engine, **series(signal, [1] * 8 + [3, 9])) == [8, 9]


def test_a_rule_that_holds_during_warm_up_still_fills_its_window(signal):
    engine = engine_for(f"step < 10 or {signal} > 2 * mean({signal}, 8)")
    assert fired(engine, **series(signal, [1] * 11 + [9]))[-2:] == [9, 11]


def test_a_rule_that_holds_on_most_steps_is_not_starved(signal):
    engine = engine_for(f"{signal} > 2 * median({signal}, 64)")
    assert fired(engine, **series(signal, [1] * 64 + ([9] * 9 + [1]) * 60))[-1] < 500


def test_a_moving_average_stops_holding_when_the_signal_recovers(signal):
    assert fired(engine_for(f"mean({signal}, 2) > 4"), **series(signal, [1, 1, 9, 1, 1, 1, 1])) == [3, 4]


def test_rebase_accepts_the_present_level_in_every_rule(signal):
    when = f"{signal} > 2 * median({signal}, 16)"
    stage = {"after": 2, "within": 10, "to": "lr", "rebase": True}
    engine = engine_for({"when": when, "escalate": stage}, when)
    verdicts = play(engine, **series(signal, [1] * 16 + [5] * 11 + [50]))
    assert [step for step, v in verdicts if v.rule == "r1"] == [16, 17, 18, 27]
    assert [v.actions[0] for _, v in verdicts if v.rule == "r0"] == ["alert", "alert", "lr", "alert"]


@pytest.mark.parametrize("margin", ["2 * noise(loss, 9)", "-2 * std(loss, 9)", "greater(0.5, mad(loss, 9))"])
def test_skipping_a_costly_spread_changes_no_verdict(margin):
    values = np.random.default_rng(0).integers(0, 6, 300) ** 2
    shortened = fired(engine_for(f"loss > median(loss, 9) + {margin}"), loss=values)
    assert shortened == fired(engine_for(f"loss > {margin} + median(loss, 9)"), loss=values) != []


def test_fallback_replaces_only_a_missing_value(signal):
    engine = engine_for(
        {"when": f"fallback(previous({signal}, 2), 7) > 0 and {signal} > 0", "baseline": "all"}
    )
    assert [v.value for _, v in play(engine, **series(signal, [1, 2, 3, 4]))] == [7, 7, 1, 2]


def test_mad_with_ties():
    values = np.random.default_rng(0).integers(0, 4, 200)
    for length in (8, 9):
        verdicts = play(engine_for(f"mad(loss, {length}) >= 0"), loss=values)
        assert [v.value for _, v in verdicts] == [mad(values[:end][-length:]) for end in range(8, 200)]
