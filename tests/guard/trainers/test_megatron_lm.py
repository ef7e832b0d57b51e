"""`install()` against an outline of Megatron-LM's loop. test_pretrain.py runs the real one."""

import gc
import sys
import types
import weakref
from unittest import mock

import pytest
import torch

import fp8guard
from tests.support.processes import run_ranks
from tests.support.toys import interventions, journal
from tests.support.trainers import megatron
from tests.support.trainers.task import ROWS


@pytest.fixture
def trainer():
    return "megatron"


def pretrain(job, checkpoint=None, **settings):
    """Returns the checkpoint that it ends with, and what it gave to TensorBoard and to Weights & Biases."""
    training, checkpointing = types.ModuleType("training"), types.ModuleType("checkpointing")
    args = types.SimpleNamespace(save=job.folder, wandb_exp_name="trial", tensorboard_log_interval=2)
    vars(args).update(load=None, ckpt_format="torch", async_save=False, no_save_optim=False, **settings)
    args.iteration = checkpoint["iteration"] if checkpoint else 0
    writer, wandb = mock.Mock(), mock.Mock()

    def train(model, optimizer, opt_param_scheduler):
        batches = iter(job.batches()[args.iteration :])
        for iteration in range(args.iteration, job.steps):
            model[0].zero_grad_buffer()
            optimizer.zero_grad()
            megatron.get_forward_backward_func()(
                forward_step_func=megatron.forward_step,
                data_iterator=batches,
                model=model,
                num_microbatches=1,
                seq_length=ROWS,
                micro_batch_size=1,
            )
            optimizer.step()
            training.training_log(iteration + 1)
            for loss in (1.0, 2.0):
                training.evaluate(loss)

    vars(training).update(
        get_args=lambda: args,
        get_tensorboard_writer=lambda: writer,
        get_wandb_writer=lambda: wandb,
        train=train,
        training_log=lambda iteration: None,
        evaluate=lambda loss: ({"aux": 9.0, "lm loss": torch.tensor(loss)}, None, False),
        save_checkpoint=lambda iteration: checkpointing.generate_state_dict(),
        load_checkpoint=lambda: None,
        checkpoint_and_decide_exit=lambda: False,
    )
    checkpointing.generate_state_dict = lambda: {"iteration": job.steps}
    checkpointing.cleanup_old_non_persistent_checkpoint = lambda: None
    checkpointing._load_base_checkpoint = lambda: (checkpoint, "", False, None)
    modules = {"megatron.training.training": training, "megatron.training.checkpointing": checkpointing}
    sys.modules.update(modules)  # in a forked rank
    with megatron.on_cpu():
        fp8guard.trainers.megatron_lm.install(rules=job.guard.get("rules"))
        model, optimizer, scheduler = megatron.build(job, check_for_nan_in_grad=True)
        checkpointing._load_base_checkpoint()
        training.train([model], optimizer, scheduler)
        return (
            training.save_checkpoint(job.steps),
            writer.add_scalar.call_args_list[0].args,
            wandb.log.call_args.args,
        )


def test_the_state_goes_through_its_checkpoints_and_the_figures_to_its_loggers(runs):
    first = runs.job(2, faults={1: "nan"})
    ((checkpoint, scalar, _),) = run_ranks(1, lambda _: pretrain(first))
    second = runs.job(4, folder=runs.folder)
    ((_, _, (figures, iteration)),) = run_ranks(1, lambda _: pretrain(second, checkpoint))

    assert interventions(runs.run_dir)[0] == (1, "nonfinite", "skip") and runs.name() == "trial"
    assert scalar == ("fp8guard/flagged_steps", 1, 2) and (figures["fp8guard/skipped_steps"], iteration) == (
        1,
        4,
    )
    assert len(runs.series("loss")) == 4 and runs.series("val_loss") == [1.5, 1.5]

    other = runs.job(4)
    run_ranks(1, lambda _: pretrain(other, checkpoint | {"fp8guard": 2 * checkpoint["fp8guard"]}))
    assert any("saved by 2 pipeline stages" in event["message"] for event in journal(runs.run_dir))

    other = runs.job(4)
    run_ranks(1, lambda _: pretrain(other, checkpoint, expert_model_parallel_size=2))
    assert any("another expert_model_parallel_size" in event["message"] for event in journal(runs.run_dir))


def test_a_nan_that_no_rule_drops_still_ends_the_job(runs):
    job = runs.job(2, "rules: []", faults={1: "nan"})
    with pytest.raises(pytest.fail.Exception, match="no rule dropped it"):
        run_ranks(1, lambda _: pretrain(job))

    assert runs.status() == "failed"


def test_an_interrupted_job_is_freed_and_is_not_recorded_as_finished(runs):
    job, watched = runs.job(3), []

    class Restart(BaseException):
        """As in-process restart raises it."""

    def interrupt(_batches, model):
        watched.extend(map(weakref.ref, (*model.modules(), *model.parameters())))
        raise Restart

    def main(_):
        with mock.patch.object(megatron, "forward_step", interrupt), pytest.raises(Restart):
            pretrain(job)
        gc.collect()
        return len(watched), sum(each() is not None for each in watched)

    ((count, alive),) = run_ranks(1, main)
    assert count > 0 == alive and runs.status() == "failed"
