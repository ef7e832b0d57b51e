"""What the run directory and the daemon cost. Every record here is simulated: no model is trained.

    python benchmarks/daemon.py [record] [scrape] [read]

Times are CPU time where one thread does the work, so that a busy machine distorts them less.
"""

import argparse
import gzip
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np
import psutil

from fp8guard.record import Recorder, RunReader

KINDS = ("input", "weight", "grad_output")
EVERY_STEP = ("amax", "scale", "overflow_ratio", "next_overflow_ratio", "range_bits", "next_range_bits")
SAMPLED = (
    "overflow_fraction",
    "underflow_fraction",
    "quantization_error",
    "kurtosis",
    "history_max",
    "scale_mismatch",
)
RUN = ("grad_norm", "lr", "nonfinite", "step_seconds", "tokens", "tokens_per_second", "mfu", "guard_seconds")
RUN += (
    "overflow",
    "fp8_layers",
    "bf16_layers",
    "snapshot_age",
    "fp8_inactive",
    "hooks_silent",
    "scales_reset",
)
MIB = 2**20


class SimulatedJob:
    """The ranks of a job that write: the lead, and the first rank of each further pipeline stage."""

    def __init__(self, path, layers, ranks=1, stages=1):
        rng = np.random.default_rng(0)
        names = [f"decoder.layers.{index // 4}.linear_{index % 4}" for index in range(layers)]
        hosts = [
            {"rank": rank, "host": f"node-{rank // 8}", "gpu_uuid": f"GPU-{rank}"} for rank in range(ranks)
        ]
        share = layers // stages
        self.recorders = [
            Recorder(
                path,
                info={"world_size": ranks, "ranks": hosts},
                tensors=[(name, kind, "") for name in names[stage * share :][:share] for kind in KINDS],
                rank=stage * ranks // stages,
                lead=not stage,
                warn=print,
            )
            for stage in range(stages)
        ]
        self.recorders[0].update(layers=names, bf16_layers=[])
        self.tensors = {name: rng.random(3 * share, np.float32) / 2 for name in EVERY_STEP + SAMPLED}
        self.run = dict.fromkeys(RUN, 0.5)
        self.ranks = {name: rng.random(ranks) for name in ("loss", "grad_norm", "step_seconds")}
        self.ranks["flagged"] = np.zeros(ranks)
        self.step = 0

    def advance(self, steps, tensors=True):
        """Return the CPU seconds of the step path. The writer gets the time that training would give it."""
        spent, burst = 0.0, max(1, 30_000 // len(self.tensors["amax"])) if tensors else 10_000
        for start in range(0, steps, burst):
            began = time.thread_time()
            for _ in range(min(burst, steps - start)):
                self.run["loss"] = 2 + 1 / (1 + self.step)
                for recorder in self.recorders:
                    signals = self.tensors if tensors else {}
                    recorder.record(
                        self.step, self.run, signals, incident=self.step % 500 == 250, ranks=self.ranks
                    )
                self.step += 1
            spent += time.thread_time() - began
            for recorder in self.recorders:
                recorder.flush()
        return spent

    def close(self):
        for recorder in self.recorders:
            recorder.close("finished")


def size_of(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def table(title, rows):
    print(f"\n{title}")
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        print(
            "  " + "  ".join(f"{cell!s:>{width}}" for cell, width in zip(row, widths, strict=True)),
            flush=True,
        )


def record(folder):
    rows = [("layers", "record() ms", "against 1,000 layers", "writer thread ms")]
    costs = {}
    for layers, steps in ((16, 3000), (1000, 1500), (10_000, 200)):
        job = SimulatedJob(folder / str(layers), layers)
        job.advance(20)
        began = time.process_time()
        spent = job.advance(steps)
        costs[layers] = (spent / steps, (time.process_time() - began - spent) / steps)
        job.close()
    for layers, (path, writer) in costs.items():
        rows.append(
            (f"{layers:,}", f"{path * 1e3:.3f}", f"{path / costs[1000][0]:.2f}", f"{writer * 1e3:.3f}")
        )
    table("CPU per step: 3 tensors a layer, 12 signals a tensor", rows)


def scrape(folder):
    rows = [
        ("layers", "ranks", "stages", "layer cap", "series", "scrape s", "CPU s", "KiB a step", "daemon MiB")
    ]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for index, (ranks, stages, cap) in enumerate([(1, 1, 256), (1024, 1, 256), (1024, 8, 256), (1, 1, 1000)]):
        path = folder / f"scrape-{index}"
        job = SimulatedJob(path, 1000, ranks, stages)
        job.advance(10)
        before = size_of(path)
        job.advance(100)
        # The live state is rewritten once a second; count it as if every step took that long.
        written = (size_of(path) - before) / 100 + (path / "state.json").stat().st_size
        command = [sys.executable, "-m", "fp8guard", "serve", path, "--port=0", f"--max-layers={cap}"]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as daemon:
            try:
                url = next(word for word in daemon.stdout.readline().split() if word.startswith("http"))
                headers = {"Accept-Encoding": "gzip"}
                process, walls, cpu = psutil.Process(daemon.pid), [], 0.0
                for _ in range(9):
                    job.advance(10)
                    began, used = time.perf_counter(), sum(process.cpu_times()[:2])
                    with opener.open(urllib.request.Request(f"{url}metrics", headers=headers)) as response:
                        body = response.read()
                    walls.append(time.perf_counter() - began)
                    cpu += sum(process.cpu_times()[:2]) - used
                memory = process.memory_info().rss / MIB
            finally:
                daemon.terminate()
        job.close()
        series = sum(not line.startswith(b"#") for line in gzip.decompress(body).splitlines())
        figures = (
            f"{np.median(walls):.3f}",
            f"{cpu / len(walls):.3f}",
            f"{written / 1024:.0f}",
            f"{memory:.0f}",
        )
        rows.append(("1,000", f"{ranks:,}", stages, cap, f"{series:,}", *figures))
    table("Simulated ranks, real daemon: with gzip, median of 9 scrapes", rows)


def read(folder):
    path = folder / "long"
    job = SimulatedJob(path, 1000)
    # Tensor tiers are bounded, so 6,000 steps fill them as a million would.
    job.advance(994_000, tensors=False)
    memory = []
    for _ in range(3):
        job.advance(2000)
        memory.append(f"{psutil.Process().memory_info().rss / MIB:.0f}")
    job.close()
    calls = {
        "health()": lambda reader: reader.health(),
        "run_series('loss', points=2000)": lambda reader: reader.run_series("loss", points=2000),
        "tensor_series('amax').by_layer()": lambda reader: reader.tensor_series("amax").by_layer(),
    }
    rows = [("call", "first s", "again s")]
    for name, call in calls.items():
        reader, times = RunReader(path), []
        for _ in range(2):
            began = time.process_time()
            call(reader)
            times.append(f"{time.process_time() - began:.2f}")
        rows.append((name, *times))
    table("Reading 1,000 layers and 1,000,000 steps, from the page cache", rows)
    signals, tensors = (size_of(path / name) / MIB for name in ("signals", "tensors"))
    print(f"  on disk: run signals {signals:.0f} MiB, tensors {tensors:.0f} MiB")
    print(f"  the recording process after 2,000, 4,000 and 6,000 steps with tensors: {', '.join(memory)} MiB")


def main():
    parts = {part.__name__: part for part in (record, scrape, read)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="default: all")
    names = parser.parse_args().parts or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
