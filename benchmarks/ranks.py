"""What the guard adds to a healthy step on several ranks, and what a checkpoint costs each of them.

python benchmarks/ranks.py [--ranks 1 2 4] [--steps 100]
python benchmarks/ranks.py --simulated 64 512 2048
python benchmarks/ranks.py --checkpoint 1024

Real ranks train the demo's model under DDP and under FSDP2, over gloo and on the reference kernels. Guarded
and unguarded blocks of steps alternate in the same processes, so that a busy machine slows both alike.

Simulated ranks have no network. Their figures are CPU time and memory on the host.
"""

import argparse
import collections
import contextlib
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fp8guard
from fp8guard.hooks import reference
from fp8guard.record import Recorder
from fp8guard.training.checkpoint import writer
from fp8guard.training.checkpoint.planning import WritePlanner
from fp8guard.training.checkpoint.reader import Stored
from fp8guard.training.checkpoint.sharding import Place
from fp8guard.training.consensus import reduce, scale_mismatch
from fp8guard.training.consensus.reduce import Consensus
from fp8guard.training.distributed import channel
from fp8guard.training.distributed.comm import Ranks

LOGGED = {"tokens": 4096, "memory_bytes": 7e10 + 0.5, "mfu": 0.41, "tokens_per_second": 9e3 + 0.5}
LLAMA_70B = 2169  # tensors, with two moments for each weight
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
    vote, _ = medians(timed(lambda: ranks.all_gather([0.0] * 20), steps))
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


class OtherRanks:
    """Fills in what the fake process group leaves out: replicas, each with measurements of its own."""

    def __init__(self, size):
        self.size, self.seconds, self.bytes, self.voting = size, 0.0, 0, False
        self._noise, self._fake = np.random.default_rng(0).uniform(0.9, 1.1, size), dist.all_reduce
        self._noise[0] = 1

    def all_reduce(self, tensor, *args, **kwargs):
        work = self._fake(tensor, *args, **kwargs)
        if tensor.dtype is torch.int64:  # and not TE's amax
            started, words = time.thread_time(), tensor.numpy()
            table, words[-1], self.bytes = words[:-1].reshape(-1, self.size), self.size, tensor.nbytes
            table[:] = table[:, :1]
            for values in table.view(np.float64) if self.voting else ():
                if np.isfinite(values[0]) and values[0] % 1:
                    values *= self._noise
            self.seconds += time.thread_time() - started
        return work


def simulate(size, steps, run_dir):
    """Thread CPU seconds on rank 0, for each part of each step, and the bytes in the vote."""
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

    from fp8guard.demo.training import Run

    FP8GlobalStateManager.reset()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    run, others, times = Run(), OtherRanks(size), collections.defaultdict(list)

    def clocked(name, call):
        def timed_call(*args, **kwargs):
            started = time.thread_time() - others.seconds
            result = call(*args, **kwargs)
            times[name].append(time.thread_time() - others.seconds - started)
            return result

        return timed_call

    def gather_a_list():
        dist.all_gather(list(torch.empty(size, 100, dtype=torch.float64)), torch.zeros(100).double())

    def end_step(loss):
        guard.log(**LOGGED)
        others.voting = True
        clocked("step", guard.step)(loss)

    # The columns that a job with several kinds of parallelism comes to have.
    scales = (*scale_mismatch._KEYS[:2], *scale_mismatch._CHECKSUMS[:2])
    with (
        mock.patch.object(reduce, "_DIFFERING", (*reduce._DIFFERING, "fp8_layers", *scales, *LOGGED)),
        mock.patch.object(dist, "all_reduce", others.all_reduce),
        # As on a GPU, the array is copied to the guard's buffer and back.
        mock.patch.object(channel, "_device", lambda *_: torch.device("cpu")),
        mock.patch.object(Consensus, "send", clocked("send", Consensus.send)),
        mock.patch.object(Consensus, "receive", clocked("receive", Consensus.receive)),
        mock.patch.object(Recorder, "record", clocked("record", Recorder.record)),
        fp8guard.attach(run.model, run.optimizer, run_dir=run_dir, clip_grad_norm=1.0) as guard,
    ):
        run.train(WARM_UP + steps, end_step)
    for _ in range(WARM_UP + 10):
        clocked("list", gather_a_list)()
    dist.destroy_process_group()
    times["vote"] = np.add(times.pop("send"), times.pop("receive")).tolist()
    return {name: each[WARM_UP:] for name, each in times.items()}, others.bytes


def simulated_votes(sizes, steps):
    reference.install()
    times, sent = collections.defaultdict(list), {}
    for _ in range(BLOCKS):  # in turns, so that a busy machine slows all sizes alike
        for size in sizes:
            with tempfile.TemporaryDirectory() as folder:
                found, sent[size] = simulate(size, max(steps // BLOCKS, 1), folder)
            for name, each in found.items():
                times[size, name] += each
    print("Simulated on torch's fake process group. Medians of thread CPU time, in ms.")
    titles = {
        "vote": "Vote, on any rank",
        "record": "Recording, rank 0 only",
        "step": "guard.step with the update",
        "list": "all_gather of a list",
    }
    print(f"{'Ranks':<32}" + "".join(f"{size:>8}" for size in sizes))
    for name, title in titles.items():
        print(f"{title:<32}" + "".join(f"{1e3 * statistics.median(times[n, name]):>8.2f}" for n in sizes))
    print(f"{'kB in the vote':<32}" + "".join(f"{sent[size] / 1e3:>8.1f}" for size in sizes))


def peak_bytes(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def save(folder, planners, contents):
    """The ranks take turns. Returns the first one's CPU seconds and the last one's peak of Python memory."""
    size, seconds, peak = len(planners), 0.0, 0
    stages = [writer.write(folder, contents[rank], planners[rank], rank, size) for rank in range(size)]
    received = [None] * size

    def advance(rank):
        with contextlib.suppress(StopIteration):
            return stages[rank].send(received[rank])

    while True:
        started = time.thread_time()
        first = advance(0)
        seconds += time.thread_time() - started
        last, used = peak_bytes(lambda: advance(size - 1))
        peak += used  # as if no stage freed anything
        if first is None:
            return seconds, peak
        mail = [first, *map(advance, range(1, size - 1)), last]
        received = [{0: first[rank]} if rank in first else {} for rank in range(size)]
        received[0] = {rank: each[0] for rank, each in enumerate(mail) if 0 in each}


def checkpoint_costs(size, count, folder):
    names, planners = [f"model/layers.{at}.attention.wq.weight" for at in range(count)], []
    contents = []
    for rank in range(size):
        place = Place((2 * size, 8), (2 * rank, 0), (2, 8), b"one mesh")
        tensors = {name: torch.randn(place.sizes) for name in names}
        contents.append(writer.Contents(tensors, dict.fromkeys(names, place), {}, {}))
        planners.append(WritePlanner())
    (first, memory), (later, _) = (save(folder / name, planners, contents) for name in ("first", "later"))

    def load():
        stored = Stored(folder / "later")
        assert all(stored.read(name, place).equal(tensors[name]) for name in names)

    unpickled = peak_bytes(lambda: pickle.loads((folder / "later/.metadata").read_bytes()))[1]
    return {
        "Saving, MB on an ordinary rank": memory / 1e6,
        "Loading, MB on any rank": peak_bytes(load)[1] / 1e6,
        "Unpickling torch's index, MB": unpickled / 1e6,
        "First save, CPU seconds on rank 0": first,
        "Later saves, CPU seconds on rank 0": later,
    }


def simulated_checkpoint(size, few=4, more=36):
    with tempfile.TemporaryDirectory() as folder:
        checkpoint_costs(3, 1, Path(folder, "warm"))
        low, high = (checkpoint_costs(size, count, Path(folder, str(count))) for count in (few, more))
    print(f"FSDP2 on {size} simulated ranks, without the tensors' data.")
    print(f"{'Tensors':<36}{few:>8}{more:>8}{f'{LLAMA_70B}, scaled':>16}")
    for name in low:
        scaled = high[name] + (high[name] - low[name]) * (LLAMA_70B - more) / (more - few)
        print(f"{name:<36}{low[name]:>8.2f}{high[name]:>8.2f}{scaled:>16.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--steps", type=int, default=100, help="timed steps with the guard, and without")
    parser.add_argument("--worker", metavar="DIR", help=argparse.SUPPRESS)
    parser.add_argument("--simulated", type=int, nargs="+", metavar="RANKS", help="the vote in large worlds")
    parser.add_argument("--checkpoint", type=int, metavar="RANKS", help="a checkpoint in a large world")
    args = parser.parse_args()
    if args.simulated:
        return simulated_votes(args.simulated, args.steps)
    if args.checkpoint:
        return simulated_checkpoint(args.checkpoint)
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
