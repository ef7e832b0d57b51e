"""What does the guard add to the step of a model of about 1B parameters, in real FP8 on a GPU?

FP8 comes from a compiled Transformer Engine if there is one, and from torchao otherwise. Plain and guarded
rounds alternate on one model. Snapshots are timed apart and counted at the share of time that the guard
allows them, since a young run takes far more than a long one. Each round's guard is new and so samples on
every step, where a long run's would space its turns. BF16 and TE's own statistics logging follow.

The exit code is 1 if the guard adds 1% or more. It has never run on a GPU; with small sizes it runs on a CPU.
"""

import argparse
import contextlib
import importlib.util
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.nn.functional as F

import fp8guard
from fp8guard.hooks import reference
from fp8guard.training.state.snapshots import TIME_SHARE

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY, HEAD_WIDTH, WARM_UP, TARGET = 1024, 64, 10, 1.01


class Block(torch.nn.Module):
    def __init__(self, linear, width):
        super().__init__()
        self.attention_norm, self.mlp_norm = torch.nn.LayerNorm(width), torch.nn.LayerNorm(width)
        self.qkv, self.out = linear(width, 3 * width, bias=False), linear(width, width, bias=False)
        self.up, self.down = linear(width, 4 * width, bias=False), linear(4 * width, width, bias=False)

    def forward(self, x):
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


def build(library, args):
    """The model, and the context that its forward pass needs."""
    linear, context = torch.nn.Linear, contextlib.nullcontext
    if library == "te":
        import transformer_engine.pytorch as te
        from transformer_engine.common.recipe import DelayedScaling

        linear, recipe = te.Linear, DelayedScaling()

        def context():
            return (
                te.autocast(recipe=recipe)
                if hasattr(te, "autocast")
                else te.fp8_autocast(True, False, recipe)
            )

    torch.manual_seed(0)
    with torch.device(DEVICE):
        blocks = torch.nn.Sequential(*(Block(linear, args.width) for _ in range(args.depth)))
        head = torch.nn.Sequential(torch.nn.LayerNorm(args.width), torch.nn.Linear(args.width, VOCABULARY))
        model = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, args.width), blocks, head)
    if library == "torchao":
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        convert_to_float8_training(blocks, config=Float8LinearConfig(emulate=DEVICE == "cpu"))
    return model, context


def timed(function):
    """Seconds until the device has finished too."""
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    started = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - started


class Job:
    def __init__(self, library, args, after=lambda: None):
        self.model, self.context = build(library, args)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.args, self.after = args, after

    def step(self, guard):
        tokens = torch.randint(VOCABULARY, (self.args.batch, self.args.length + 1), device=DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16), self.context():
            loss = F.cross_entropy(self.model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        if guard:
            assert guard.step(loss).updated, "a dropped update would flatter the guard"
            return
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.after()

    def seconds_a_step(self, guard=None):
        for _ in range(WARM_UP):
            self.step(guard)
        return timed(lambda: [self.step(guard) for _ in range(self.args.steps)]) / self.args.steps

    @contextlib.contextmanager
    def guard(self):
        options = {"clip_grad_norm": 1.0, "snapshot_every": 0}
        with (
            tempfile.TemporaryDirectory() as run_dir,
            fp8guard.attach(self.model, self.optimizer, run_dir=run_dir, **options) as guard,
        ):
            yield guard


def compare_guard(library, args):
    """The plain step's seconds, and the guarded step's ratio to it with snapshots counted in."""
    job, plain, guarded = Job(library, args), [], []
    for _ in range(args.rounds):
        plain.append(job.seconds_a_step())
        with job.guard() as guard:
            guarded.append(job.seconds_a_step(guard))
        print(f"FP8 {1e3 * plain[-1]:.2f} ms, guarded {1e3 * guarded[-1]:.2f} ms", flush=True)
    ratio = sum(guarded) / sum(plain)
    print(f"slowest / fastest plain round: {max(plain) / min(plain):.4f}")
    print(
        f"guarded / plain: {ratio:.4f}, and {ratio + TIME_SHARE:.4f} with snapshots (target: under {TARGET})"
    )
    with job.guard() as guard:
        first, second, back = timed(guard.snapshot), timed(guard.snapshot), timed(guard.rollback)
    print(f"snapshot: {second:.2f} s, the first {first:.2f} s; rollback: {back:.2f} s", flush=True)
    return sum(plain) / len(plain), ratio + TIME_SHARE


def seconds_with_te_logging(args):
    """In a new process, since TE must learn of the logging before it builds any module."""
    from overhead import start_te_logging

    with tempfile.TemporaryDirectory() as scratch:
        return Job("te", args, after=start_te_logging(1, scratch)).seconds_a_step()


def compare_others(library, args, plain):
    print(f"BF16 / plain FP8: {Job(None, args).seconds_a_step() / plain:.4f}", flush=True)
    if library != "te" or importlib.util.find_spec("nvdlfw_inspect") is None:
        print("TE's logging was not timed: it needs a compiled TE and nvdlfw-inspect.")
        return
    torch.cuda.empty_cache()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(f"TE's logging / plain: {pool.submit(seconds_with_te_logging, args).result() / plain:.4f}")


def fastest_library():
    try:
        # The reference kernels only emulate FP8, and their speed would flatter the guard.
        return "torchao" if reference.install() else "te"
    except ImportError:
        return "torchao"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"width": 2048, "depth": 20, "batch": 4, "length": 2048, "steps": 20, "rounds": 3}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--library", choices=["te", "torchao"])
    parser.add_argument("--guard-only", action="store_true", help="skip BF16 and TE's logging")
    parser.add_argument("--no-target", action="store_true", help="exit with 0 whatever the ratio")
    args = parser.parse_args()
    fastest = fastest_library()
    library, size = args.library or fastest, 12 * args.width**2 * args.depth / 1e9
    print(f"{size:.2f}B parameters, {args.batch * args.length} tokens a step, {library} on {DEVICE}")
    plain, ratio = compare_guard(library, args)
    if not args.guard_only:
        compare_others(library, args, plain)
    return int(ratio >= TARGET and not args.no_target)


if __name__ == "__main__":
    sys.exit(main())
