"""Megatron Core's own GPTModel with Transformer Engine's layers in FP8, under its own schedule."""

import contextlib
import dataclasses
import math

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.layer_wise_optimizer import LayerWiseDistributedOptimizer
from megatron.core.optimizer.qk_clip import clip_qk
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.module import Float16Module

import fp8guard.rules.loader  # these two here once, rather than in each forked rank
import fp8guard.trainers.megatron
from examples.without_gpu.for_megatron import on_cpu
from fp8guard.hooks.storage import local
from tests.support.trainers.ruin import ruining, spoiling

VOCABULARY, LENGTH = 32, 32
EXPERTS = {
    "num_moe_experts": 4,
    "expert_model_parallel_size": 2,
    "moe_grouped_gemm": True,
    "moe_token_dispatcher_type": "allgather",
    "add_bias_linear": False,
}
FSDP = {"sharding": "fsdp", "overlap": True, "gradient_accumulation_fusion": False}
MXFP8_WEIGHTS = {
    "fp8": "e4m3",
    "fp8_recipe": "mxfp8",
    "fp8_param": True,
    "hidden_size": 64,
    "overlap": True,
    "ddp": {"fp8_param_gather": True, "reuse_grad_buf_for_mxfp8_param_ag": True},
    "ruined": "linear_fc2.weight",
}
_BF16 = {"bf16": True, "params_dtype": torch.bfloat16}


@dataclasses.dataclass
class History:
    """By step. `weights` are those that its forward pass used, and `held` the optimizer's as it began."""

    losses: list = dataclasses.field(default_factory=list)
    weights: list = dataclasses.field(default_factory=list)
    held: list = dataclasses.field(default_factory=list)
    held_after_pass: list = dataclasses.field(default_factory=list)
    stopped: bool = False


def build(*, overlap=False, sharding="distributed", ddp=None, **model):
    parallel_state.initialize_model_parallel(
        expert_model_parallel_size=model.get("expert_model_parallel_size", 1),
        tensor_model_parallel_size=model.get("tensor_model_parallel_size", 1),
    )
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    settings = dict(
        num_layers=1,
        hidden_size=32,
        ffn_hidden_size=64,
        num_attention_heads=2,
        fp8="hybrid",
        fp8_amax_history_len=16,
        fp8_amax_compute_algo="max",
        gradient_accumulation_fusion=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        attention_backend=AttnBackend.unfused,
        finalize_model_grads_func=finalize_model_grads,
        **_BF16,
    )
    config = TransformerConfig(**settings | model)
    spec = get_gpt_layer_with_transformer_engine_spec(config.num_moe_experts, config.moe_grouped_gemm)
    gpt = GPTModel(config, spec, VOCABULARY, LENGTH)
    gpt.output_layer.gradient_accumulation_fusion = False  # that kernel is Apex's
    for parameter in gpt.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    distributed, fsdp = sharding in ("distributed", "fsdp"), sharding == "fsdp"
    if fsdp:
        ddp = {
            "use_megatron_fsdp": True,
            "data_parallel_sharding_strategy": "optim_grads_params",
            **(ddp or {}),
        }
    ddp = DistributedDataParallelConfig(
        use_distributed_optimizer=distributed,
        overlap_grad_reduce=overlap,
        overlap_param_gather=overlap,
        grad_reduce_in_fp32=True,
        bucket_size=4000,
        **ddp or {},
    )
    chunk = (FullyShardedDataParallel if fsdp else DistributedDataParallel)(
        config, ddp, Float16Module(config, gpt)
    )
    settings = OptimizerConfig(
        lr=1e-2,
        use_distributed_optimizer=distributed,
        overlap_param_gather=overlap,
        fp8_recipe=config.fp8_recipe,
        reuse_grad_buf_for_mxfp8_param_ag=ddp.reuse_grad_buf_for_mxfp8_param_ag,
        **_BF16,
    )
    if sharding != "by-layer":
        return gpt, chunk, get_megatron_optimizer(settings, [chunk])
    plain = get_megatron_optimizer(dataclasses.replace(settings, bf16=False), [chunk]).chained_optimizers
    groups = ProcessGroupCollection.use_mpu_process_groups()
    optimizer = LayerWiseDistributedOptimizer(plain, settings, groups)
    optimizer.allgather_params = optimizer.broadcast_params  # gloo cannot gather unequal sizes
    return gpt, chunk, optimizer


def weights(gpt, chunk):
    if (
        hasattr(chunk, "param_and_grad_buffer")
        and "no_shard" not in chunk.module.data_parallel_sharding_strategy
    ):
        groups = chunk.param_and_grad_buffer.parameter_groups  # FSDP has freed what it gathered from these
        return {str(at): group.model_weight_buffer.data.clone() for at, group in enumerate(groups)}
    plain = {n: p.dequantize() if hasattr(p, "_get_quantizer") else p for n, p in gpt.named_parameters()}
    return {name: value.detach().clone() for name, value in plain.items()}


def _run_out(hook):
    hook.remove()
    raise torch.OutOfMemoryError("no memory")


def _held(optimizer):
    inner = [each.optimizer for each in getattr(optimizer, "chained_optimizers", [optimizer])]
    parameters = [(o, p) for o in inner for group in o.param_groups for p in group["params"]]
    return {
        f"{place}/{key}": local(value).detach().clone()
        for place, (o, p) in enumerate(parameters)
        for key, value in {"master": p, **o.state.get(p, {})}.items()
    }


def train(steps, guard=None, *, faults=None, after=None, ruined="output_layer.weight", rerun=False, **how):
    """On each rank. A fault is `nan`, on the last rank only, or a ruin that the step is first to meet.

    `after(guard, step)` ends a step. With `rerun`, the guard can run a step again. A `glitch` is then a NaN
    that does not recur, and `no-memory` one whose reruns raise in the backward pass.
    """
    history, rank, faults = History(), torch.distributed.get_rank(), faults or {}
    with on_cpu():
        gpt, chunk, optimizer = build(**how)
        replica = parallel_state.get_data_parallel_rank()

        def forward_step(batches, model):
            step = next(batches, len(history.losses))
            again = step < len(history.losses)
            fault = faults.get(step) if rank == torch.distributed.get_world_size() - 1 else None
            first = torch.randint(
                VOCABULARY, (2, 1), generator=torch.Generator().manual_seed(2 * step + replica)
            )
            tokens = (first + torch.arange(LENGTH + 1)) % VOCABULARY
            losses = model(tokens[:, :-1], torch.arange(LENGTH).expand(2, -1), None, labels=tokens[:, 1:])
            if fault == "nan" or (fault in ("glitch", "no-memory") and not again):
                losses = losses * math.nan
            if not again:
                history.losses.append(losses.mean().item())
                history.weights.append(weights(gpt, chunk))
            elif fault == "no-memory":
                hook = gpt.embedding.word_embeddings.weight.register_hook(lambda _: _run_out(hook))
            return losses, lambda each: (each.sum(), torch.tensor(each.numel(), dtype=torch.int), {})

        schedule = get_forward_backward_func()  # before the guard comes, as under `fp8guard run`
        guard = guard and fp8guard.trainers.megatron.attach(chunk, optimizer, **guard)
        try:
            with guard or contextlib.nullcontext():
                for step in range(steps):
                    history.held.append(_held(optimizer))
                    chunk.zero_grad_buffer()
                    optimizer.zero_grad()
                    if chunk.ddp_config.reuse_grad_buf_for_mxfp8_param_ag and how.get("overlap"):
                        optimizer.chained_optimizers[0]._copy_main_params_to_param_buffer()
                    (get_forward_backward_func() if rerun else schedule)(
                        forward_step_func=forward_step,
                        data_iterator=iter([step] * rerun),
                        model=[chunk],
                        num_microbatches=1,
                        seq_length=LENGTH,
                        micro_batch_size=2,
                    )
                    history.held_after_pass.append(_held(optimizer))
                    with (
                        ruining(gpt, faults.get(step + 1), ruined),
                        spoiling(gpt, optimizer, faults.get(step)),
                    ):
                        optimizer.step()
                    if gpt.config.qk_clip:
                        clip_qk([chunk])
                    if after:
                        after(guard, step)
        except fp8guard.TrainingStopped:
            history.stopped = True
    return history
