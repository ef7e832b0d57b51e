"""A Megatron Core loop in Transformer Engine FP8, with BF16 weights and FP32 masters, in one process."""

import fp8guard.demo

fp8guard.demo.prepare()  # without a compiled Transformer Engine, loads the reference kernels

import contextlib
import itertools

import torch
import transformer_engine.pytorch as te
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.enums import ModelType
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import MegatronModule, TransformerConfig

from fp8guard.demo.model import ByteTransformer
from fp8guard.demo.text import BATCH, CONTEXT, training_batch
from without_gpu.for_megatron import on_cpu


class Model(MegatronModule):
    model_type = ModelType.encoder_or_decoder

    def __init__(self, config):
        super().__init__(config)
        self.net = ByteTransformer().bfloat16()

    def set_input_tensor(self, tensors):
        """There is one pipeline stage."""

    def forward(self, batch):
        with te.autocast():
            return self.net(batch).float()


def forward_step(batches, model):
    return model(next(batches)), lambda loss: (loss.clone(), {"loss": loss.detach()})


def train():
    torch.manual_seed(0)
    config = TransformerConfig(num_layers=2, hidden_size=64, num_attention_heads=4, bf16=True)
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), Model(config))
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=3e-3, bf16=True, clip_grad=1.0), [model])
    batches = (training_batch(seed=0, step=step) for step in itertools.count())

    with fp8guard.trainers.megatron.attach(
        model, optimizer, run_dir="runs/megatron", snapshot_every=10
    ) as guard:
        for step in range(55):
            if step == 40:  # give the guard something to do
                head = model.module.net.head.weight
                head.data.copy_(head.main_param.data.mul_(-20))
            model.zero_grad_buffer()
            optimizer.zero_grad()
            reports = get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=batches,
                model=[model],
                num_microbatches=1,
                seq_length=CONTEXT,
                micro_batch_size=BATCH,
            )
            model.finish_grad_sync()
            optimizer.step()
    print(f"loss {reports[0]['loss']:.3f}", guard.figures())


gpu = torch.cuda.is_available()
torch.distributed.init_process_group(
    "nccl" if gpu else "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
)
with contextlib.nullcontext() if gpu else on_cpu():
    parallel_state.initialize_model_parallel()
    train()
torch.distributed.destroy_process_group()
