"""Do memory and the run directory stay bounded over a long run whose daemon is scraped throughout?"""

import argparse
import socket
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

import torch
from faults import KERNELS

import fp8guard

# isort: split
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling

REPORTS = 10


def resident_megabytes(pid):
    """Without file-backed pages, which the kernel takes back at will."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1e3


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def scrape(port, scrapes):
    while True:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
            scrapes.append(b"fp8guard_loss{" in reply.read())
        time.sleep(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    steps = parser.parse_args().steps
    model, recipe, port, scrapes = te.Linear(16, 16), DelayedScaling(amax_history_len=16), free_port(), []
    optimizer = torch.optim.AdamW(model.parameters())
    print(f"One FP8 layer on the {KERNELS}, scraped every second\n")
    print(f"{'step':>8}{'trainer MB':>12}{'daemon MB':>11}{'directory MB':>14}{'scrapes':>9}")
    with (
        tempfile.TemporaryDirectory() as run_dir,
        fp8guard.attach(model, optimizer, run_dir=run_dir, clip_grad_norm=1.0, port=port) as guard,
    ):
        children = (path.read_text().split() for path in Path("/proc/self/task").glob("*/children"))
        (daemon,) = (pid for pids in children for pid in pids)
        threading.Thread(target=scrape, args=(port, scrapes), daemon=True).start()
        for step in range(1, steps + 1):
            x = torch.randn(16, 16)
            with te.autocast(recipe=recipe):
                loss = (model(x) - x - torch.randn(16, 16)).square().mean()
            loss.backward()
            guard.step(loss)
            if step % (steps // REPORTS) == 0:
                size = sum(path.stat().st_size for path in Path(run_dir).rglob("*.*") if path.exists()) / 1e6
                memory = f"{resident_megabytes('self'):>12.1f}{resident_megabytes(daemon):>11.1f}"
                print(f"{step:>8}{memory}{size:>14.1f}{sum(scrapes):>9}", flush=True)


if __name__ == "__main__":
    main()
