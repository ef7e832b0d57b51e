"""An Accelerate script that trains more than one model."""

import gc
import math
import weakref

import pytest
import torch
from accelerate import Accelerator

import fp8guard
from fp8guard.record import RunReader
from fp8guard.trainers.accelerate import attach
from tests.support.toys import interventions
from tests.support.trainers.accelerate import fresh_state
from tests.support.trainers.regression import QUICK, Regression, flat, rows
from tests.support.trainers.task import Task, batch


class Script:
    def __init__(self, folder):
        fresh_state()
        self.accelerator = Accelerator(cpu=True, project_dir=folder)
        self.first, self.second = folder / "fp8guard", folder / "fp8guard-2"

    def prepare(self, model):
        return self.accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

    def backward(self, model, *, bad=False):
        loss = model(**rows(0))["loss"] * (math.nan if bad else 1)
        self.accelerator.backward(loss)
        return loss.item()

    def update(self, *pairs):
        for model, optimizer in pairs:
            self.accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    def train(self, pair, steps, bad=()):
        return [(self.backward(pair[0], bad=step in bad), self.update(pair))[0] for step in range(steps)]


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


def losses(run_dir):
    return RunReader(run_dir).run_series("loss").values.tolist()


def status(run_dir):
    return RunReader(run_dir).state()["status"]


def skipped(run_dir):
    assert {action for _, _, action in interventions(run_dir)} <= {"skip"}
    return [step for step, _, _ in interventions(run_dir)]


@pytest.mark.parametrize("prepared", ["first", "second", "later"])
def test_a_probe_gets_its_own_guard_which_closes_while_the_main_model_trains_on(script, prepared):
    probe = script.prepare(Regression(4)) if prepared == "first" else None
    main = script.prepare(Regression())
    probe = script.prepare(Regression(4)) if prepared == "second" else probe
    with attach(script.accelerator, **QUICK) as guard:
        seen = script.train(main, 5)
        probe = probe or script.prepare(Regression(4))
        probed = script.train(probe, 4, bad=[2])
        seen += script.train(main, 20, bad=[3])
        assert status(script.second) == "finished" and guard.steps == 25
        probed += script.train(probe, 2, bad=[1])

    assert losses(script.first) == pytest.approx(seen, nan_ok=True) and skipped(script.first) == [8]
    assert losses(script.second) == pytest.approx(probed, nan_ok=True) and skipped(script.second) == [2, 5]
    assert status(script.first) == status(script.second) == "finished"
    assert flat([*main[0].parameters(), *probe[0].parameters()]).isfinite().all()


def test_each_loss_of_a_step_goes_to_the_model_that_it_trains_and_a_restart_keeps_them_apart(tmp_path):
    for resumed in (False, True):
        script = Script(tmp_path)
        main, probe = script.prepare(Regression()), script.prepare(Regression(4))
        with attach(script.accelerator, **QUICK) as guard:
            if resumed:
                script.accelerator.load_state(tmp_path / "saved")
            for step in range(3):
                script.backward(main[0])
                script.backward(probe[0], bad=step == 1)
                script.update(probe, main)
            script.accelerator.save_state(tmp_path / "saved")

    assert guard.steps == 6 and skipped(script.first) == [] and skipped(script.second) == [1, 4]


def test_two_models_with_one_loss_share_a_guard(script):
    one, other = script.prepare(Regression()), script.prepare(Regression())
    with attach(script.accelerator, **QUICK):
        for step in range(3):
            both = one[0](**rows(0))["loss"] + other[0](**rows(0))["loss"] * (math.nan if step == 1 else 1)
            script.accelerator.backward(both)
            script.update(one, other)

    assert skipped(script.first) == [1] and not script.second.exists()


def test_a_gans_generator_loss_passes_through_the_critic_and_is_not_the_critics(script):
    generator, critic = script.prepare(Regression()), script.prepare(Regression(4))
    with attach(script.accelerator, **QUICK):
        seen = []
        for _ in range(4):
            script.accelerator.backward(generator[0](**rows(0))["loss"] + critic[0](**rows(1))["loss"])
            script.update(generator)
            critic[0].zero_grad()
            seen += script.train(critic, 1)

    assert losses(script.second) == pytest.approx(seen) and len(losses(script.first)) == 4


def test_two_optimizers_that_take_turns_on_one_model_are_refused(script):
    model = script.accelerator.prepare(Regression())
    parts = [script.accelerator.prepare(torch.optim.SGD(each.parameters())) for each in model.children()]
    with pytest.raises(fp8guard.GuardError, match="take turns"), attach(script.accelerator, **QUICK):
        for optimizer in parts * 2:
            script.train((model, optimizer), 1)


@pytest.mark.parametrize("part", ["", "head"])
def test_a_later_optimizer_of_the_same_fp8_model_is_guarded(script, part):
    model, optimizer = script.prepare(Task({5: "nan"}))
    with attach(script.accelerator, snapshot_every=4) as guard:
        for step in range(8):
            if step == 3:
                optimizer = script.accelerator.prepare(
                    torch.optim.SGD(model.get_submodule(part).parameters())
                )
            script.accelerator.backward(model(**batch(step))["loss"])
            script.update((model, optimizer))
            model.zero_grad()
        assert guard.figures()["fp8guard/skipped_steps"] == 1

    assert len(skipped(script.first)) == 1 and flat(model.parameters()).isfinite().all()


def test_models_that_the_script_drops_are_freed_while_the_main_one_trains_on(script):
    main = script.prepare(Regression())
    with attach(script.accelerator, **QUICK):
        script.train(probe := script.prepare(Regression(4)), 2)
        left = [weakref.ref(each) for each in (probe[0], probe[1].optimizer)]
        del probe
        script.accelerator.free_memory()
        gc.collect()
        assert [each() for each in left] == [None, None] and status(script.second) == "finished"
        script.train(main, 3, bad=[1])

    assert skipped(script.first) == [1]
