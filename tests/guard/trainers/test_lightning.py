import pickle
import types

import pytest
import torch
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import FSDPStrategy
from torch.utils.data import DataLoader

import fp8guard
from fp8guard.record import RunReader
from fp8guard.trainers.lightning import GuardCallback
from tests.support.toys import interventions
from tests.support.trainers.lightning import Module, build, fit


@pytest.fixture
def trainer():
    return "lightning"


class Manual(Module):
    """Two optimizers over one loss, as with Muon beside AdamW."""

    def __init__(self, faults=None, backward_between=False):
        super().__init__(faults)
        self.automatic_optimization, self.backward_between = False, backward_between

    def configure_optimizers(self):
        head = list(self.task.head.parameters())
        rest = [parameter for name, parameter in self.named_parameters() if "head" not in name]
        return torch.optim.AdamW(rest), torch.optim.SGD(head, lr=0.1)

    def training_step(self, batch, index):
        self.manual_backward(self.task(**batch)["loss"])
        for optimizer in self.optimizers():
            self.clip_gradients(optimizer, 1e-3, "norm")
            optimizer.step()
            optimizer.zero_grad()
            if self.backward_between:
                self.manual_backward(self.task(**batch)["loss"])


def test_one_verdict_holds_back_every_optimizer_of_a_manual_step(runs):
    job, module = runs.job(6, clip=None), Manual({1: "nan"})
    fit(build(job), module, job.batches())

    assert interventions(runs.run_dir) == [(1, "nonfinite", "skip")]
    assert runs.series("grad_norm")[0] > 0.1  # from before its own clipping
    assert module.task.weights[1].equal(module.task.weights[2])
    assert all(parameter.isfinite().all() for parameter in module.parameters())


def test_a_second_loss_between_optimizers_is_refused(runs):
    job = runs.job(2, clip=None)
    with pytest.raises(fp8guard.GuardError, match="one loss a step"):
        fit(build(job), Manual(backward_between=True), job.batches())


def test_a_replay_stays_out_of_logs_and_metrics(runs):
    class Counting(Module):
        def __init__(self, faults):
            super().__init__(faults)
            self.seen = torchmetrics.SumMetric()

        def training_step(self, batch, index):
            self.seen.update(1)
            self.log("passes", 1.0, on_step=False, on_epoch=True, reduce_fx="sum", batch_size=1)
            labels = batch.pop("labels")
            return {"loss": self.task(labels=labels, **batch)["loss"]}

    job, module = runs.job(3), Counting({1: "glitch"})
    built = build(job)
    fit(built, module, job.batches())

    assert runs.causes() == {1: "transient"}
    assert module.seen.compute() == built.callback_metrics["passes"] == 3


@pytest.mark.parametrize("loss_scaling", [False, True])
def test_a_step_without_a_loss_is_not_judged(runs, loss_scaling):
    class Skipping(Module):
        def training_step(self, batch, index):
            return None if index == 1 else super().training_step(batch, index)

    job = runs.job(3, loss_scaling=loss_scaling)
    fit(build(job), Skipping(), job.batches())

    assert len(runs.series("loss")) == 2 and interventions(runs.run_dir) == []


def test_the_callback_serves_a_second_fit_and_a_checkpoint_saved_after_it(runs):
    job, callback, module = runs.job(2, guard=False), GuardCallback(), Module({1: "nan"})
    fit(build(job, [callback]), module, job.batches())
    first, built = callback.guard, build(job, [callback])
    fit(built, module, job.batches())
    built.save_checkpoint(job.folder / "last.ckpt")
    saved = torch.load(job.folder / "last.ckpt", weights_only=True)["callbacks"]["GuardCallback"]

    assert callback.guard is not first and saved["counts"]["skipped_steps"] == 1
    assert "training_step" not in vars(built.strategy)
    assert pickle.loads(pickle.dumps(callback)).state_dict().keys() == saved.keys()


def test_val_loss_is_the_mean_of_several_loaders_and_the_run_is_named_after_the_experiment(runs):
    class Several(Module):
        def validation_step(self, batch, index, dataloader_idx):
            self.log("val_loss", 1.0 + dataloader_idx, batch_size=1)

    job = runs.job(2, evaluate_every=1)
    built = build(job, logger=CSVLogger(job.folder, name="sweep"))
    built.fit(Several(), iter(job.batches()), [DataLoader([0]), DataLoader([0])])
    reader = RunReader(job.folder / "sweep/version_0/fp8guard")

    assert reader.run_series("val_loss").values.tolist() == [1.5] and reader.name == "sweep-version_0"


def test_fsdp1_is_refused_before_it_starts():
    with pytest.raises(fp8guard.GuardError, match="FSDP1"):
        GuardCallback().setup(types.SimpleNamespace(strategy=FSDPStrategy()), None, "fit")


def test_a_strategy_that_runs_the_backward_pass_itself_is_refused(runs):
    class MegatronStrategy(FSDPStrategy):
        pass

    with pytest.raises(fp8guard.GuardError, match="NeMo"):
        GuardCallback().setup(types.SimpleNamespace(strategy=MegatronStrategy()), None, "fit")
    built = build(job := runs.job(2))
    built.fit_loop.epoch_loop.automatic_optimization._make_backward_fn = lambda _: None  # as NeMo does
    with pytest.raises(fp8guard.GuardError, match="outside Lightning"):
        fit(built, Module(), job.batches())


def test_a_manual_step_that_calls_backward_itself_is_judged_by_its_gradients(runs):
    job, module = runs.job(3, clip=None), Manual({1: "nan"})
    module.manual_backward = torch.Tensor.backward
    fit(build(job), module, job.batches())

    assert interventions(runs.run_dir) == [(0, "no-loss", "alert"), (1, "nonfinite", "skip")]
