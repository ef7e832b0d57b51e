"""torchtitan's own Trainer, engine, optimizer container and checkpointer."""

import dataclasses
from unittest import mock

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from examples.without_gpu.for_torchtitan import on_cpu

# isort: split
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TrainingMicrobatch
from torchtitan.components.loss import BaseLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.config import Configurable, ParallelismConfig, TrainingConfig
from torchtitan.models.base import BaseModel
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

import fp8guard.trainers
from tests.support.processes import run_ranks
from tests.support.trainers.task import LR, ROWS, Task, batch, outcome


class Model(BaseModel):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseModel.Config):
        faults: dict | None = None

        def get_nparams_and_flops(self, model, seq_len):
            return 1, 1

    def __init__(self, config):
        super().__init__()
        self.faults = config.faults

    def init_weights(self, **_):
        self.task = Task(self.faults)
        if (ranks := torch.distributed.get_world_size()) > 1:
            fully_shard(self.task, mesh=init_device_mesh("cpu", (ranks,)))

    def parallelize(self, **_):
        return self

    def _apply_fsdp(self, **_):
        raise NotImplementedError

    def preprocess_inputs(self, inputs, **_):
        return inputs, inputs["labels"], {}, {}

    def forward(self, inputs):
        return self.task(**inputs)["loss"]

    def state_dict(self, *args, **kwargs):
        """DCP cannot load TE's pickled scales, whose size changes. The guard's state holds them."""
        return {
            n: t for n, t in super().state_dict(*args, **kwargs).items() if not n.endswith("_extra_state")
        }


class Loss(BaseLoss):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseLoss.Config):
        pass

    def __init__(self, config):
        self.fn = lambda loss, labels: loss * len(labels)


class Rows(TrainingMicrobatch):
    def __init__(self, index):
        self.index = index
        self.loss_token_counts = self.routing_token_counts = torch.tensor(ROWS)

    def as_input_dict(self):
        return batch(self.index)


class Loader(BaseDataLoader):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_world_size, dp_rank, **_):
        self.read, self.rank, self.ranks = 0, dp_rank, dp_world_size

    def __iter__(self):
        while True:
            self.read += 1
            yield Rows((self.read - 1) * self.ranks + self.rank)

    def state_dict(self):
        return {"read": self.read, "rng": torch.get_rng_state()}

    def load_state_dict(self, state):
        self.read = state["read"]
        torch.set_rng_state(state["rng"])


class NoTokenizer(Configurable):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        pass

    def __init__(self, config, **_):
        pass


def build(job, checkpointer=CheckpointManager.Config, **optim):
    saving = {"interval": job.save_at, "keep_latest_k": 0, "load_step": job.save_at if job.resume else -1}
    return Trainer.Config(
        model=Model.Config(faults=job.faults),
        loss=Loss.Config(),
        dataloader=Loader.Config(),
        tokenizer=NoTokenizer.Config(),
        dump_folder=str(job.folder),
        activation_remat=None,
        checkpointer=checkpointer(**saving) if job.save_at else None,
        metrics=MetricsProcessor.Config(log_freq=1),
        parallelism=ParallelismConfig(),
        training=TrainingConfig(
            steps=job.steps,
            max_context_length=ROWS,
            num_tokens_per_microbatch_per_dp_rank=ROWS,
            num_tokens_per_train_step=ROWS * job.accumulate * torch.distributed.get_world_size(),
        ),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=LR)]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=2),
            max_norm=job.clip or float("inf"),
            **optim,
        ),
    ).build()


def train_here(job, **optim):
    # Its Trainer pauses for two seconds at the end.
    with on_cpu(), mock.patch("torchtitan.trainer.time", mock.Mock(perf_counter=lambda: 1.0)):
        trainer = build(job, **optim)
        logged = []
        trainer.metrics_processor.logger.log = lambda metrics, step: logged.append(metrics)
        if job.guard is not None:
            fp8guard.trainers.torchtitan.attach(trainer, **job.guard)
        trainer.train()
        trainer.close()
    engine = trainer.engine
    ema = [] if engine.optim.ema is None else [engine.optim.ema]
    result = outcome(engine.model_parts[0].task, engine.optim.optimizers.optimizers, logged)
    result.state |= {n: t for each in ema for n, t in each.state_dict().items() if torch.is_tensor(t)}
    return result


def train(job, **optim):
    return run_ranks(1, lambda _: train_here(job, **optim))[0]
