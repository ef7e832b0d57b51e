"""What the step loop does to an engine's windows between steps."""

import json
import pickle

import numpy as np
import pytest

from fp8guard.rules import run_windows
from fp8guard.rules.engine import Engine
from fp8guard.rules.evaluator import state_bytes
from tests.support.rule_runs import TENSORS, engine_for, fired, frame, play, ruleset

LETS = {"twice": "2 * loss"}
SKIP = {"when": "nonfinite", "action": "skip"}


def showing(*statistics):
    """Rules that give their statistic as their value while `overflow` is up."""
    return [f"overflow and ({statistic} > -inf or loss < -inf)" for statistic in statistics]


def shown(engine):
    """Each rule's statistic, or None. The step is not committed."""
    engine.begin_step()
    now = frame(99, overflow=1)
    values = {v.rule: v.value for v in engine.match_tensors(now) + engine.match_run(now)}
    engine.begin_step()
    return [values.get(rule.name) for rule in engine.rules.rules if rule.when.startswith("overflow")]


def test_restore_takes_every_kind_of_window_and_empties_those_that_the_state_lacks():
    rules = showing("max(loss, 9, 1)", "max(twice, 9, 1)", "max(amax, 9, 1)")
    engine = engine_for(*rules, let=LETS)
    play(engine, loss=[1], amax=[[3, 3, 3]])
    state = json.loads(json.dumps(engine.state_dict()))
    engine.reload(ruleset(*rules, *showing("max(lr, 9, 1)", "max(scale, 9, 1)"), let=LETS))
    play(engine, 1, loss=[7], lr=[7], amax=[[7, 7, 7]], scale=[[7, 7, 7]])
    assert shown(engine) == [7, 14, 7, 7, 7]
    engine.restore_windows(state)
    assert shown(engine) == [1, 2, 3, None, None]


def test_restore_clears_streaks_and_keeps_cooldowns_escalation_and_budgets():
    engine = engine_for(
        {"when": "loss > 0", "for": 2},
        {"when": "loss > 0", "cooldown": 9},
        {"when": "loss > 0", "escalate": {"after": 1, "within": 9, "to": "fp8"}},
        {"when": "loss > 0", "action": "skip"},
        budgets={"skip": {"limit": 1, "then": "alert"}},
    )
    state, first = engine.state_dict(), engine.step(frame(0, loss=1))
    engine.restore_windows(state)
    assert [(v.rule, *v.actions) for v in engine.step(frame(1, loss=1))] == [("r2", "fp8"), ("r3", "alert")]
    engine.forget_actions()
    assert engine.step(frame(2, loss=1)) == first


def test_forgetting_actions_keeps_the_windows():
    engine = engine_for(*showing("max(loss, 9, 1)", "max(twice, 9, 1)", "max(amax, 9, 1)"), let=LETS)
    play(engine, loss=[1], amax=[[3, 3, 3]])
    engine.forget_actions()
    assert shown(engine) == [1, 2, 3]


@pytest.mark.parametrize("method", ["restore_windows", "load_state_dict"])
def test_a_state_in_the_first_format_loads(method):
    trigger = {"when": "", "ladder": [["alert"]], "streaks": [0], "last_fired": [-5], "firings": {}}
    rule = {"per_tensor": False, "trigger": trigger, "windows": {"loss/3": {"values": [1, 2, 6], "debt": 0}}}
    engine = engine_for(*showing("mean(loss, 3, 1)", "max(twice, 3, 1)"), let=LETS)
    getattr(engine, method)({"tensors": [], "rules": {"r0": rule}, "budgets": {}})
    assert shown(engine) == [3, None]
    engine.accept_level(["loss"], 2)
    assert shown(engine) == [4, None]


@pytest.mark.parametrize("event", ["nothing", "skip", "restore_windows", "load_state_dict", "accept_level"])
def test_a_statistic_is_computed_once_a_step_across_rules(monkeypatch, event):
    calls, median = [], run_windows.STATISTICS["median"]
    monkeypatch.setitem(run_windows.STATISTICS, "median", lambda *given: calls.append(1) or median(*given))
    engine = engine_for(*["loss > 99 * median(loss, 64, 2)"] * 3, SKIP)
    play(engine, loss=range(1, 11), nonfinite=[0] * 9 + [event == "skip"])
    if event == "accept_level":
        engine.accept_level(["loss"], 3)
    elif hasattr(engine, event):
        getattr(engine, event)(engine.state_dict())
    play(engine, 10, loss=[1])
    calls.clear()
    play(engine, 11, loss=[1, 2, 3])
    assert len(calls) == 3


def test_clearing_reaches_derived_series_and_can_happen_inside_a_step():
    rules = showing("max(loss, 9, 1)", "std(twice, 9, 2)", "max(lr, 9, 1)", "max(amax, 9, 1)")
    engine = engine_for(*rules, {"when": "loss > 0", "for": 4}, {"when": "lr > 0", "for": 5}, let=LETS)
    play(engine, loss=[9] * 3, lr=[9] * 3, amax=[[9, 9, 9]] * 3)
    found = []
    for step in (3, 4):
        now = frame(step, loss=step, lr=1)
        engine.match_tensors(now)
        engine.clear_windows(["loss"])
        found += [(step, v.rule) for v in engine.match_run(now)]
        engine.commit(False)
    assert (found, shown(engine)) == ([(4, "r5")], [4, None, 9, 9])


@pytest.mark.parametrize("saved", [False, True])
def test_accepting_a_level_moves_the_levels_and_keeps_the_spreads(saved):
    statistics = ["mean(loss, 9, 1)", "min(twice, 9, 1)", "quantile(loss, 9, 0, 1)", "previous(twice, 6)"]
    rules = ruleset(*showing(*statistics, "max(lr, 9, 1)"), SKIP, let=LETS)
    engine = Engine(rules, TENSORS)
    play(engine, loss=[1, 1, 1, 5, 6, 8], lr=[3, 1, 1, 1, 1, 1], nonfinite=[0, 0, 0, 1, 1, 1])
    if saved:
        engine.reload(rules)
    assert shown(engine) == [1, 2, 1, 2, 3]
    engine.accept_level(["loss"], 2)
    assert shown(engine) == [7, None, 1, 2, 3]
    assert engine.state_dict()["rules"]["r0"]["windows"]["loss/9"]["debt"] == 0


def test_accepting_a_level_clears_the_streaks_of_its_readers():
    engine = engine_for({"when": "twice > 0", "for": 2}, {"when": "lr > 0", "for": 2}, let=LETS)
    play(engine, loss=[1], lr=[1])
    engine.accept_level(["loss"], 1)
    assert [v.rule for v in engine.step(frame(1, loss=1, lr=1))] == ["r1"]


def test_sharing_a_series_changes_no_rules_verdicts():
    rules = [f"loss > {k} * quantile(loss, 12, 0.5) + noise(loss, 12)" for k in (1, 2, 4, 8)]
    losses = np.random.default_rng(0).lognormal(size=600).round(1)
    together = play(engine_for(*rules), loss=losses)
    for index, rule in enumerate(rules):
        assert (
            [step for step, v in together if v.rule == f"r{index}"]
            == fired(engine_for(rule), loss=losses)
            != []
        )


def test_a_state_holds_each_value_of_equal_windows_once_and_stays_within_its_announced_size():
    tensors = [(f"layer{index}", "input", "E4M3") for index in range(300)]
    rules = ruleset(*(f"amax > {50 + index} * median(amax, 64)" for index in range(5)))
    engine, values, sizes = Engine(rules, tensors), np.random.default_rng(0).uniform(1, 2, (70, 300)), []
    values[:, 7] = values[::2, 8] = np.nan
    for step, amax in enumerate(values):
        sizes.append(len(pickle.dumps(engine.state_dict())))
        engine.step(frame(step, amax=list(amax)))
    other = Engine(rules, tensors[::-1])
    other.load_state_dict(json.loads(json.dumps(engine.state_dict())))
    engine.load_state_dict(other.state_dict())
    spike = frame(70, amax=[50 * 1.5] * 300)
    medians = np.nanmedian(np.delete(values[-64:], [7, 8], axis=1), axis=0)

    assert sizes[0] < 20_000 and 300 * 64 * 4 < sizes[-1] - sizes[0] < 300 * 64 * 5.4
    assert sizes[-1] < state_bytes(rules.rules, 300) < 6 * 300 * 64 * 5.4
    assert len(set(engine.step(spike)[0].tensors) - {8}) == (medians < 1.5).sum()


def test_tensor_windows_that_an_earlier_release_stored_as_lists_still_load():
    engine = engine_for(*showing("max(amax, 3, 1)"))
    state, size = engine.state_dict(), len(TENSORS)
    state["rules"]["r0"]["trigger"] |= {"streaks": [0] * size, "last_fired": [-(2**62)] * size}
    state["rules"]["r0"]["windows"]["amax/3"] = {"values": [[np.nan, 4.0, 2.0]] * size, "debt": [0] * size}
    engine.load_state_dict(state)

    assert shown(engine) == [4]


def test_a_rule_that_a_reload_adds_starts_with_an_empty_tensor_window():
    rule = {"when": "amax > 2 * max(amax, 8)", "baseline": "all"}
    engine = engine_for(rule)
    play(engine, amax=[[1, 1, 1]] * 8)
    engine.reload(ruleset(rule, rule))
    assert [v.rule for v in engine.step(frame(8, amax=[3, 1, 1]))] == ["r0"]


def test_an_edit_of_one_rule_leaves_the_tensor_window_of_another_alone():
    when = "amax > 2 * max(amax, 8)"
    every = {"when": when, "baseline": "all"}
    engine = engine_for(every, when)
    play(engine, amax=[[1, 1, 1]] * 8 + [[5, 1, 1]])  # which only the first rule's window takes
    engine.reload(ruleset(every, every))
    assert [v.rule for v in engine.step(frame(9, amax=[5, 1, 1]))] == ["r1"]


def test_sharing_a_tensor_window_changes_no_rules_verdicts():
    rules = [{"when": f"amax > {k} * median(amax, 12) + std(amax, 12)", "baseline": "all"} for k in (1, 2)]
    values = np.random.default_rng(0).lognormal(size=(200, 3)).round(1)
    values[::7, 0], values[::31, 1] = np.nan, np.inf

    def run(*rules):
        engine = engine_for(*rules)
        verdicts, early = play(engine, amax=values[:20].tolist()), engine.state_dict()
        for event in (lambda: engine.forget([0]), lambda: engine.restore_windows(early)):
            event()
            verdicts += play(engine, amax=values[20:].tolist())
        return [[(step, v.reason) for step, v in verdicts if v.rule == f"r{at}"] for at in range(len(rules))]

    assert run(*rules) == [run(rule)[0] for rule in rules] and all(run(*rules))
