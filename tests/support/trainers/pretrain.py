"""A script for `fp8guard run`: Megatron-LM's own pretrain_gpt.py, once for each pickled job, on two ranks."""

import contextlib
import dataclasses
import gc
import importlib
import math
import os
import pickle
import runpy
import sys
import types
import warnings
import weakref
from pathlib import Path
from unittest import mock

import torch

from examples.without_gpu.pretrain import prepare_imports, pretraining_on_cpu
from fp8guard.hooks.storage import flat
from tests.support.processes import run_ranks
from tests.support.trainers.ruin import ruining, spoiling

ARGUMENTS = """
--num-layers 2 --hidden-size 32 --num-attention-heads 2 --seq-length 32 --max-position-embeddings 32
--micro-batch-size 2 --global-batch-size 4 --lr 3e-3 --lr-decay-style constant --lr-decay-iters 100 --bf16
--override-opt_param-scheduler --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0
--mock-data --tokenizer-type NullTokenizer --vocab-size 31 --split 98,1,1 --num-workers 0
--log-interval 1 --eval-interval 8 --eval-iters 1 --no-one-logger --distributed-backend gloo
--attention-backend unfused --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-rope-fusion
"""
FP8 = "--fp8-format hybrid --fp8-amax-history-len 16 --fp8-amax-compute-algo max"


class Restart(BaseException):
    """As in-process restart interrupts a rank."""


@contextlib.contextmanager
def fsdp_version_2():
    """It insists on a CUDA device, and on the stream that allocated each buffer."""
    from megatron.core.distributed.fsdp import mcore_fsdp_adapter as adapter
    from megatron.core.distributed.fsdp.src.megatron_fsdp.experimental.dbuffer import DBuffer

    context, stream = adapter.fully_shard_context, mock.PropertyMock(return_value=torch.cuda.current_stream())
    device = types.SimpleNamespace(type="cuda")
    with (
        mock.patch.object(adapter, "fully_shard_context", lambda **_: context(device=device)),
        mock.patch.object(DBuffer, "allocation_stream", stream, create=True),
    ):
        yield


def check_hooks(model):
    """What Megatron's local graphs do before each replay of a layer."""
    from megatron.core.transformer.cuda_graphs import CudaGraphManager
    from megatron.core.transformer.transformer_layer import TransformerLayer

    forward = TransformerLayer.forward

    def checking(layer, *args, **kwargs):
        if layer.training and not model[0].ddp_config.use_megatron_fsdp:  # whose own hooks would fail it
            for module in layer.modules():
                CudaGraphManager.call_ddp_preforward_hook(None, module)
        return forward(layer, *args, **kwargs)

    return mock.patch.object(TransformerLayer, "forward", checking)


@dataclasses.dataclass
class Outcome:
    losses: dict  # by iteration, on the last stage
    evaluations: dict  # by the number of iterations before each
    weights: dict  # this rank's last, as lists
    exit_code: int | None = None
    freed: bool = False  # the model and the optimizer, once `pretrain` was over


def pretrain(script, arguments, faults, rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE="2")
    arguments, outcome, watched = [*map(str, arguments)], Outcome({}, {}, {}), []
    if "--tensor-model-parallel-size" in arguments:
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    second = "--megatron-fsdp-version" in arguments  # which has no FP8
    with pretraining_on_cpu(), fsdp_version_2() if second else contextlib.nullcontext():
        from megatron.training import training

        train_step, evaluate = training.train_step, training.evaluate

        def faulty_step(forward_step, data, model, optimizer, *args, iteration, **kwargs):
            fault, watched[:] = faults.get(iteration), map(weakref.ref, (*model[0].modules(), optimizer))
            if fault == "restart":
                raise Restart
            if fault == "exit":
                training.maybe_finalize_async_save(blocking=True, terminate=True)
                sys.exit(1)

            def forward(*args, **kwargs):
                output, loss = forward_step(*args, **kwargs)
                return (output * math.nan if fault == "nan" and rank else output), loss

            with (
                ruining(model[-1], faults.get(iteration + 1)),
                spoiling(model[-1], optimizer, fault),
                check_hooks(model),
            ):
                result = train_step(forward, data, model, optimizer, *args, iteration=iteration, **kwargs)
            outcome.losses[iteration] = float(result[0].get("lm loss", 0))
            if iteration + 1 == training.get_args().train_iters:
                weights = {n: w for n, w in model[0].state_dict().items() if "_extra_state" not in n}
                outcome.weights = {name: part.tolist() for name, part in flat(weights).items()}
            return result

        def noted_evaluation(*args, **kwargs):
            result = evaluate(*args, **kwargs)
            outcome.evaluations.setdefault(max(outcome.losses) + 1, float(result[0].get("lm loss", 0)))
            return result

        training.train_step, training.evaluate = faulty_step, noted_evaluation
        sys.argv = [script, *ARGUMENTS.split(), *([] if second else FP8.split()), *arguments]
        with (
            contextlib.suppress(Restart),
            warnings.catch_warnings(),
        ):  # whose handler holds the script's globals
            try:
                runpy.run_path(script, run_name="__main__")
            except SystemExit as ended:
                outcome.exit_code = ended.code
        if "restart" in faults.values():
            training.destroy_global_state()
            gc.collect()
            outcome.freed = not any(each() for each in watched)
    return vars(outcome)


if __name__ == "__main__":
    prepare_imports()
    torch.set_num_threads(1)
    for name in ("megatron.core.models.gpt", "megatron.training.training", "torch.utils.tensorboard"):
        importlib.import_module(name)  # here once, rather than in each rank

    script, path, outcomes = sys.argv[1], Path(sys.argv[2]), {}
    for key, job in pickle.loads(path.read_bytes()).items():
        outcomes[key] = run_ranks(2, lambda rank, job=job: pretrain(script, *job, rank), timeout=300)
    path.with_suffix(".out").write_bytes(pickle.dumps(outcomes))
