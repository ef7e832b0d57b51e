"""Megatron Core's own DDP, schedules, optimizer factory and scheduler."""

import contextlib
import types

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.enums import ModelType
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.rerun_state_machine import (
    RerunDataIterator,
    destroy_rerun_state_machine,
    get_rerun_state_machine,
    initialize_rerun_state_machine,
)
from megatron.core.transformer import MegatronModule, TransformerConfig

import fp8guard.trainers
from examples.without_gpu.for_megatron import on_cpu
from tests.support.processes import run_ranks
from tests.support.toys import WIDTH, DelayedScaling, autocast, te
from tests.support.trainers.task import LR, ROWS, Task, outcome


class Stage(MegatronModule):
    """The last stage holds the task. One before it holds a layer under a name that the task also has."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, config, faults):
        super().__init__(config)
        self.task = Task(faults)
        if config.pipeline_model_parallel_size > 1:  # or TE would reduce over all the stages
            self.task.recipe = DelayedScaling(amax_history_len=16, reduce_amax=False)
        if not parallel_state.is_pipeline_last_stage():
            recipe, self.task = self.task.recipe, torch.nn.ModuleDict({"first": te.Linear(WIDTH, WIDTH)})
            vars(self.task).update(recipe=recipe, losses={}, weights={})

    def set_input_tensor(self, tensors):
        self.received = tensors[0]

    def forward(self, batch):
        if not parallel_state.is_pipeline_last_stage():
            x = batch["x"].to(self.config.params_dtype)
            with autocast(self.task.recipe):
                return (x + self.task.first(x)).unsqueeze(1).clone()
        if self.received is not None:
            batch = batch | {"x": self.received.squeeze(1)}
        return self.task(**batch)["loss"]


def forward_step(batches, model):
    return model(next(batches)), lambda loss: (loss * ROWS, torch.tensor(ROWS, dtype=torch.int), {})


def finalize(chunks, *_, **__):
    for chunk in chunks:
        chunk.finish_grad_sync()


def build(job, *, dtype=torch.bfloat16, sharded=False, stages=1, **ddp):
    parallel_state.initialize_model_parallel(pipeline_model_parallel_size=stages)
    dtype = torch.float16 if job.loss_scaling else dtype
    precision = {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16, "params_dtype": dtype}
    config = TransformerConfig(
        num_layers=stages,
        hidden_size=WIDTH,
        num_attention_heads=1,
        pipeline_model_parallel_size=stages,
        pipeline_dtype=dtype,
        finalize_model_grads_func=finalize,
        **precision,
    )
    ddp = DistributedDataParallelConfig(use_distributed_optimizer=sharded, grad_reduce_in_fp32=True, **ddp)
    model = DistributedDataParallel(config, ddp, Stage(config, job.faults).to(dtype))
    settings = OptimizerConfig(
        lr=LR,
        min_lr=0.0,
        clip_grad=job.clip or 0.0,
        use_distributed_optimizer=sharded,
        initial_loss_scale=1024,
        hysteresis=1,
        **precision,
    )
    optimizer = get_megatron_optimizer(settings, [model])
    config.grad_scale_func = optimizer.scale_loss
    scheduler = OptimizerParamScheduler(optimizer, 0, LR, 0, 0, 1000, "linear", 0.01, 0.01, 1000, "constant")
    return model, optimizer, scheduler


def train_here(job, *, chained=True, machine=None, **options):
    with on_cpu():
        model, optimizer, scheduler = build(job, **options)
        wrapper = optimizer.chained_optimizers[0]
        optimizer = optimizer if chained else wrapper
        guard = None
        if job.guard is not None:
            guard = fp8guard.trainers.megatron.attach([model], optimizer, scheduler=scheduler, **job.guard)
        data = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
        batches = RerunDataIterator(iter(job.batches(*data)))
        destroy_rerun_state_machine()
        initialize_rerun_state_machine(**machine or {})
        machine = get_rerun_state_machine()
        with guard or contextlib.nullcontext():
            for _ in range(job.steps):
                while machine.should_run_forward_backward(batches):
                    model.zero_grad_buffer()
                    optimizer.zero_grad()
                    get_forward_backward_func()(
                        forward_step_func=forward_step,
                        data_iterator=batches,
                        model=[model],
                        num_microbatches=job.accumulate,
                        seq_length=ROWS,
                        micro_batch_size=1,
                    )
                if code := machine.should_checkpoint_and_exit()[2]:
                    return code
                if optimizer.step()[0]:
                    scheduler.step(increment=1)
        scaler = types.SimpleNamespace(get_scale=optimizer.get_loss_scale().item)
        return outcome(model.module.task, [wrapper.optimizer], [guard.figures()] if guard else [], scaler)


def train(job, **options):
    return run_ranks(1, lambda _: train_here(job, **options))[0]
