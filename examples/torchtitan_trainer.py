"""torchtitan's Trainer on a CPU, with a small model in emulated torchao float8.

In a real job, only the last lines matter: build the trainer, attach, train and close.
"""

import dataclasses

from without_gpu.for_torchtitan import on_cpu

# isort: split
import torch
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TrainingMicrobatch
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.config import Configurable, TrainingConfig
from torchtitan.models.base import BaseModel
from torchtitan.trainer import Trainer

import fp8guard
from fp8guard.demo.text import BATCH, CONTEXT, training_batch

config_class = dataclasses.dataclass(kw_only=True, slots=True)


class NextByte(BaseModel):
    @config_class
    class Config(BaseModel.Config):
        def get_nparams_and_flops(self, model, seq_len):
            count = sum(parameter.numel() for parameter in model.parameters())
            return count, 6 * count

    def __init__(self, config):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(256, 64), torch.nn.Linear(64, 256)
        self.mlp = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.GELU(), torch.nn.Linear(128, 64))
        convert_to_float8_training(self.mlp, config=Float8LinearConfig(emulate=True))

    def init_weights(self, **kwargs):
        for module in (self.embedding, self.mlp[0], self.mlp[2], self.head):
            module.reset_parameters()

    def parallelize(self, **kwargs):
        return self  # there is one rank

    def _apply_fsdp(self, **kwargs):
        raise NotImplementedError

    def preprocess_inputs(self, inputs, **kwargs):
        return inputs["input"], inputs["labels"], {}, {}

    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.head(x + self.mlp(x))


class Bytes(TrainingMicrobatch):
    def __init__(self, rows):
        self.input, self.labels = rows[:, :-1].flatten(), rows[:, 1:].flatten()
        self.loss_token_counts = self.routing_token_counts = torch.tensor(len(self.labels))

    def as_input_dict(self):
        return {"input": self.input, "labels": self.labels}


class Loader(BaseDataLoader):
    @config_class
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, **kwargs):
        self.step = 0

    def __iter__(self):
        while True:
            if self.step == 40:  # give the guard something to do
                trainer.engine.model_parts[0].head.weight.data.mul_(-20)
            self.step += 1
            yield Bytes(training_batch(seed=0, step=self.step))

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


class NoTokenizer(Configurable):
    @config_class
    class Config(Configurable.Config):
        pass

    def __init__(self, config, **kwargs):
        pass


config = Trainer.Config(
    model=NextByte.Config(),
    loss=CrossEntropyLoss.Config(),
    dataloader=Loader.Config(),
    tokenizer=NoTokenizer.Config(),
    activation_remat=None,
    dump_folder="runs/torchtitan",
    training=TrainingConfig(
        steps=50,
        max_context_length=CONTEXT,
        num_tokens_per_microbatch_per_dp_rank=BATCH * CONTEXT,
        disable_cuda_graphs=True,  # inside a graph, layers cannot be sampled or switched to BF16
    ),
    optim=Optim.Config(
        optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=3e-3)]),
        lr_scheduler=LRSchedulersContainer.Config(warmup_steps=2),
    ),
)

torch.manual_seed(0)
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
with on_cpu():
    trainer = config.build()
    guard = fp8guard.trainers.torchtitan.attach(trainer, snapshot_every=10)
    trainer.train()
    trainer.close()
torch.distributed.destroy_process_group()
print(guard.figures())
