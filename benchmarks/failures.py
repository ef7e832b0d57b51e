"""Does the guard save the runs that failed by themselves on an H100?

A Llama-shaped model of TE's layers trains in FP8 on this machine's Python sources, with nothing injected.
Each failing configuration runs under the default rules, and must end near the sound one. The exit code is 1
on a miss. `--tiny` rehearses the script on a CPU, at a size at which the targets mean nothing.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import dataclasses
import math
import multiprocessing
import os
import random
import re
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import fp8guard
from fp8guard import demo
from fp8guard.hooks import reference
from fp8guard.record import RunReader

NOTHING_RAN = 5  # as for pytest, so that the GPU check counts the stage as skipped
WORDS = re.compile(r" ?[A-Za-z]+| ?\d|\s+|.")


@dataclasses.dataclass(frozen=True)
class Size:
    width: int = 512
    depth: int = 6
    batch: int = 16
    length: int = 512
    steps: int = 1500
    vocabulary: int = 8192


@dataclasses.dataclass(frozen=True)
class Configuration:
    lr: float
    margin: float = 0.3  # by which it may end above the sound run
    warm_up: int = 100
    beta2: float = 0.95
    clip: float | None = 1.0
    head: int = 64
    fp8_attention: bool = False
    short_history: bool = False


CONFIGURATIONS = {
    "sound": Configuration(8e-4),
    "high-rate": Configuration(8e-3),
    "short-history": Configuration(8e-3, short_history=True),
    "long-warm-up": Configuration(2e-2, warm_up=500),
    "no-clipping": Configuration(5e-3, margin=0.8, warm_up=20, beta2=0.999, clip=None),
    "fp8-attention": Configuration(4e-3, head=128, fp8_attention=True),
}
TINY = Size(width=128, depth=1, batch=2, length=32, steps=40, vocabulary=256)


def corpus(size):
    """Rows of tokens, which are the commonest words or else characters, so that no tokenizer is needed."""
    folders = {sysconfig.get_path(key) for key in ("purelib", "stdlib")}
    files = sorted({path for folder in folders for path in Path(folder).rglob("*.py") if path.is_file()})
    random.Random(0).shuffle(files)
    wanted, words = (size.steps + 8) * size.batch * (size.length + 1), []
    for path in files:
        if len(words) < wanted and 2_000 < path.stat().st_size < 200_000:
            words += WORDS.findall(path.read_bytes().decode("ascii", "ignore"))
    common = collections.Counter(word for word in words if len(word) > 1).most_common(size.vocabulary - 128)
    known = {word: [128 + at] for at, (word, _) in enumerate(common)}
    tokens = np.array([token for word in words for token in known.get(word) or word.encode()], np.int16)
    rows = tokens[: len(tokens) // (size.length + 1) * (size.length + 1)].reshape(-1, size.length + 1)
    return np.random.default_rng(0).permutation(rows)


class Model(nn.Module):
    def __init__(self, te, size, head):
        super().__init__()
        options = {"hidden_dropout": 0, "attention_dropout": 0, "bias": False, "fuse_qkv_params": True}
        options |= {"normalization": "RMSNorm", "activation": "swiglu", "attn_input_format": "bshd"}
        self.tokens, self.norm = nn.Embedding(size.vocabulary, size.width), nn.RMSNorm(size.width)
        self.blocks = nn.ModuleList(
            te.TransformerLayer(
                size.width, 4 * size.width, size.width // head, layer_number=at + 1, **options
            )
            for at in range(size.depth)
        )
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)
        # TE's rotary embedding needs its compiled kernels.
        self.rotary = te.RotaryPositionEmbedding(head)(size.length) if torch.cuda.is_available() else None

    def forward(self, rows):
        x = self.tokens(rows[:, :-1])
        for block in self.blocks:
            x = block(x, rotary_pos_emb=self.rotary)
        return F.cross_entropy(self.head(self.norm(x.float())).flatten(0, 1), rows[:, 1:].flatten())


def train(name, size, rows, run_dir):
    """In a process of its own. Returns the validation loss, and the actions other than alerts."""
    how, device = CONFIGURATIONS[name], "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        os.environ["NVTE_UnfusedDPA_Emulate_FP8"] = "1"  # noqa: SIM112
    demo.prepare()
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import DelayedScaling, Format

    from fp8guard.demo.training import autocast

    short = {"fp8_format": Format.E4M3, "amax_history_len": 1, "amax_compute_algo": "most_recent"}
    recipe = DelayedScaling(fp8_dpa=how.fp8_attention, **(short if how.short_history else {}))
    torch.manual_seed(0)
    model, rows = Model(te, size, how.head).to(device), torch.from_numpy(rows).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), how.lr, (0.9, how.beta2), weight_decay=0.1, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / how.warm_up, 0.55 + 0.45 * math.cos(math.pi * step / size.steps)),
    )
    batches = rows[: len(rows) // size.batch * size.batch].split(size.batch)
    held_out, batches = batches[:8], batches[8:]

    def loss_of(batch):
        with torch.autocast(device, torch.bfloat16), autocast(recipe):
            return model(batch.long())

    options = {"scheduler": scheduler, "clip_grad_norm": how.clip, "run_dir": run_dir}
    with fp8guard.attach(model, optimizer, **options) as guard:
        with contextlib.suppress(fp8guard.TrainingStopped):
            for step in range(size.steps):
                (loss := loss_of(batches[step % len(batches)])).backward()
                guard.step(loss)
        with torch.no_grad():
            final = float(sum(map(loss_of, held_out))) / len(held_out)
    return final, sorted({line["action"] for line in RunReader(run_dir).events()} - {None, "alert"})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a rehearsal, which passes if every run ends")
    parser.add_argument("--keep", metavar="DIR", help="keep the run directories here")
    args = parser.parse_args()
    if not args.tiny and reference.install():
        print("These runs need a compiled Transformer Engine.")
        return NOTHING_RAN
    size, missed = TINY if args.tiny else Size(), 0
    rows, spawn = corpus(size), multiprocessing.get_context("spawn")
    # These runs are bound by the host, so they all fit on one GPU at once.
    workers = 1 if args.tiny else min(len(CONFIGURATIONS), os.cpu_count() or 1)
    with (
        tempfile.TemporaryDirectory() as scratch,
        concurrent.futures.ProcessPoolExecutor(workers, spawn, max_tasks_per_child=1) as pool,
    ):
        runs = {
            name: pool.submit(train, name, size, rows, Path(args.keep or scratch, name))
            for name in CONFIGURATIONS
        }
        for name, run in runs.items():
            loss, actions = run.result()
            target = runs["sound"].result()[0] + CONFIGURATIONS[name].margin
            passed = (
                math.isfinite(loss) and (args.tiny or loss <= target) and not (name == "sound" and actions)
            )
            missed += not passed
            verdict = "pass" if passed else "FAIL"
            print(
                f"{verdict:<6}{name:<15}{loss:.3f} (at most {target:.3f})  {', '.join(actions)}", flush=True
            )
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
