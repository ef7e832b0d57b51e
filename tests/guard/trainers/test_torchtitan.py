import functools
import gc
import weakref

import pytest
import torch

from tests.support.trainers.torchtitan import build, on_cpu, train_here

# isort: split
from torchtitan.components.checkpointer import CheckpointManager, torch_checkpointing
from torchtitan.components.checkpointer.torch_checkpointing import (
    LocalFileSystemStorageConfig,
    TorchCheckpointingManager,
)
from torchtitan.components.optim import EMA

import fp8guard
from fp8guard.record.checkpoints import CheckpointRecord, fingerprint
from tests.support.processes import run_ranks
from tests.support.toys import journal
from tests.support.trainers.task import batch


@pytest.fixture
def trainer():
    return "torchtitan"


def test_a_rollback_takes_ruined_weights_out_of_the_ema(runs):
    rules = "rules:\n  - {name: back, when: step == 7, action: rollback}\n"
    run = runs.train(8, rules, faults={6: "ruin"}, how={"ema": EMA.Config(decays=[0.5])})
    (average,) = [tensor for name, tensor in run.state.items() if "head.weight.ema" in name]

    assert run.weights[7].abs().max() > 4 and (average - run.state["head.weight"]).abs().max() < 0.02


def test_under_fsdp_the_ranks_losses_add_up_and_one_ranks_nan_is_dropped(runs):
    job = runs.job(3, faults={3: "glitch"})
    first, second = run_ranks(2, lambda _: train_here(job).losses)

    assert runs.series("loss")[::2] == pytest.approx([(first[i] + second[i + 1]) / 2 for i in (0, 4)])
    assert runs.series("tokens") == [128] * 3 and runs.causes() == {1: "transient"}


def test_its_assert_still_ends_an_observed_run(runs):
    with pytest.raises(pytest.fail.Exception, match="not finite"):
        runs.train(2, guard={"mode": "observe"}, faults={1: "nan"})

    assert runs.status() == "failed" and runs.causes()


def test_the_validation_loss_reaches_the_rules(runs):
    job = runs.job(1)

    def train(_):
        with on_cpu():
            built = build(job)
            with fp8guard.trainers.torchtitan.attach(built):
                built.metrics_processor.reset()
                built.metrics_processor.log_validation(loss=1.5, step=0)
                built.train_step(built.microbatch_generator(built.dataloader))

    run_ranks(1, train)
    assert runs.series("val_loss") == [1.5]


def test_the_container_alone_and_a_captured_optimizer(runs):
    job = runs.job(2, faults={0: "nan"})

    def train(_):
        with on_cpu():
            built = build(job)
        optim, (model,) = built.engine.optim, built.engine.model_parts
        optim.config.enable_cuda_graph, optim._run_update = True, lambda loss: None
        with pytest.raises(fp8guard.GuardError, match="enable_cuda_graph=False"):
            fp8guard.trainers.torchtitan.attach(built)
        updated = []
        with fp8guard.attach(
            [model], optim.optimizers, run_dir=runs.run_dir, scheduler=optim.lr_schedulers
        ) as guard:
            for index in range(2):
                (loss := model(batch(index))).backward()
                updated.append(guard.step(loss).updated)
        return updated, optim.lr_schedulers.state_dict()["last_epoch"]

    assert run_ranks(1, train) == [([False, True], 2)]


def test_a_closed_trainer_is_freed_though_its_guard_is_kept(runs):
    job = runs.job(1)

    def train(_):
        with on_cpu():
            built = build(job, ema=EMA.Config(decays=[0.5]))
            with fp8guard.trainers.torchtitan.attach(built) as guard:
                built.metrics_processor.reset()
                built.train_step(built.microbatch_generator(built.dataloader))
        model = weakref.ref(built.engine.model_parts[0])
        del built
        gc.collect()
        return model() is None and guard.steps == 1

    assert run_ranks(1, train) == [True]


def test_a_rollback_leaves_the_emas_tensors_where_they_are(runs):
    job = runs.job(1)

    def train(_):
        with on_cpu():
            built = build(job, ema=EMA.Config(decays=[0.5]))
        with fp8guard.trainers.torchtitan.attach(built) as guard:
            before = [each for each in built.engine.optim.ema.state_dict().values() if torch.is_tensor(each)]
            guard.snapshot()
            before[0].fill_(7)
            guard.rollback()
            after = [each for each in built.engine.optim.ema.state_dict().values() if torch.is_tensor(each)]
        return [each.data_ptr() for each in before] == [each.data_ptr() for each in after], before[
            0
        ].max() < 7

    assert run_ranks(1, train) == [(True, True)]


@pytest.fixture
def torch_checkpointer(monkeypatch):
    """With no process of its own, and no direct I/O, which not every file system has."""
    buffered = LocalFileSystemStorageConfig(use_direct_io=False)
    init = functools.partialmethod(TorchCheckpointingManager.__init__, storage_config=buffered)
    monkeypatch.setattr(TorchCheckpointingManager, "__init__", init)
    monkeypatch.setattr(torch_checkpointing, "_async_save_config", torch_checkpointing._sync_save_config)
    return TorchCheckpointingManager.Config


@pytest.mark.parametrize("kind", ["asynchronous", "torch_checkpointing"])
def test_two_ranks_go_back_to_a_checkpoint_and_a_later_job_gets_past_a_bad_one(
    runs, kind, torch_checkpointer
):
    asynchronous = functools.partial(CheckpointManager.Config, async_mode="async")
    checkpointer = asynchronous if kind == "asynchronous" else torch_checkpointer
    rules, how = "rules: [{name: back, when: step == 10, action: rollback}]", {"snapshot_every": 0}
    first = runs.job(14, rules, guard=how, save_at=4)
    second = runs.job(9, guard=how, save_at=4, resume=True, folder=runs.folder)

    def train(job):
        ranks = run_ranks(
            2 if kind == "asynchronous" else 1, lambda _: train_here(job, checkpointer=checkpointer)
        )
        return ranks[0], {each.step: each.verdict for each in CheckpointRecord.read(runs.run_dir).listed()}

    run, verdicts = train(first)
    (restored,) = (event["restored_step"] for event in journal(runs.run_dir) if event["action"] == "rollback")
    ranks = max(run.losses) // 13
    assert restored == 4 and run.weights[11 * ranks].equal(run.weights[4 * ranks])
    assert (verdicts[4], verdicts[8], verdicts[11]) == ("good", "bad", "good")
    if kind == "asynchronous":
        assert train(second)[1][8] != "bad"
        return
    bad = runs.folder / "checkpoint/step-8"
    before = fingerprint(bad)
    assert train(second)[1][9] != "bad"
    train(runs.job(8, guard=how, save_at=4, resume=True, folder=runs.folder))
    assert fingerprint(bad) == before
    assert sorted(each.name for each in bad.parent.glob("step-8*")) == ["step-8", "step-8.2"]


@pytest.mark.parametrize(
    ("kind", "guarded_first"),
    [("remote", True), ("torch_checkpointing", True), ("torch_checkpointing", False)],
)
def test_it_resumes_from_checkpoints_that_have_no_local_metadata_file(
    runs, kind, guarded_first, torch_checkpointer
):
    rules = "rules: [{name: drop, when: step == 1, action: skip}]"
    first = runs.job(3, rules, guard=guarded_first, save_at=2)
    second = runs.job(4, rules, save_at=2, resume=True, folder=runs.folder)
    remote = functools.partial(CheckpointManager.Config, folder="memory://bucket/run")
    checkpointer = remote if kind == "remote" else torch_checkpointer

    def train(_):
        train_here(first, checkpointer=checkpointer)
        return train_here(second, checkpointer=checkpointer)

    (resumed,) = run_ranks(1, train)
    assert list(resumed.losses) == [2, 3] and len(runs.series("loss")) == (4 if guarded_first else 2)
    assert any("afresh" in event["message"] for event in journal(runs.run_dir)) != guarded_first
