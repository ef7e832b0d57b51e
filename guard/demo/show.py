"""The demo: the same run without the guard and with it, through injected faults, a collapse and a stall."""

import contextlib
import io
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from tqdm import tqdm

import fp8guard
from fp8guard.demo import collapse, stall
from fp8guard.demo.faults import ActivationPoison, OutlierChannel, WeightFlip
from fp8guard.demo.training import CLIP, ClipAndSkip, Run, Trainable
from fp8guard.incidents.incident import Incident
from fp8guard.incidents.reader import RunReader

STEPS = 240
FAULTS = (ActivationPoison(step=70), OutlierChannel(step=130), WeightFlip(step=190))


@dataclass(frozen=True)
class DemoResult:
    guarded_loss: float
    unguarded_loss: float
    bf16_layers: tuple[str, ...]
    incidents: tuple[Incident, ...]


class _AboveTheBar(io.TextIOBase):
    """Lets the guard's console lines scroll past without tearing the progress bar."""

    def __init__(self) -> None:
        self.terminal, self.pending = sys.stderr, ""

    def write(self, text: str) -> int:
        *lines, self.pending = (self.pending + text).split("\n")
        for line in lines:
            tqdm.write(line, file=self.terminal)
        return len(text)


def _train(label: str, run: Trainable, steps: int, update: Callable[[Tensor], object]) -> float:
    console = _AboveTheBar()
    # A log file gets a few updates, not hundreds.
    interval = 0.1 if sys.stderr.isatty() else 5.0
    with (
        tqdm(desc=f"{label:<9}", total=steps, unit="step", mininterval=interval, file=sys.stderr) as bar,
        contextlib.redirect_stdout(console),
        contextlib.redirect_stderr(console),
    ):

        def step(loss: Tensor) -> None:
            update(loss)
            bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
            bar.update()

        run.train(steps, step)
    return run.validation_loss()


def compare(run_dir: Path) -> DemoResult:
    return _compare(lambda: Run(faults=FAULTS), STEPS, run_dir)


def compare_collapse(run_dir: Path) -> DemoResult:
    return _compare(collapse.CollapsingRun, collapse.STEPS, run_dir)


def compare_stall(run_dir: Path) -> DemoResult:
    return _compare(stall.StallingRun, stall.STEPS, run_dir)


def _compare(new_run: Callable[[], Trainable], steps: int, run_dir: Path) -> DemoResult:
    run = new_run()
    with fp8guard.attach(
        run.model, run.optimizer, run_dir=run_dir, clip_grad_norm=CLIP, snapshot_every=10
    ) as guard:
        guarded_loss = _train("guarded", run, steps, guard.step)
        bf16_layers = tuple(guard.bf16_layers)
    twin = new_run()
    unguarded_loss = _train("unguarded", twin, steps, ClipAndSkip(twin))
    return DemoResult(guarded_loss, unguarded_loss, bf16_layers, tuple(RunReader(run_dir).incidents()))
