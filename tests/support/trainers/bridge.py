"""A script for `fp8guard run`: Megatron-Bridge's own `pretrain()`, for each pickled job, on two ranks."""

import importlib
import math
import os
import pickle
import sys
from pathlib import Path

import torch

from examples.without_gpu.pretrain import prepare_imports, pretraining_on_cpu
from tests.support.processes import run_ranks
from tests.support.trainers.ruin import ruining


def configuration(folder, steps, checkpoint):
    from megatron.bridge.models.gpt_provider import GPTModelProvider
    from megatron.bridge.training import config
    from megatron.core.transformer.enums import AttnBackend

    model = GPTModelProvider(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=2,
        seq_length=32,
        make_vocab_size_divisible_by=32,
        share_embeddings_and_output_weights=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        attention_backend=AttnBackend.unfused,
        gradient_accumulation_fusion=False,
        masked_softmax_fusion=False,
        cross_entropy_loss_fusion=False,
        bf16=True,
        params_dtype=torch.bfloat16,
        fp8="hybrid",
        fp8_recipe="delayed",
        fp8_amax_history_len=16,
    )
    data = {"reset_attention_mask": False, "reset_position_ids": False, "eod_mask_loss": False}
    return config.ConfigContainer(
        model=model,
        train=config.TrainingConfig(train_iters=steps, global_batch_size=4, micro_batch_size=2),
        validation=config.ValidationConfig(eval_interval=8, eval_iters=1),
        optimizer=config.OptimizerConfig(bf16=True, use_distributed_optimizer=True, lr=3e-3, min_lr=0.0),
        scheduler=config.SchedulerConfig(
            start_weight_decay=0.01,
            end_weight_decay=0.01,
            lr_decay_style="constant",
            lr_decay_iters=100,
            override_opt_param_scheduler=True,
        ),
        ddp=config.DistributedDataParallelConfig(
            check_for_nan_in_grad=True,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=True,
            overlap_param_gather=True,
            use_distributed_optimizer=True,
        ),
        dataset=config.MockGPTDatasetConfig(
            random_seed=1, seq_length=32, dataloader_type="single", num_workers=0, pin_memory=False, **data
        ),
        dist=config.DistributedInitConfig(distributed_backend="gloo"),
        logger=config.LoggerConfig(log_interval=1, tensorboard_dir=str(folder / "board")),
        tokenizer=config.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=31),
        checkpoint=config.CheckpointConfig(
            save=str(folder), load=str(folder), **{"async_save": False, "save_interval": 100} | checkpoint
        ),
    )


def pretrain(folder, steps, checkpoint, faults, rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE="2")
    outcome = {"losses": {}, "exit_code": None}
    with pretraining_on_cpu():
        train, gpt_step, entry = (
            importlib.import_module(f"megatron.bridge.training.{name}")
            for name in ("train", "gpt_step", "pretrain")
        )
        train_step = train.train_step

        def faulty_step(forward_step, data, model, optimizer, scheduler, state, *args):
            step = state.train_state.step

            def forward(*args, **kwargs):
                output, loss = forward_step(*args, **kwargs)
                return (output * math.nan if faults.get(step) == "nan" and rank else output), loss

            if faults.get(step) == "exit":
                sys.exit(1)
            with ruining(model[-1], faults.get(step + 1)):
                result = train_step(forward, data, model, optimizer, scheduler, state, *args)
            outcome["losses"][step] = float(result[0]["lm loss"])
            return result

        train.train_step = faulty_step
        try:
            entry.pretrain(configuration(folder, steps, checkpoint), gpt_step.forward_step)
        except SystemExit as ended:
            outcome["exit_code"] = ended.code
    return outcome


if __name__ == "__main__":
    prepare_imports()
    torch.set_num_threads(1)
    for name in ("pretrain", "gpt_step"):
        importlib.import_module(f"megatron.bridge.training.{name}")  # here once, rather than in each rank

    path, outcomes = Path(sys.argv[1]), {}
    for key, job in pickle.loads(path.read_bytes()).items():
        outcomes[key] = run_ranks(2, lambda rank, job=job: pretrain(*job, rank), timeout=300)
    path.with_suffix(".out").write_bytes(pickle.dumps(outcomes))
