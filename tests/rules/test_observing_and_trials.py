"""Verdicts that the engine does not act on: those of observing rules, and rollbacks that need a trial."""

from dataclasses import replace

import numpy as np
import pytest

from fp8guard.rules.resolver import Job
from tests.support.rule_runs import engine_for, fired, frame, play

TRIAL = {"action": "rollback", "rollback": {"trial": True}}
OBSERVE = {"action": "rollback", "mode": "observe"}
REBASE = {"escalate": {"after": 1, "within": 50, "to": "stop", "rebase": True}}


@pytest.mark.parametrize("extra", [{}, {"action": "skip"}, TRIAL, REBASE])
@pytest.mark.parametrize(
    "when", ["loss > median(loss, 9) + mean(gap, 9)", "amax > mean(amax, 9)", 'cause == "data"']
)
def test_an_observing_rule_changes_no_other_verdict(when, extra):
    others = [
        {"when": "loss > 1.5 * median(loss, 9) + mean(gap, 9)", "action": "skip"},
        {"when": "amax > mean(amax, 9)", "for": 2, "action": ["bf16", "rollback"]},
    ]
    rng, top = np.random.default_rng(0), {"let": {"gap": "loss - median(loss, 9)"}}
    series = {"loss": rng.lognormal(size=200), "amax": rng.random((200, 3)).tolist(), "cause": ["data"] * 200}
    both = play(engine_for(*others, {"when": when} | OBSERVE | extra, **top), **series)
    assert {(v.rule, v.observes) for _, v in both} == {("r0", False), ("r1", False), ("r2", True)}
    assert [(step, v) for step, v in both if not v.observes] == play(engine_for(*others, **top), **series)


@pytest.mark.parametrize(("options", "troubled"), [(OBSERVE, False), (TRIAL, True)])
def test_trouble_and_sampling(options, troubled):
    engine = engine_for({"when": "amax > 1", "for": 2} | options)
    engine.match_tensors(frame(0, amax=[0, 2, 0]))
    assert (engine.troubled, engine.watched().tolist()) == (troubled, [1] * troubled)


def test_a_trial_is_charged_only_once_it_is_won():
    engine = engine_for({"when": "loss > 1"} | TRIAL, budgets={"rollback": {"limit": 1}})
    verdicts = [verdict for _, verdict in play(engine, loss=[2] * 3)]
    assert [verdict.actions for verdict in verdicts] == [("rollback",)] * 3
    won = replace(verdicts[0], rollback=replace(verdicts[0].rollback, trial=False))
    assert [engine.resolve(step, [won], Job())[0].action for step in (3, 4)] == ["rollback", "stop"]


@pytest.mark.parametrize(
    ("guess", "diagnosis"), [(TRIAL, {"action": "skip"}), ({"action": "rollback"}, TRIAL)]
)
def test_a_trial_neither_overrules_nor_is_overruled(guess, diagnosis):
    engine = engine_for({"when": "loss > 1"} | guess, {"when": 'cause == "data"'} | diagnosis)
    assert engine.step(frame(0, loss=2, cause="data"))[0].actions == ("rollback",)


def test_in_a_log_a_trial_drops_nothing_and_clears_no_streak():
    engine = engine_for({"when": "loss > 1"} | TRIAL, {"when": "lr > 0", "for": 2}, "mfu > mean(mfu, 1)")
    verdicts = play(engine, loss=[2, 2], lr=[1, 1], mfu=[1, 2])
    assert [v.rule for step, v in verdicts if step == 1] == ["r0", "r1", "r2"]


@pytest.mark.parametrize("mode", ["enforce", "observe"])
@pytest.mark.parametrize(("baseline", "steps"), [("healthy", [18, 26]), ("all", [*range(18, 27)])])
def test_in_a_log_a_trial_accepts_the_new_level(mode, baseline, steps):
    rule = {"when": "loss > 2 * median(loss, 16, 3)", "for": 3, "baseline": baseline, "mode": mode} | TRIAL
    assert fired(engine_for(rule), loss=[1] * 16 + [5] * 8 + [50] * 3) == steps
