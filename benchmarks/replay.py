"""Does `fp8guard replay` stream? Time and peak memory for a log, and for one ten times as long.

Each log is replayed with the default pack in a process of its own. The exit code is 1 if a point is lost,
ten times the length takes over 15 times as long, or a million points would take over a minute.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

# What comes before the points, each point, and what follows them.
TEXTS = {
    "csv": ("step,loss,grad_norm,lr\n", "{step},{loss:.5f},{norm:.4f},3e-4\n", ""),
    "jsonl": ("", '{{"step": {step}, "loss": {loss:.5f}, "grad_norm": {norm:.4f}, "lr": 3e-4}}\n', ""),
    "json": (
        '{"log_history": [\n',
        '{{"step": {step}, "loss": {loss:.5f}, "grad_norm": {norm:.4f}, "learning_rate": 3e-4}},\n',
        '{"train_runtime": 1}]}',
    ),
    "console": ("", "step {step}/1000000 | loss {loss:.5f} | norm {norm:.4f} | lr 3e-4 | 12345 tok/s\n", ""),
}
FORMATS = (*TEXTS, "tensorboard")


def write(path, kind, count):
    rng = random.Random(0)
    points = (
        (s, 2.5 + 5 * math.exp(-s / 2000) + rng.gauss(0, 0.03), rng.uniform(0.2, 0.4)) for s in range(count)
    )
    if kind in TEXTS:
        start, line, end = TEXTS[kind]
        with path.open("w") as file:
            file.write(start)
            file.writelines(line.format(step=step, loss=loss, norm=norm) for step, loss, norm in points)
            file.write(end)
        return
    with path.open("wb") as file:
        writer = RecordWriter(file)
        for step, loss, _ in points:
            summary = Summary(value=[Summary.Value(tag="train/loss", simple_value=loss)])
            writer.write(Event(wall_time=1.0, step=step, summary=summary).SerializeToString())


def measure(path, kind, count):
    """CPU seconds and peak MiB."""
    write(path, kind, count)
    command = [sys.executable, "-m", "fp8guard", "replay", path, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status or json.loads(output)["points"] != count:
        raise SystemExit(f"the {kind} log was not read exactly")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=1_000_000, help="length of the long log")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    args = parser.parse_args()
    failed = False
    print(f"{'format':<12}{'points':>10}{'CPU s':>8}{'a tenth':>9}{'ratio':>7}{'peak MiB':>10}{'a tenth':>9}")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "log")
        for kind in args.formats:
            short, small = measure(path, kind, args.points // 10)
            long, large = measure(path, kind, args.points)
            row = f"{kind:<12}{args.points:>10}{long:>8.1f}{short:>9.1f}{long / short:>7.1f}"
            print(f"{row}{large:>10.0f}{small:>9.0f}", flush=True)
            million = long + (long - short) / 0.9 * (1e6 / args.points - 1)
            failed |= long / short > 15 or million > 60
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
