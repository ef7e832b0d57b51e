"""What the guard adds to a healthy step on 1, 2 and 4 real ranks, over gloo on CPUs.

python benchmarks/ranks.py [--ranks 1 2 4] [--steps 100]

The demo's model trains under DDP and under FSDP2, on the reference kernels. Guarded and unguarded blocks
of steps alternate in the same processes, so that a busy machine slows both alike.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fp8guard
from fp8guard.hooks import reference
from fp8guard.training.distributed.comm import Ranks

BLOCKS, WARM_UP = 4, 5
ROW = "{:>5}  {:<6}  {:>12}  {:>10}  {:>10}  {:>9}  {:>7}"


def build(layout):
    from fp8guard.demo.training import LR, Run

    run = Run()
    run.seed = dist.get_rank()  # the same weights, but other data
    if layout == "DDP":
        run.model = torch.nn.parallel.DistributedDataParallel(run.model)
    else:
        fully_shard(run.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        run.optimizer = torch.optim.AdamW(run.model.parameters(), lr=LR, foreach=True)
    return run


def timed(call, count):
    """Wall and CPU seconds of each call, once warm."""
    times = []
    for _ in range(WARM_UP + count):
        wall, cpu = time.perf_counter(), time.process_time()
        call()
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    return times[WARM_UP:]


def medians(times):
    return [statistics.median(column) for column in zip(*times, strict=True)]


def measure(layout, steps, run_dir):
    run, plain, guarded = build(layout), [], []

    def update(_):
        torch.nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
        run.optimizer.step()
        run.optimizer.zero_grad()

    def block(end_step):
        return timed(lambda: run.train(run.step + 1, end_step), max(steps // BLOCKS, 1))

    for _ in range(BLOCKS):
        plain += block(update)
        with fp8guard.attach(run.model, run.optimizer, run_dir=run_dir, clip_grad_norm=1.0) as guard:
            guarded += block(guard.step)
    ranks = Ranks()
    vote, _ = medians(timed(lambda: ranks.all_gather([0.0] * 40), steps))
    (wall, cpu), (guarded_wall, guarded_cpu) = medians(plain), medians(guarded)
    times = (f"{1e3 * seconds:.1f}" for seconds in (wall, guarded_wall))
    ratios = (f"{guarded_wall / wall:.3f}", f"{guarded_cpu / cpu:.3f}")
    return ROW.format(ranks.size, layout, *times, *ratios, f"{1e3 * vote:.2f}")


def rank_main(steps, folder):
    reference.install()
    from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

    dist.init_process_group("gloo")
    for layout in ("DDP", "FSDP2"):
        FP8GlobalStateManager.reset()  # or TE would go on updating the last model's scales
        row = measure(layout, steps, os.path.join(folder, layout))
        if dist.get_rank() == 0:
            print(row, flush=True)
    dist.barrier()
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--steps", type=int, default=100, help="timed steps with the guard, and without")
    parser.add_argument("--worker", metavar="DIR", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return rank_main(args.steps, args.worker)
    print(f"Medians on rank 0, with {os.cpu_count()} cores. More ranks than cores take turns.")
    titles = ("Ranks", "Layout", "Unguarded ms", "Guarded ms", "Wall ratio", "CPU ratio", "Vote ms")
    print(ROW.format(*titles), flush=True)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback}
    for ranks in args.ranks:
        with tempfile.TemporaryDirectory() as folder:
            torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
            torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
            command = [sys.executable, *torchrun, __file__, f"--steps={args.steps}", f"--worker={folder}"]
            done = subprocess.run(command, env=env, stderr=subprocess.PIPE, text=True)
        if done.returncode:
            sys.exit(done.stderr)


if __name__ == "__main__":
    main()
