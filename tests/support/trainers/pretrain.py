"""A script for `fp8guard run`: Megatron-LM's own pretrain_gpt.py, once for each pickled job, on two ranks."""

import importlib
import math
import os
import pickle
import runpy
import sys
from pathlib import Path

import torch

from examples.without_gpu.pretrain import prepare_imports, pretraining_on_cpu
from fp8guard.hooks.storage import local
from tests.support.processes import run_ranks
from tests.support.trainers.ruin import ruining

ARGUMENTS = """
--num-layers 2 --hidden-size 32 --num-attention-heads 2 --seq-length 32 --max-position-embeddings 32
--micro-batch-size 2 --global-batch-size 4 --lr 3e-3 --lr-decay-style constant --lr-decay-iters 100 --bf16
--fp8-format hybrid --fp8-amax-history-len 16 --fp8-amax-compute-algo max
--override-opt_param-scheduler --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0
--mock-data --tokenizer-type NullTokenizer --vocab-size 31 --split 98,1,1 --num-workers 0
--log-interval 1 --eval-interval 8 --eval-iters 1 --no-one-logger --distributed-backend gloo
--attention-backend unfused --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-rope-fusion
"""


def pretrain(script, arguments, faults, rank):
    """Returns each iteration's loss, on the last stage, and this rank's final weights as lists."""
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE="2")
    losses, models = {}, []
    with pretraining_on_cpu():
        from megatron.training import training

        train_step = training.train_step

        def faulty_step(forward_step, data, model, *args, iteration, **kwargs):
            def forward(*args, **kwargs):
                output, loss = forward_step(*args, **kwargs)
                return (output * math.nan if faults.get(iteration) == "nan" and rank else output), loss

            with ruining(model[-1], faults.get(iteration + 1)):
                result = train_step(forward, data, model, *args, iteration=iteration, **kwargs)
            losses[iteration] = float(result[0].get("lm loss", 0))
            models[:] = model
            return result

        training.train_step = faulty_step
        sys.argv = [script, *ARGUMENTS.split(), *map(str, arguments)]
        runpy.run_path(script, run_name="__main__")
        final = {name: value for name, value in models[0].state_dict().items() if "_extra_state" not in name}
    return losses, {name: local(weight).tolist() for name, weight in final.items()}


if __name__ == "__main__":
    prepare_imports()
    torch.set_num_threads(1)
    for name in ("megatron.core.models.gpt", "megatron.training.training", "torch.utils.tensorboard"):
        importlib.import_module(name)  # here once, rather than in each rank

    script, path, outcomes = sys.argv[1], Path(sys.argv[2]), {}
    for key, job in pickle.loads(path.read_bytes()).items():
        outcomes[key] = run_ranks(2, lambda rank, job=job: pretrain(script, *job, rank), timeout=300)
    path.with_suffix(".out").write_bytes(pickle.dumps(outcomes))
