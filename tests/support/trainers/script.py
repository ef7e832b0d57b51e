"""A script for `fp8guard run`. It trains the pickled jobs, so that they share the cost of the imports."""

import importlib
import os
import pickle
import sys
from pathlib import Path

import torch

from fp8guard.hooks import reference

if __name__ == "__main__":
    reference.install()
    torch.set_num_threads(1)
    from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

    path, outcomes = Path(sys.argv[1]), {}
    for key, (trainer, job) in pickle.loads(path.read_bytes()).items():  # those with a process group last
        FP8GlobalStateManager.reset()
        job.folder.mkdir(parents=True, exist_ok=True)
        os.chdir(job.folder)
        loop = importlib.import_module(f"tests.support.trainers.{trainer}")
        if not hasattr(loop, "train_here"):
            outcomes[key] = loop.train(job)
            continue
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group(
                "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
            )
        if trainer == "megatron":
            loop.parallel_state.destroy_model_parallel()
        outcomes[key] = loop.train_here(job)
    path.with_suffix(".out").write_bytes(pickle.dumps(outcomes))
