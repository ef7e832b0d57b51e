"""What every integration must do, in the real library, on real TE layers."""

import pytest

import fp8guard
from fp8guard.record.checkpoints import CheckpointRecord
from tests.support.toys import differing, interventions, journal

# Here once, rather than in each forked rank.
from tests.support.trainers import megatron, sweep, torchtitan  # noqa: F401
from tests.support.trainers.task import Job

TRAINERS = ("huggingface", "lightning", "accelerate", "megatron", "torchtitan")
every = pytest.mark.parametrize("trainer", TRAINERS)


def every_but(*names):
    return pytest.mark.parametrize("trainer", [name for name in TRAINERS if name not in names])


def rule(when, action, more=""):
    return f"  - {{name: at-{when.split()[-1]}, when: {when}, action: {action}{more}}}\n"


def same(run, index, other):
    return run.weights[index].equal(run.weights[other])


@every_but("megatron", "accelerate")  # test_megatron.py and test_run.py have those
def test_without_replay_a_trial_takes_batches_of_its_own(runs):
    guarded = runs.train(36, guard={"replay": False}, faults={20: "ruin"})

    (rollback,) = (event for event in journal(runs.run_dir) if event["action"] == "rollback")
    assert rollback["step"] == 30 and rollback["present_loss"] > 10 > 2.5 > rollback["snapshot_loss"]
    assert same(guarded, 31, rollback["restored_step"]) and guarded.losses[35] < 2.5


@every
def test_enforcing_on_a_healthy_run_is_bit_identical_and_sees_the_norm_before_clipping(runs):
    plain = runs.train(5, guard=False, accumulate=3, clip=0.01)
    guarded = runs.train(5, accumulate=3, clip=0.01)
    norms, losses = runs.series("grad_norm"), runs.series("loss")

    assert differing(plain.state, guarded.state) == [] and interventions(runs.run_dir) == []
    assert losses == pytest.approx([sum(plain.losses[3 * s + i] for i in range(3)) / 3 for s in range(5)])
    assert runs.trainer == "accelerate" or runs.series("tokens") == [3 * 64] * 5
    runs.train(1, accumulate=3, clip=None)
    assert min(norms) > 0.1 and runs.series("grad_norm") == pytest.approx(norms[:1])


@every
def test_a_nan_micro_batch_is_dropped_and_counted_while_the_schedule_advances(runs):
    healthy = runs.train(7, guard=False)
    run = runs.train(7, accumulate=2, faults={8: "nan"})

    assert {(step, action) for step, _, action in interventions(runs.run_dir)} == {(4, "skip")}
    assert same(run, 8, 10) and not same(run, 10, 12)
    assert float(run.state["0/step"]) == 6 and run.lr == healthy.lr
    assert all(tensor.isfinite().all() for tensor in run.state.values())
    assert run.figures["fp8guard/nonfinite_steps"] == run.figures["fp8guard/skipped_steps"] == 1


@every
def test_the_whole_accumulation_window_is_replayed_to_find_the_cause(runs):
    runs.train(11, accumulate=2, faults={16: "nan", 20: "glitch"})

    assert runs.causes() == {8: "data", 10: "transient"}


@every_but("torchtitan")
def test_a_loss_scalers_overflow_is_left_to_it_and_a_nan_loss_is_not(runs):
    job = {"faults": {3: "overflow"}, "loss_scaling": True}
    plain, guarded = runs.train(6, guard=False, **job), runs.train(6, **job)

    assert differing(plain.state, guarded.state) == [] and interventions(runs.run_dir) == []
    assert (guarded.loss_scale, guarded.lr) == (512, plain.lr)
    assert runs.series("grad_norm")[0] < 5  # unscaled

    rules = "extends: default\nrules:\n" + rule("step == 1", "skip")
    run = runs.train(6, rules, faults={3: "nan"}, loss_scaling=True, clip=None)
    assert {step for step, _, _ in interventions(runs.run_dir)} == {1, 3}
    assert same(run, 1, 2) and same(run, 3, 4) and not same(run, 4, 5) and run.loss_scale == 512


@every
def test_alert_lr_rescale_bf16_fp8_and_checkpoint_take_effect(runs):
    rules = "rules:\n" + "".join(
        (
            rule("amax > 0 and step == 1", "alert"),
            rule("step == 2", "lr", ", lr: {factor: 1.0e-9, steps: 1, ramp: 0}"),
            rule("step == 4", "rescale"),
            rule("step == 6", "bf16", ", layers: ['*first']"),
            rule("step == 8", "fp8"),
            rule("step == 10", "checkpoint"),
        )
    )
    run = runs.train(12, rules)
    done = [action for _, _, action in interventions(runs.run_dir)]

    assert done == ["alert", "lr", "rescale", "bf16", "fp8", "checkpoint"]
    moved = [(run.weights[step + 1] - run.weights[step]).abs().max() for step in (2, 3)]
    assert moved[0] < 1e-8 and moved[1] > 1e-3
    assert runs.series("fp8_layers")[5:] == [3, 3, 2, 2, 3, 3, 3]
    assert CheckpointRecord.read(runs.run_dir).listed()


@every
@pytest.mark.parametrize("ending", ["stopped", "failed"])
def test_the_guard_closes_when_training_raises(runs, ending):
    forked = runs.trainer in ("megatron", "torchtitan")
    error, text = (
        (fp8guard.TrainingStopped, "Stopped at step 2") if ending == "stopped" else (OSError, "disk")
    )
    with pytest.raises(pytest.fail.Exception if forked else error, match=text):
        runs.train(
            5, "rules:\n" + rule("step == 2", "stop"), faults={1: "raise"} if ending == "failed" else {}
        )

    assert runs.status() == ending


@every_but("megatron")
def test_the_trainers_checkpoint_carries_the_guards_state(runs):
    rules = "rules:\n" + rule("step == 1", "skip") + rule("step == 2", "bf16", ", layers: ['*first']")
    whole = runs.train(7, rules, save_at=4)
    resumed = runs.train(7, rules, save_at=4, resume=True, folder=runs.folder)

    assert list(resumed.losses) == [4, 5, 6] and differing(whole.state, resumed.state) == []
    assert resumed.figures == whole.figures
    assert resumed.figures["fp8guard/bf16_layers"] == resumed.figures["fp8guard/skipped_steps"] == 1
    assert len(interventions(runs.run_dir)) == 2


@every_but("megatron")
def test_a_checkpoint_from_an_unguarded_run_resumes_with_a_warning(runs, capfd):
    runs.train(3, guard=False, save_at=2)
    resumed = runs.train(3, save_at=2, resume=True, folder=runs.folder)

    assert list(resumed.losses) == [2] and "afresh" in capfd.readouterr().err


@pytest.mark.parametrize("trainer", ["huggingface", "lightning"])
def test_the_validation_loss_reaches_the_rules(runs):
    runs.train(5, "rules:\n" + rule("val_loss > 1", "alert"), evaluate_every=2)

    assert [step for step, _, _ in interventions(runs.run_dir)] == [2, 4]
    assert [1 < value < 3 for value in runs.series("val_loss")] == [True, True]


def test_a_dropped_trainer_frees_its_model_and_optimizer(tmp_path):
    assert sweep.train(Job(tmp_path, 2, guard={})) == []
