"""Any valid rule, under any budget, trial and mode, through real steps."""

import contextlib
import itertools
import math
import os
import random
from typing import NamedTuple

import pytest
import torch
import yaml

import fp8guard
from fp8guard.rules.catalog import ACTION_SPECS, ACTIONS
from tests.support.classifier import Classifier, lines
from tests.support.toys import Toy, differing

HEALTHY, FAULTY = 8, 18
BUDGETED = [name for name, spec in ACTION_SPECS.items() if spec.budget]
BUDGETS = {
    "ample": {},
    "spent": {name: {"limit": 1} for name in BUDGETED},
    "to alerts": {name: {"limit": 0, "then": "alert"} for name in BUDGETED},
    "to a rescale": {"skip": {"limit": 1}, "rollback": {"limit": 0, "then": "rescale"}},
}


class Case(NamedTuple):
    action: tuple
    escalation: str | None
    budget: str
    trial: bool | str
    mode: str
    snapshots: bool
    fault: str
    replay: bool


AXES = Case(
    action=[(a,) for a in ACTIONS] + [("skip", a) for a in ACTIONS if a != "skip"] + [("lr", "rollback")],
    escalation=[None, "skip", "rollback", "bf16", "stop"],
    budget=list(BUDGETS),
    trial=[False, True, "if-possible"],
    mode=["enforce", "observe"],
    snapshots=[True, False],
    fault=["nan", "hard data", "ruin"],
    replay=[False, True],
)


def pairwise_cases():
    """Every two values of two axes meet in some case. SWEEP_CASES=N draws N cases at random instead."""
    draw = random.Random(0)

    def one():
        return Case(*map(draw.choice, AXES))

    if count := int(os.environ.get("SWEEP_CASES", 0)):
        return [one() for _ in range(count)]

    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    values = [[(axis, value) for value in choices] for axis, choices in enumerate(AXES)]
    left = {pair for two in itertools.combinations(values, 2) for pair in itertools.product(*two)}
    cases = []
    while left:
        cases.append(max((one() for _ in range(30)), key=lambda case: len(pairs(case) & left)))
        left -= pairs(cases[-1])
    return cases


def rules_of(case):
    rule = {"name": "r", "when": "nonfinite or loss > 3", "action": list(case.action)}
    rule["rollback"] = {"trial": case.trial}
    if case.escalation:
        rule["escalate"] = {"after": 3, "within": 20, "to": case.escalation}
    return yaml.safe_dump({"rules": [rule], "budgets": BUDGETS[case.budget]})


def train(job, fault, step):
    """Yields what `step` returns, and whether the weights have moved."""
    for job.step in range(HEALTHY + FAULTY):
        faulty = job.step >= HEALTHY
        if fault == "ruin" and job.step == HEALTHY:
            job.model[2].weight.data.mul_(-10)
        factor = {"nan": math.nan, "hard data": 4, "ruin": 1}[fault] if faulty else 1

        def loss(factor=factor):
            return job.loss() * factor

        job.rates.clear()
        (value := loss()).backward()
        yield step(value, loss), bool(job.rates)


def unguarded(fault):
    job = Classifier()

    def step(*_):
        job.optimizer.step()
        job.optimizer.zero_grad()

    list(train(job, fault, step))
    return job.weights()


def check(case, folder):
    job, steps = Classifier(), []
    (folder / "rules.yaml").write_text(rules_of(case))
    options = {"rules": folder / "rules.yaml", "mode": case.mode, "snapshot_every": 2 * case.snapshots}
    guard = fp8guard.attach(job.model, job.optimizer, run_dir=folder, expect_fp8=False, **options)
    with contextlib.suppress(fp8guard.TrainingStopped), guard:
        for each in train(
            job, case.fault, lambda loss, again: guard.step(loss, again if case.replay else None)
        ):
            steps.append(each)

    assert lines(folder, rule="r") or set(case.action) <= {"fp8", "restore-recipe"}
    if case.mode == "observe":
        assert len(steps) == HEALTHY + FAULTY and not any(decision.actions for decision, _ in steps)
        assert differing(job.weights(), unguarded(case.fault)) == []
        return
    assert all(decision.updated == updated for decision, updated in steps)
    assert len(steps) == HEALTHY + FAULTY or lines(folder, action="stop")
    # A spent budget ends the skipping of finite steps, which is what it is for.
    if "skip" in case.action and (case.budget == "ample" or case.fault == "nan"):
        for decision, updated in steps[: HEALTHY + 3] if case.escalation else steps:
            assert not updated or decision.signals["loss"] <= 3
    if case.fault == "nan" and "rollback" in case.action and case.escalation != "bf16":
        assert all(weight.isfinite().all() for weight in job.weights().values())
    if case.trial is True or (case.trial and case.snapshots):
        for rollback in lines(folder, action="rollback"):
            assert case.fault == "ruin" and rollback["snapshot_loss"] < rollback["present_loss"]


@pytest.mark.parametrize("case", pairwise_cases(), ids=lambda case: "-".join(map(str, case)))
def test_no_rule_raises_lets_a_skipped_update_land_or_rolls_back_untried(case, tmp_path):
    check(case, tmp_path)


@pytest.mark.te
@pytest.mark.parametrize("mode", AXES.mode)
def test_every_action_at_once_on_fp8_layers_runs_through_its_budget(attach, run_dir, mode):
    rules = [{"name": a, "when": "step > 5", "action": ["skip", a]} for a in ACTIONS if a != "stop"]
    toy, plain = Toy(), Toy()
    guard = attach(toy, yaml.safe_dump({"rules": rules, "budgets": BUDGETS["spent"]}), mode=mode)
    torch.manual_seed(0)
    with contextlib.suppress(fp8guard.TrainingStopped):
        toy.guarded(guard, 10)
    assert {"rescale", "bf16", "rollback", "stop"} <= {line["action"] for line in lines(run_dir)}
    if mode == "observe":
        torch.manual_seed(0)
        plain.plain(10)
        assert differing(toy.learned(), plain.learned()) == []


def nan_steps(job, guard, count):
    for _ in range(count):
        (loss := job.loss() * math.nan).backward()
        yield guard.step(loss)


def test_a_spent_skip_budget_leads_to_a_trial_and_not_to_a_crash(trained, run_dir):
    rule = "action: skip, rollback: {trial: true}, escalate: {after: 500, within: 900, to: rollback}"
    job, guard = trained(40, f"rules: [{{name: r, when: loss > 3, {rule}}}]")
    job.ruin()
    decisions = job.train(guard, 70)
    (rollback,) = lines(run_dir, action="rollback")
    assert "skip budget spent" in rollback["reason"] and rollback["snapshot_loss"] < rollback["present_loss"]
    assert decisions[-1].updated


def test_a_rollback_in_place_of_an_impossible_rescale_still_needs_its_trial(trained, run_dir):
    rule = "action: rescale, rollback: {trial: true}, escalate: {after: 500, within: 900, to: rollback}"
    job, guard = trained(40, f"rules: [{{name: r, when: loss > 3, {rule}}}]")
    job.noise = 30
    job.train(guard, 20)
    assert lines(run_dir, kind="trial") and not lines(run_dir, action="rollback")


@pytest.mark.parametrize("snapshot_every", [0, 10])
def test_a_trial_does_not_withhold_the_skip_of_its_rule(trained, snapshot_every):
    rules = "rules: [{name: r, when: nonfinite, action: [skip, rollback], rollback: {trial: true}}]"
    job, guard = trained(40, rules, snapshot_every=snapshot_every)
    before = job.weights()
    assert not any(decision.updated for decision in nan_steps(job, guard, 3))
    assert differing(before, job.weights()) == []


def test_trials_that_are_lost_again_and_again_on_nan_end_in_a_stop(trained):
    job, guard = trained(40, "rules: [{name: r, when: nonfinite, action: rollback, rollback: {trial: true}}]")
    with pytest.raises(fp8guard.TrainingStopped, match="rollback budget spent"):
        list(nan_steps(job, guard, 100))
    assert job.updates == 40
