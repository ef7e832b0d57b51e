"""What the guard promises a hand-written loop: it gets forward, says what failed, and lets go."""

import contextlib
import gc
import itertools
import math
import random
import signal
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fp8guard
from fp8guard.record import RunReader
from tests.support.classifier import Classifier, lines
from tests.support.toys import Toy, differing
from tests.support.trackers import offline

either_way = pytest.mark.parametrize("replay", [False, True])
UNTRIED = "rules: [{name: r, when: loss > 3, for: 2, action: rollback}]"


def taken(run_dir):
    return {line["action"] for line in lines(run_dir)} - {None}


def ignored_labels(logits):
    return F.cross_entropy(logits, torch.full((len(logits),), -100))


def own_mask(logits):
    """Here the gradients are NaN too."""
    mask = torch.zeros(len(logits))
    return (logits.logsumexp(-1) * mask).sum() / mask.sum()


@either_way
@pytest.mark.parametrize(
    ("how", "count"),
    [
        *itertools.product(["ignored labels", "counted"], [4, 50, 60]),
        # These look like any other NaN, so they spend the budget of skips.
        *itertools.product(["own mask", "one micro-batch"], [4, 50]),
    ],
)
def test_fully_masked_batches_are_only_skipped(trained, run_dir, count, how, replay):
    job, guard = trained(40)
    before, x = job.weights(), torch.randn(8, 16)

    def masked():
        loss = (own_mask if how in ("own mask", "counted") else ignored_labels)(job.model(x))
        return loss + job.loss() if how == "one micro-batch" else loss

    for _ in range(count):
        (loss := masked()).backward()
        guard.observe(loss, 0 if how == "counted" else None)
        assert not guard.step(replay=masked if replay else None).updated
    assert differing(job.weights(), before) == []
    assert job.train(guard, 20, replay)[-1].updated
    assert taken(run_dir) <= {"skip", "alert"} and len(lines(run_dir, action="alert")) <= 1


@pytest.mark.parametrize("easy", [3, 5])
def test_slightly_harder_data_that_ends_just_as_its_trial_begins_is_not_rolled_back(trained, run_dir, easy):
    job, guard = trained(70)
    for step in range(50):
        job.noise = 2 if step % (6 + easy) < 6 else 1
        job.train(guard, 1)
    assert lines(run_dir, kind="trial") and not lines(run_dir, action="rollback")


DRAWS = {
    "torch": lambda: int(torch.randint(10**6, ())),
    "python": lambda: random.randrange(10**6),
    "numpy": lambda: int(np.random.randint(10**6)),
}


@either_way
@pytest.mark.parametrize("source", DRAWS)
def test_a_rollback_does_not_lead_into_the_same_batches_again(trained, run_dir, source, replay):
    job, guard = trained(0)
    drawn = []
    for _ in range(90):
        drawn.append(DRAWS[source]())
        job.step = drawn[-1]
        job.train(guard, 1, replay)
        if drawn[45:46] == drawn[-1:]:
            job.ruin()
    assert len(lines(run_dir, action="rollback")) == 1 and len(set(drawn)) == 90


def test_returns_to_one_state_escalate_however_slowly_they_come(trained, run_dir):
    rules = f"{UNTRIED}\nbudgets: {{rollback: {{limit: 3, within: 10}}}}"
    job, guard = trained(20, rules, snapshot_every=10_000)
    job.train(guard, 150)
    with pytest.raises(fp8guard.TrainingStopped, match="without getting further"):
        for _ in range(10):
            job.model[2].weight.data.mul_(-10)
            job.train(guard, 15)
    assert len(lines(run_dir, action="rollback")) == 3


class SecondCopy(Classifier):
    """The loop applies each update to a copy of the weights of which the guard knows nothing."""

    def __init__(self):
        super().__init__()
        self.copy = self.weights()
        self.optimizer.register_step_pre_hook(lambda *_: self.model.load_state_dict(self.copy) and None)
        self.optimizer.register_step_post_hook(lambda *_: self.copy.update(self.weights()))

    def ruin(self, factor=-1):
        self.copy["2.weight"].mul_(factor)


@either_way
@pytest.mark.parametrize("factor", [-1, math.nan])
@pytest.mark.parametrize("rules", [None, UNTRIED.replace("loss > 3", "loss > 3 or nonfinite")])
def test_a_restore_that_does_not_take_is_reported_and_not_repeated(trained, run_dir, rules, factor, replay):
    job, guard = trained(65, rules, SecondCopy())
    job.ruin(factor)
    with contextlib.suppress(fp8guard.TrainingStopped):
        job.train(guard, 40, replay)
    (failure,) = lines(run_dir, rule="rollback-failed")
    assert 0 < max(line["step"] for line in lines(run_dir, action="rollback")) <= failure["step"]
    assert not lines(run_dir, action="lr")


@either_way
@pytest.mark.parametrize("delay", range(3))
@pytest.mark.parametrize("change", ["labels", "nan"])
def test_data_that_changes_just_after_a_sound_restore_is_no_failure(trained, run_dir, change, delay, replay):
    job, guard = trained(65)
    job.ruin()
    while "rollback" not in job.train(guard, 1, replay)[0].actions:
        assert job.step < 90
    job.train(guard, delay, replay)
    teacher, job.teacher = job.teacher, -job.teacher
    if change == "nan":
        job.forward = lambda x: job.model(x * math.nan)
    job.train(guard, 6, replay)
    job.teacher, job.forward = teacher, job.model
    job.train(guard, 40, replay)
    assert not lines(run_dir, rule="rollback-failed") and not lines(run_dir, rule="rollback-ineffective")


def test_an_untried_rollback_under_harder_data_is_only_said_not_to_help(trained, run_dir):
    job, guard = trained(65, UNTRIED.replace("for: 2", "for: 2, cooldown: 100"))
    job.noise = 100
    job.train(guard, 10)
    assert [line["rule"] for line in lines(run_dir, action="alert")] == ["rollback-ineffective"]


def test_rollbacks_by_hand_under_noisy_data_never_fail(trained, run_dir):
    job, guard = trained(30, "extends: numerics")
    draw = random.Random(0)
    for _ in range(20):
        guard.snapshot()
        for _ in range(draw.randint(1, 6)):
            job.noise = draw.choice([1, 1, 3, 50])
            job.train(guard, 1)
        guard.rollback()
    assert not lines(run_dir, rule="rollback-failed")


@pytest.mark.parametrize("loop", ["no guard.step", "both steps", "despite a skip"])
def test_an_update_that_was_not_judged_is_an_alert(trained, run_dir, loop):
    job, guard = trained(5)
    assert not taken(run_dir)
    for _ in range(2):
        (loss := job.loss() * (math.nan if loop == "despite a skip" else 1)).backward()
        decision = guard.decide(loss) if loop == "despite a skip" else None
        job.optimizer.step()
        if decision:
            guard.finish(decision)
        elif loop == "both steps":
            guard.step(loss)
    assert len(lines(run_dir, rule="unjudged-update", action="alert")) == 1


@pytest.mark.parametrize("closed", [True, False])
@pytest.mark.parametrize("make", [Classifier, pytest.param(Toy, marks=pytest.mark.te)])
@pytest.mark.parametrize("checkpoint_every", [None, 10])
def test_a_closed_or_dropped_guard_frees_the_model_and_the_optimizer(run_dir, make, checkpoint_every, closed):
    job = make()
    options = {"run_dir": run_dir, "expect_fp8": False, "checkpoint_every": checkpoint_every}
    guard = fp8guard.attach(job.model, job.optimizer, **options)
    (job.train if make is Classifier else job.guarded)(guard, 11, replay=True)
    held = [weakref.ref(each) for each in (job.model, job.optimizer, *job.model.parameters())]
    if closed:
        guard.close()
    else:
        del guard
    del job
    gc.collect()
    assert not any(each() is not None for each in held)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert bool(list(run_dir.glob("checkpoints/*-step-1[01]"))) == bool(checkpoint_every)


@either_way
@pytest.mark.parametrize(("least_rise", "rollbacks"), [(0.05, 0), (0.0002, 1)])
def test_a_lowered_least_rise_reaches_the_trial(trained, run_dir, least_rise, rollbacks, replay):
    job = Classifier()
    job.loss = lambda: Classifier.loss(job) / 250
    rule = "{name: r, when: loss > 0.02, action: rollback, rollback: {trial: true}}"
    job, guard = trained(65, f"extends: default\nlet: {{least_rise: {least_rise}}}\nrules: [{rule}]", job)
    job.ruin()
    job.train(guard, 16, replay)
    assert len(lines(run_dir, action="rollback")) == rollbacks


@pytest.mark.parametrize("error", [SystemExit(0), KeyboardInterrupt(), ValueError()], ids=repr)
def test_only_a_crash_in_a_with_block_is_a_death(trained, run_dir, error):
    _, guard = trained(2)
    with pytest.raises(type(error)), guard:
        raise error
    assert RunReader(run_dir).health().status == ("dead" if isinstance(error, ValueError) else "finished")


def test_a_crash_is_a_failure_in_the_tracker_too(trained, monkeypatch, tmp_path):
    mlflow = pytest.importorskip("mlflow")
    for name, value in offline(tmp_path).items():
        monkeypatch.setenv(name, value)
    _, guard = trained(2, trackers="mlflow", name="crashed")
    with pytest.raises(ValueError, match="crash"), guard:
        raise ValueError("crash")
    (run,) = mlflow.search_runs(filter_string="run_name = 'crashed'", output_format="list")
    assert run.info.status == "FAILED"


def test_an_alert_of_the_guard_names_no_signal_whatever_its_text_says(trained, run_dir):
    trained(1, expect_fp8=True)
    (alert,) = lines(run_dir, rule="no-fp8-layers")
    assert "loss" in alert["reason"] and alert["signals"] == []
