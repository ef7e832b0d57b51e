"""Megatron-LM's own pretrain_gpt.py on one CPU rank, for `restarts.py`. MEGATRON_LM names its checkout."""

import os
import runpy
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.restart_jobs import mishaps

CHECKOUT = os.environ["MEGATRON_LM"]
TOKENS = 31
ARGUMENTS = f"""
--num-layers 1 --hidden-size 32 --num-attention-heads 2 --seq-length 32 --max-position-embeddings 32
--micro-batch-size 8 --global-batch-size 8 --train-iters 120 --lr 1e-2 --lr-decay-style WSD
--lr-wsd-decay-iters 30 --lr-wsd-decay-style linear --bf16 --fp8-format hybrid --fp8-amax-history-len 16
--use-distributed-optimizer --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0
--tokenizer-type NullTokenizer --vocab-size {TOKENS} --split 90,10,0 --num-workers 0 --log-interval 10
--eval-interval 1000 --eval-iters 8 --no-one-logger --distributed-backend gloo --attention-backend unfused
--no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-rope-fusion
--save-interval 15 --save-retain-interval 1500
"""


def write_corpus(prefix: Path) -> None:
    """A Markov chain, so that the loss has a floor well above zero."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    random = np.random.default_rng(0)
    following = random.dirichlet(np.full(TOKENS - 1, 0.1), TOKENS - 1).cumsum(1)
    documents = np.zeros((400, 128), np.int32)
    for at in range(1, documents.shape[1]):
        documents[:, at] = (following[documents[:, at - 1], :-1] < random.random((400, 1))).sum(1)
    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    for document in documents:
        builder.add_item(torch.from_numpy(document))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")


def add_mishaps(training) -> None:
    train_step, evaluate = training.train_step, training.evaluate

    def step(forward_step, data, model, *args, iteration, **kwargs):
        weight = training.unwrap_model(model[0]).output_layer.weight
        mishaps(weight, iteration, saved=True)
        result = train_step(forward_step, data, model, *args, iteration=iteration, **kwargs)
        for copy in (weight, weight.main_param):
            mishaps(copy, iteration + 1, saved=False)
        return result

    def report(*args, **kwargs):
        result = evaluate(*args, **kwargs)
        print("FINAL", float(result[0]["lm loss"]))
        return result

    training.train_step, training.evaluate = step, report


def main(folder: Path) -> None:
    sys.path[:0] = [CHECKOUT, str(Path(__file__).parents[1] / "examples/without_gpu")]
    from examples.without_gpu.pretrain import pretraining_on_cpu

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE="1")
    with pretraining_on_cpu():
        from megatron.training import training

        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        write_corpus(folder / "corpus")
        add_mishaps(training)
        places = ["--data-path", folder / "corpus", "--save", folder, "--load", folder]
        sys.argv = [f"{CHECKOUT}/pretrain_gpt.py", *ARGUMENTS.split(), *map(str, places)]
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
