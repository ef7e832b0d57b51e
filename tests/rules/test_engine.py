"""Streaks, cooldowns, escalation, budgets and the engine's state."""

import json
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest

from fp8guard.rules.engine import Engine
from tests.support.rule_runs import TENSORS, engine_for, fired, frame, play, ruleset

NAN = math.nan


def actions(verdicts):
    return ["+".join(verdict.actions) for _, verdict in verdicts]


def test_a_streak_survives_missing_values_but_not_healthy_ones():
    engine = engine_for({"when": "val_loss > 1", "for": 2})
    assert fired(engine, val_loss=[2, 0, 2, None, NAN, 2, 2, 0, 2]) == [5, 6]


def test_a_sparse_baseline_does_not_keep_a_streak_alive():
    engine = engine_for({"when": "loss > mean(val_loss, 1)", "for": 2})
    assert fired(engine, loss=[0, 2, 0, 2, 2], val_loss=[1, None, None, None, None]) == [4]


def test_streaks_and_cooldowns_are_per_tensor():
    engine = engine_for({"when": "kurtosis > 1", "for": 2, "cooldown": 3})
    rows = [[2, 2, 0], [NAN, 0, NAN], [2, 2, NAN], [2, 2, 0], [2, 2, 0], [2, 2, 0]]
    assert [(step, v.tensors) for step, v in play(engine, kurtosis=rows)] == [(2, (0,)), (3, (1,)), (5, (0,))]


def test_layers_and_tensors_select_and_the_worst_comes_first():
    engine = engine_for("amax > 1", {"when": "amax > 1", "layers": "a.*", "tensors": "weight"})
    everything, chosen = engine.step(frame(0, amax=[3, 2, 9]))
    assert (everything.tensors, everything.layers) == ((2, 0, 1), ("b.down", "a.up"))
    assert (chosen.tensors, chosen.layer_patterns, chosen.tensor_kinds) == ((1,), ("a.*",), ("weight",))
    assert pickle.loads(pickle.dumps(chosen)) == chosen


def test_escalation_climbs_and_lapses():
    stages = [{"after": 2, "within": 5, "to": ["skip", "lr"]}, {"after": 2, "within": 50, "to": "stop"}]
    engine = engine_for({"when": "loss > 1", "escalate": stages})
    verdicts = play(engine, loss=[2] * 3 + [0] * 10 + [2] * 4 + [0] * 60 + [2])
    assert actions(verdicts) == ["alert", "alert", "skip+lr", "alert", "alert", "skip+lr", "stop", "alert"]
    assert [(v.escalated, v.next_actions) for _, v in verdicts[4:7]] == [
        (False, ("skip", "lr")),
        (True, ("stop",)),
        (True, ()),
    ]


def test_tensors_at_different_stages_get_separate_verdicts():
    engine = engine_for({"when": "amax > 1", "escalate": {"after": 1, "within": 5, "to": "bf16"}})
    verdicts = play(engine, amax=[[2, 0, 0], [2, 0, 2]])
    assert [(v.actions, v.tensors) for _, v in verdicts[1:]] == [(("bf16",), (0,)), (("alert",), (2,))]


def test_endless_skipping_ends_in_a_stop():
    verdicts = play(engine_for({"when": "nonfinite", "action": "skip"}), nonfinite=[1] * 56)
    assert actions(verdicts) == ["skip"] * 50 + ["rollback"] * 5 + ["stop"]
    assert verdicts[-1][1].escalated
    assert "rollback budget spent (5 within 500 steps)" in verdicts[-1][1].reason


def test_a_budget_counts_steps_and_refills():
    rule = {"when": "loss > 1", "action": "skip"}
    engine = engine_for(rule, rule, budgets={"skip": {"limit": 2, "within": 4, "then": "alert"}})
    assert actions(play(engine, loss=[2] * 5)) == ["skip"] * 4 + ["alert"] * 4 + ["skip"] * 2


@pytest.mark.parametrize(
    ("remedy", "wanted"), [("bf16", ["skip", "lr", "bf16"]), ("alert", ["rollback", "bf16+lr", "alert"])]
)
def test_a_diagnosed_remedy_overrules_guesses(remedy, wanted):
    engine = engine_for(
        {"when": "loss > 1", "action": "rollback"},
        {"when": "loss > 1", "action": ["bf16", "lr"]},
        {"when": 'cause == "precision"', "action": remedy},
    )
    assert actions(play(engine, loss=[2], cause=["precision"])) == wanted


def test_the_lr_ceiling_comes_from_before_the_fault():
    engine = engine_for({"when": "loss > 1", "action": "lr", "lr": {"ceiling": "2 * max(lr, 2)"}})
    verdicts = play(engine, loss=[2, 0, 0, 2, 2], lr=[1, 1, 1, 30, 30])
    assert [(v.lr.factor, v.lr.ceiling) for _, v in verdicts] == [(1, None), (1, 2), (1, 2)]


@pytest.mark.parametrize(
    ("when", "action", "troubled"),
    [
        ("loss > 1", "skip", True),
        ("amax > 1", "rollback", True),
        ("loss > 1", "bf16", False),
        ("step < 1", "skip", False),
    ],
)
def test_troubled_does_not_wait_for_the_streak(when, action, troubled):
    engine = engine_for({"when": when, "action": action, "for": 5})
    assert engine.step(frame(0, loss=2, amax=[2, 0, 0])) == []
    assert engine.troubled == troubled
    engine.step(frame(1, loss=0, amax=[0, 0, 0]))
    assert not engine.troubled


def test_watched_forget_and_rolled_back():
    engine = engine_for({"when": "amax > 1", "for": 3}, {"when": "kurtosis > 1", "for": 3})
    engine.step(frame(0, amax=[2, 2, 2], kurtosis=[NAN, NAN, 2]))
    assert engine.watched().tolist() == [2, 0, 1]
    engine.forget([2])
    assert engine.watched().tolist() == [0, 1]
    engine.rolled_back()
    assert engine.watched().tolist() == []


def test_forget_clears_only_those_windows_and_restart_clears_all():
    engine = engine_for("amax > 2 * mean(amax, 4)")
    play(engine, amax=[[1, 1, 1]] * 4)
    engine.forget([1])
    assert engine.step(frame(4, amax=[9, 9, 9]))[0].tensors == (0, 2)
    engine.restart()
    assert engine.step(frame(0, amax=[9, 9, 9])) == []


def test_run_windows_take_the_run_frame_and_not_one_ranks_values():
    engine = engine_for("loss > mean(loss, 1)")
    engine.match_tensors(frame(0, loss=100))
    engine.match_run(frame(0, loss=1))
    engine.commit(False)
    assert engine.step(frame(1, loss=2))[0].threshold == 1


def test_idle_and_unseen():
    engine = engine_for({"when": "rewrd > 1 or entropy > 1 or val_loss > 1", "layers": ["a.*", "*.mlp"]})
    engine.step(frame(0, reward=0, entropy=0))
    [idle], [unseen] = engine.rules.idle_patterns(engine.tensors), engine.unseen()
    assert "`*.mlp`" in idle and "`a.up`" in idle
    assert "`rewrd`" in unseen and "Did you mean `reward`" in unseen


BUSY = (
    {
        "when": "zscore(amax, 12) > 1",
        "for": 2,
        "cooldown": 3,
        "escalate": {"after": 2, "within": 30, "to": "lr"},
    },
    {"when": "amax > median(amax, 5) + noise(amax, 9) and loss > mean(loss, 6)"},
    {"when": "loss > 1.5 * median(loss, 9)", "action": "skip", "cooldown": 2},
)


@pytest.mark.parametrize("interrupt", ["save", "reload"])
def test_an_interrupted_engine_decides_like_an_undisturbed_one(interrupt):
    rules = ruleset(*BUSY, budgets={"skip": {"limit": 2, "within": 20}})
    steady, other, rng, seen = Engine(rules, TENSORS), Engine(rules, TENSORS), np.random.default_rng(0), set()
    for step in range(300):
        data = frame(step, loss=rng.lognormal(), amax=list(np.where(rng.random(3) < 0.2, NAN, rng.random(3))))
        wanted = [(v.rule, v.actions, v.tensors, v.reason) for v in steady.step(data)]
        assert [(v.rule, v.actions, v.tensors, v.reason) for v in other.step(data)] == wanted
        seen.update(verdict[1] for verdict in wanted)
        if step % 7 == 0 and interrupt == "save":
            state, other = json.dumps(other.state_dict()), Engine(rules, TENSORS)
            other.load_state_dict(json.loads(state))
        elif step % 7 == 0:
            other.reload(rules)
    assert seen >= {("alert",), ("lr",), ("skip",), ("rollback",)}


def test_state_follows_tensors_by_name():
    rules = ruleset("amax > 2 * mean(amax, 2)")
    old, new = Engine(rules, TENSORS), Engine(rules, [TENSORS[2], ("new", "input", ""), TENSORS[0]])
    play(old, amax=[[1, 1, 100]] * 2)
    new.load_state_dict(old.state_dict())
    assert new.step(frame(2, amax=[9, 9, 9]))[0].layers == ("a.up",)


def test_a_new_threshold_keeps_the_window_and_the_cooldown():
    engine = engine_for("loss > 9 * median(loss, 8)", {"when": "loss > 0", "cooldown": 100})
    play(engine, loss=[1] * 8)
    engine.reload(ruleset("loss > 2 * median(loss, 8)", {"when": "loss > 0.5", "cooldown": 100}, "amax > 1"))
    assert [v.rule for v in engine.step(frame(8, loss=3))] == ["r0"]


def test_the_engine_needs_neither_pydantic_nor_torch():
    script = """
import sys
sys.modules["pydantic"] = sys.modules["torch"] = None
from fp8guard.rules.engine import Engine
from fp8guard.rules.verdict import Frame
from fp8guard.rules.ruleset import Rule
from fp8guard.rules.ruleset import RuleSet
rules = RuleSet((Rule("high", "loss > 3", ("skip",)),))
print(len(rules.digest), Engine(rules).step(Frame(0, {"loss": 4.0}))[0].reason)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "12 loss 4 > 3\n"
