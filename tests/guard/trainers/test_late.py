"""A trainer that does not wait for the GPU by itself is not made to, unless its steps may be rerun."""

import importlib
import math
import random

import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

import fp8guard
from fp8guard.record.checkpoints import CheckpointRecord
from tests.support.device_jobs import DeviceJob
from tests.support.late import fused, judging_late
from tests.support.processes import as_under_torchrun, run_ranks
from tests.support.simulated_device import WAIT, SimulatedDevice
from tests.support.toys import differing, interventions, journal
from tests.support.trainers import accelerate, torchtitan
from tests.support.trainers.task import Task, batch

in_lightning = pytest.mark.parametrize("trainer", ["lightning"])
can_hold = pytest.mark.parametrize("trainer", ["accelerate", "lightning"])


@pytest.fixture
def late():
    with judging_late() as steps:
        yield steps


def without_replay(runs, **options):
    return {"replay": None if runs.trainer == "accelerate" else False, **options}


def train(runs, steps, rules=None, *, options=None, **job):
    return runs.train(steps, rules, guard=without_replay(runs, **options or {}), fused=True, **job)


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_a_healthy_step_of_accelerate_never_waits_for_its_own_work(tmp_path, mode):
    accelerate.fresh_state()
    accelerator = Accelerator(cpu=True, device_placement=False)
    with SimulatedDevice() as device:
        job = fused(DeviceJob(device, "delayed"))
        _, optimizer = accelerator.prepare(job.model, job.optimizer)
        with fp8guard.trainers.accelerate.attach(accelerator, run_dir=tmp_path, mode=mode):
            for step in range(8):
                device.take()
                for _ in range(1 + step % 2):
                    accelerator.backward(job.loss())
                accelerator.clip_grad_norm_(job.model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                seen = device.take()
                assert step < 2 or not seen.count(WAIT), seen.lines(WAIT)


@can_hold
@pytest.mark.parametrize("seed", range(2))
def test_late_and_same_step_judging_drop_the_same_updates(runs, late, seed):
    steps = random.Random(seed).sample(range(3, 20, 5), 3)
    faults = {2 * at + seed: kind for at, kind in zip(steps, ("nan", "overflow", "masked"), strict=True)}
    results = []
    for judge_late in (False, True):
        run = train(runs, 22, options={"judge_late": judge_late}, faults=faults, accumulate=2)
        results.append((run, interventions(runs.run_dir), runs.series("loss")[steps[2]]))
    (waited, expected, loss), (run, done, loss_late) = results

    assert done == expected and {step for step, _, _ in done} == set(steps[:2]) and set(steps) <= set(late)
    assert differing(waited.state, run.state) == [] and (run.lr, loss_late) == (waited.lr, loss)


@can_hold
def test_a_cut_of_the_rate_reaches_a_late_update_and_not_the_schedule(runs, late):
    rules = "rules: [{name: r, when: step == 1, action: lr, lr: {factor: 0.1, steps: 20}}]"
    waited = train(runs, 10, rules, options={"judge_late": False})
    run = train(runs, 10, rules)

    assert 9 in late and differing(waited.state, run.state) == [] and run.lr == waited.lr


@can_hold
@pytest.mark.parametrize("save_at", [None, 13])
def test_the_last_step_is_rolled_back_before_a_save_and_before_the_end(runs, late, save_at):
    run = train(runs, 13, faults={12: "weight jump"}, save_at=save_at)

    assert 12 in late and (12, "weight-jump", "rollback") in interventions(runs.run_dir)
    assert run.state["first.weight"].abs().max() < 4
    saved = CheckpointRecord.read(runs.run_dir).listed()
    assert [each.verdict for each in saved] == ["good"] * bool(save_at)


@can_hold
def test_a_stop_on_the_last_step_is_raised(runs, late):
    with pytest.raises(fp8guard.TrainingStopped, match="at step 5"):
        train(runs, 6, "rules: [{name: r, when: step == 5, action: stop}]")
    assert 5 in late and runs.status() == "stopped"


@pytest.mark.parametrize(
    "trainer, mode, is_late",
    [("lightning", "enforce", True), ("accelerate", "enforce", False), ("accelerate", "observe", True)],
)
def test_two_ranks_agree_and_save_with_a_step_open(runs, mode, is_late):
    loop, enforces = importlib.import_module(f"tests.support.trainers.{runs.trainer}"), mode == "enforce"

    def final(judge_late):
        options = without_replay(runs, judge_late=judge_late, mode=mode)
        job = runs.job(12, guard=options, faults={9: "nan"} if enforces else {}, fused=True, save_at=10)

        def main(rank):
            as_under_torchrun(rank)
            how = {"devices": 2, "strategy": DDPStrategy(cluster_environment=TorchElasticEnvironment())}
            with judging_late() as late:
                return loop.train(job, **how if runs.trainer == "lightning" else {}).state, late

        (first, late), (second, _) = run_ranks(2, main)
        assert differing(first, second) == [] and ({4, 9} <= set(late)) == (judge_late and is_late)
        saved = min(CheckpointRecord.read(runs.run_dir).listed(), key=lambda each: each.origin)
        return first, (interventions(runs.run_dir), saved.origin, saved.position["updates"])

    (waited, expected), (state, found) = final(False), final(True)
    assert differing(waited, state) == []
    assert found == expected == ([(4, "nonfinite", "skip")] * enforces, 10, 10 - enforces)


@pytest.mark.parametrize("trainer", ["torchtitan"])
def test_the_nan_at_which_an_observed_torchtitan_ends_is_in_the_record(runs):
    job = runs.job(6, guard={"replay": False, "mode": "observe"}, faults={4: "nan"})

    def main(_):
        with judging_late(), pytest.raises(RuntimeError, match="not finite"):
            torchtitan.train_here(job)

    run_ranks(1, main)
    assert any(each.get("rule") == "nonfinite" for each in journal(runs.run_dir))


@pytest.mark.parametrize(
    "trainer, why", [("accelerate", "replay"), ("lightning", "replay"), ("huggingface", "waits for the GPU")]
)
def test_the_first_message_says_why_it_waits(runs, late, why):
    runs.train(4, guard={"mode": "observe"})
    assert late == [] and why in journal(runs.run_dir)[0]["message"]


def test_an_update_that_raises_leaves_the_optimizer_as_it_was(tmp_path, late):
    accelerate.fresh_state()
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(4, 4)
    own = torch.optim.AdamW(model.parameters(), fused=True)
    model, optimizer = accelerator.prepare(model, own)
    guard = fp8guard.trainers.accelerate.attach(accelerator, run_dir=tmp_path, expect_fp8=False)
    with pytest.raises(KeyError), guard:
        for step in range(4):
            accelerator.backward(model(torch.ones(4)).square().sum())
            if step == 3:
                del own.param_groups[0]["eps"]
            optimizer.step()
    assert late == [2, 3] and not hasattr(own, "found_inf")


@in_lightning
@pytest.mark.parametrize("reader", ["on_validation_start", "on_train_epoch_end", "weights only"])
def test_lightnings_callbacks_never_meet_weights_that_await_a_rollback(runs, tmp_path, late, reader):
    seen, path = [], tmp_path / "weights.ckpt"

    def look(_trainer, module):
        seen.append(module.task.first.weight.abs().max().item())

    if reader == "weights only":
        callback = ModelCheckpoint(path.parent, path.stem, every_n_train_steps=13, save_weights_only=True)
    else:
        callback = LambdaCallback(**{reader: look})
    how = {"callbacks": [callback], "enable_checkpointing": reader == "weights only"}
    every = 13 if reader == "on_validation_start" else None
    train(runs, 13, faults={12: "weight jump"}, evaluate_every=every, how=how)

    seen = seen or [torch.load(path)["state_dict"]["task.first.weight"].abs().max()]
    assert 12 in late and max(seen) < 4


@in_lightning
def test_a_stop_that_a_periodic_save_finds_still_has_the_last_state_saved(runs, late):
    with pytest.raises(fp8guard.TrainingStopped):
        train(runs, 9, "rules: [{name: r, when: step == 5, action: stop}]", save_at=6)
    newest = max(each.origin for each in CheckpointRecord.read(runs.run_dir).listed())
    assert 5 in late and newest == len(runs.series("loss"))


@in_lightning
def test_a_save_between_two_micro_batches_leaves_a_rollback_to_the_end_of_their_step(runs, late):
    def save(trainer, _module, _output, _batch, index):
        if index == 26:
            trainer.save_checkpoint(runs.folder / "timed.ckpt")

    how = {"callbacks": [LambdaCallback(on_train_batch_end=save)]}
    train(runs, 15, faults={24: "weight jump"}, accumulate=2, how=how)
    assert 12 in late and [at for at, _, did in interventions(runs.run_dir) if did == "rollback"] == [13]


def two_part_model():
    accelerate.fresh_state()
    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)))
    return accelerator, model, [torch.optim.AdamW(part.parameters(), fused=True) for part in model]


@pytest.mark.parametrize("second_steps_at", [(0, 2, 4, 6, 7), (0, 1, 2, 3, 4, 5, 7)])
def test_an_optimizer_that_does_not_step_every_time_gets_no_bad_update(tmp_path, late, second_steps_at):
    accelerator, model, optimizers = two_part_model()
    first, second = accelerator.prepare(*optimizers)
    with fp8guard.trainers.accelerate.attach(accelerator, run_dir=tmp_path, expect_fp8=False):
        for step in range(8):
            accelerator.backward(model(torch.ones(4)).square().sum() * (math.nan if step == 6 else 1))
            for optimizer in (first, second) if step in second_steps_at else (first,):
                optimizer.step()
                optimizer.zero_grad()
    assert [each for each in interventions(tmp_path) if each[2] != "alert"] == [(6, "nonfinite", "skip")]


def test_the_last_step_is_rolled_back_before_a_later_optimizer_takes_over(tmp_path, late):
    accelerate.fresh_state()
    accelerator, task = Accelerator(cpu=True), Task({12: "weight jump"})
    model, first = accelerator.prepare(task, torch.optim.AdamW(task.parameters(), fused=True))
    with fp8guard.trainers.accelerate.attach(accelerator, run_dir=tmp_path, snapshot_every=4):
        for step in range(13):
            first.zero_grad()
            accelerator.backward(model(**batch(step))["loss"])
            first.step()
        second = accelerator.prepare(torch.optim.AdamW(task.parameters(), fused=True))
        second.zero_grad()
        accelerator.backward(model(**batch(13))["loss"])
        second.step()
    assert 12 in late and all(each.abs().max() < 4 for each in task.parameters())


@pytest.mark.parametrize("export", ["wait_for_everyone", "get_state_dict"])
def test_the_last_step_is_rolled_back_before_a_script_exports_its_model(tmp_path, late, export):
    accelerate.fresh_state()
    accelerator, task = Accelerator(cpu=True), Task({12: "weight jump"})
    model, optimizer = accelerator.prepare(task, torch.optim.AdamW(task.parameters(), fused=True))
    with fp8guard.trainers.accelerate.attach(accelerator, run_dir=tmp_path, snapshot_every=4):
        for step in range(13):
            accelerator.backward(model(**batch(step))["loss"])
            optimizer.step()
            optimizer.zero_grad()
        getattr(accelerator, export)(*[model] * (export == "get_state_dict"))
        assert 12 in late and task.first.weight.abs().max() < 4


def test_a_stop_that_one_model_raises_at_the_close_leaves_no_guard_open(tmp_path, late):
    accelerate.fresh_state()
    accelerator, rules = Accelerator(cpu=True), tmp_path / "rules.yaml"
    rules.write_text("rules: [{name: r, when: step == 4, action: stop}]")

    def prepared():
        model = torch.nn.Linear(4, 4)
        return accelerator.prepare(model, torch.optim.AdamW(model.parameters(), fused=True))

    def take(steps, model, optimizer):
        for _ in range(steps):
            accelerator.backward(model(torch.ones(4)).square().sum())
            optimizer.step()
            optimizer.zero_grad()

    pairs = [prepared()]
    options = {"run_dir": tmp_path / "run", "rules": rules, "expect_fp8": False}
    guards = [fp8guard.trainers.accelerate.attach(accelerator, **options)]
    take(1, *pairs[0])
    for steps in (5, 1):
        pairs.append(prepared())
        take(steps, *pairs[-1])
        guards.append(pairs[-1][1]._fp8guard_run.guard)
    with pytest.raises(fp8guard.TrainingStopped):
        guards[0].close()
    assert 4 in late and all(each.closed for each in guards)
