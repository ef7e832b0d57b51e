"""What does the guard add to a training step, and what does TE's own statistics logging add?

Each variant trains in its own process, and the processes take steps in turn, so that all meet the same
machine. Ratios are of summed times, because a median would hide the snapshots. A second plain process
shows the noise. CPU time includes the guard's background threads. A young run samples more often, so the
second half of the steps has a ratio of its own.
"""

import argparse
import contextlib
import ctypes
import io
import multiprocessing
import random
import resource
import tempfile
import time
import types
from pathlib import Path

import numpy as np
import torch

import fp8guard
from fp8guard import demo
from fp8guard.hooks.rotation import IN_TURN_WITH_AMAX
from fp8guard.training.measure import sampling_interval as pace
from fp8guard.training.state import snapshots

torch.set_num_threads(1)
KERNELS = demo.prepare()

import transformer_engine.pytorch as te  # noqa: E402
from transformer_engine.common import recipe  # noqa: E402

LAYERS, WIDTH, TOKENS = 16, 256, 1024
WARM_UP = 4
STEPS_A_TURN = 4  # the guard's pace on this model, from step 128 to 512
RECIPES = {"delayed": recipe.DelayedScaling, "current": recipe.Float8CurrentScaling, "torchao": None}
TE_LOGGING = """
stats:
  enabled: true
  layers: {{layer_name_regex_pattern: ".*"}}
  transformer_engine:
    LogFp8TensorStats:
      enabled: true
      tensors: [activation, weight, gradient]
      stats: [underflows%, overflows%]
      freq: {every}
"""


class Model(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.layers = torch.nn.ModuleList(linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x.relu()) / LAYERS
        return x


def keep_freed_memory():
    """As CUDA's allocator does. Else the heap's chance layout decides how many pages a step faults in."""
    mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
    mallopt(trim_threshold, 2**31 - 1)
    mallopt(mmap_threshold, 2**25)


def scatter_heap(seed):
    """Forked processes inherit one layout, so two plain ones would agree better than any two programs do."""
    sizes = random.Random(seed)
    return [torch.empty(sizes.randrange(1, 60_000)) for _ in range(sizes.randrange(20, 120))][::2]


def start_te_logging(every, scratch):
    import nvdlfw_inspect.api as debug

    config = Path(scratch, "logging.yaml")
    config.write_text(TE_LOGGING.format(every=every))
    features = Path(te.__file__).parent.parent / "debug/features"
    debug.initialize(str(config), feature_dirs=[str(features)], log_dir=scratch, default_logging_enabled=True)
    return debug.step


def training_step(kind, variant, scratch):
    every = {"te-log": 1, "te-log-sampled": STEPS_A_TURN * LAYERS // IN_TURN_WITH_AMAX}.get(variant)
    after = start_te_logging(every, scratch) if every else lambda: None
    torch.manual_seed(0)
    model = Model(torch.nn.Linear if kind == "torchao" else te.Linear)
    if kind == "torchao":
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        convert_to_float8_training(model, config=Float8LinearConfig(emulate=True))
    scaling = RECIPES[kind] and RECIPES[kind]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, foreach=True)
    guard = variant == "guarded" and fp8guard.attach(model, optimizer, run_dir=scratch, clip_grad_norm=1.0)

    def step():
        x = torch.randn(TOKENS, WIDTH)
        with te.autocast(recipe=scaling) if scaling else contextlib.nullcontext():
            loss = (model(x) - x.roll(1, 1)).square().mean()
        loss.backward()
        if guard:
            assert not guard.step(loss).actions
            return
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        after()

    return step


def worker(kind, variant, layout, pipe):
    # Snapshots and samples are paced by the clock, so it must stand still while the others have their turns.
    waited, _kept = 0.0, scatter_heap(f"{variant} {layout}")

    def own_time():
        return time.monotonic() - waited

    snapshots.time = pace.time = types.SimpleNamespace(monotonic=own_time, perf_counter=own_time)
    quiet = io.StringIO()
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(quiet):
        step = training_step(kind, variant, scratch)
        ended = time.monotonic()
        while pipe.recv():
            started = time.monotonic()
            waited += started - ended
            step()
            ended = time.monotonic()
            used = resource.getrusage(resource.RUSAGE_SELF)
            pipe.send((ended - waited, time.process_time(), used.ru_stime, used.ru_minflt))


def compare(kind, variants, steps, layout):
    """For each variant and step: wall, CPU and system seconds, and page faults."""
    context, pipes = multiprocessing.get_context("fork"), {}
    for variant in variants:
        pipes[variant], theirs = context.Pipe()
        context.Process(target=worker, args=(kind, variant, layout, theirs)).start()
        theirs.close()
    totals = {variant: [] for variant in variants}
    order = random.Random(0)
    for _ in range(WARM_UP + steps):
        for variant in order.sample(variants, len(variants)):
            pipes[variant].send(True)
            totals[variant].append(pipes[variant].recv())
    for pipe in pipes.values():
        pipe.send(False)
    return {variant: np.diff(rows, axis=0)[-steps:].T for variant, rows in totals.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=320)
    parser.add_argument("--recipes", nargs="+", choices=list(RECIPES), default=list(RECIPES))
    parser.add_argument("--no-te-logging", action="store_true")
    parser.add_argument("--default-malloc", action="store_true", help="let glibc return freed memory")
    parser.add_argument("--layout", type=int, default=0, help="a seed for the layout of the heaps")
    parser.add_argument("--age", type=int, default=0, help="sample as a run does after this many steps")
    args = parser.parse_args()
    longest = pace._longest_interval
    pace._longest_interval = lambda age: longest(age + args.age)
    if not args.default_malloc:
        keep_freed_memory()
    print(f"{LAYERS} FP8 layers of width {WIDTH}, {TOKENS} tokens, {args.steps} steps, on the {KERNELS}\n")
    heads = ("ms a step", "wall / plain", "second half", "CPU / plain", "system ms", "page faults")
    print(f"{'recipe':<9}{'variant':<16}" + "".join(f"{head:>14}" for head in heads))
    for kind in args.recipes:
        logging = ["te-log", "te-log-sampled"] if kind == "delayed" and not args.no_te_logging else []
        found = compare(kind, ["plain", "plain again", "guarded", *logging], args.steps, args.layout)
        (plain, plain_cpu, _, _), guarded, late = found["plain"], found["guarded"][0], args.steps // 2
        for variant, (wall, cpu, system, faults) in found.items():
            ratios = (
                wall.sum() / plain.sum(),
                wall[late:].sum() / plain[late:].sum(),
                cpu.sum() / plain_cpu.sum(),
            )
            figures = f"{1e3 * wall.mean():>14.2f}" + "".join(f"{ratio:>14.4f}" for ratio in ratios)
            figures += f"{1e3 * system.mean():>14.1f}{faults.mean():>14.0f}"
            if variant in logging:
                figures += f"  adds {(wall - plain).sum() / (guarded - plain).sum():.0f}x the guard"
            print(f"{kind:<9}{variant:<16}{figures}", flush=True)


if __name__ == "__main__":
    main()
