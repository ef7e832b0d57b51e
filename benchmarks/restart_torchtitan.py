"""The job of `restart_jobs.py` under torchtitan's Trainer and checkpointer."""

import dataclasses
import sys
from pathlib import Path
from unittest import mock

from examples.without_gpu.for_torchtitan import on_cpu

# isort: split
import torch
import torch.distributed as dist
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TrainingMicrobatch
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.config import Configurable, TrainingConfig
from torchtitan.models.base import BaseModel
from torchtitan.trainer import Trainer

from benchmarks.restart_jobs import LR, Job, Net, batch

ROWS = 256
config_class = dataclasses.dataclass(kw_only=True, slots=True)


class Model(BaseModel):
    @config_class
    class Config(BaseModel.Config):
        fp8: bool = False

        def get_nparams_and_flops(self, model, seq_len):
            return 1, 1

    def __init__(self, config):
        super().__init__()
        self.fp8 = config.fp8

    def init_weights(self, **_):
        self.net = Net(self.fp8)

    def parallelize(self, **_):
        return self

    def _apply_fsdp(self, **_):
        raise NotImplementedError

    def preprocess_inputs(self, inputs, **_):
        return inputs["x"], inputs["labels"], {}, {}

    def forward(self, x):
        return self.net.head(self.net.body(x))


class Rows(TrainingMicrobatch):
    def __init__(self, index):
        self.index = index
        self.loss_token_counts = self.routing_token_counts = torch.tensor(ROWS)

    def as_input_dict(self):
        return batch(self.index, ROWS)


class Loader(BaseDataLoader):
    @config_class
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, **_):
        self.read = 0

    def __iter__(self):
        while True:
            self.read += 1
            yield Rows(self.read - 1)

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]


class NoTokenizer(Configurable):
    @config_class
    class Config(Configurable.Config):
        pass

    def __init__(self, config, **_):
        pass


def _configuration(job: Job, async_mode: str) -> Trainer.Config:
    return Trainer.Config(
        model=Model.Config(fp8=job.fp8),
        loss=CrossEntropyLoss.Config(),
        dataloader=Loader.Config(),
        tokenizer=NoTokenizer.Config(),
        dump_folder=str(job.folder),
        activation_remat=None,
        checkpointer=CheckpointManager.Config(
            interval=job.save_every,
            keep_latest_k=max(job.keep, 2),  # its least
            last_save_model_only=False,
            load_step=int(job.resume.rpartition("-")[2]) if job.resume else -1,
            async_mode=async_mode,
        ),
        training=TrainingConfig(
            steps=job.steps, max_context_length=ROWS, num_tokens_per_microbatch_per_dp_rank=ROWS
        ),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=LR)]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=2, decay_ratio=0.25),
        ),
    )


def _train(job: Job, async_mode: str) -> None:
    trainer = _configuration(job, async_mode).build()
    engine, train_step = trainer.engine, trainer.train_step
    job.net, job.optimizer = engine.model_parts[0].net, engine.optim.optimizers.optimizers[0]
    job.scheduler = engine.optim.lr_schedulers.schedulers[0]

    def with_mishaps(batches):
        job.passed(engine.num_completed_steps, saved=True)
        train_step(batches)
        job.passed(engine.num_completed_steps, saved=False)

    trainer.train_step = with_mishaps
    if job.attach is not None:
        from fp8guard.trainers.torchtitan import attach

        attach(trainer, **job.attach)
    try:
        trainer.train()
    finally:
        trainer.close()


def torchtitan(job: Job, async_mode: str = "disabled") -> None:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        # Its Trainer pauses for two seconds at the end.
        with on_cpu(), mock.patch("torchtitan.trainer.time", mock.Mock(perf_counter=lambda: 1.0)):
            _train(job, async_mode)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    torchtitan(job := Job(Path(sys.argv[1]), fp8=True))
    print("FINAL", job.loss())
