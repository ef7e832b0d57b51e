"""Run stages one after another, each in its own processes and within its own time."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PASSED, SKIPPED, FAILED, TIMED_OUT = "passed", "skipped", "FAILED", "TIMED OUT"
_NOTHING_RAN = 5  # pytest's exit code
_SECONDS_TO_END = 2.0  # of a stage's time, for printing stacks and exiting
_TORCHRUN = (
    *("-m", "torch.distributed.run", "--rdzv-backend=c10d"),
    *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
)


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: float
    script: Sequence[str]  # with its arguments
    ranks: int = 0  # under torchrun, if any


def tests(*arguments: str) -> list[str]:
    return [str(HERE / "run_tests.py"), *arguments]


def _end(process: subprocess.Popen[bytes]) -> None:
    """SIGTERM comes first, since torchrun passes it on to its ranks."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(_SECONDS_TO_END / 4)


def run(stage: Stage, environment: Mapping[str, str]) -> str:
    """Its output goes straight to ours. Returns the verdict."""
    deadline = time.time() + stage.seconds - _SECONDS_TO_END
    launcher = [*_TORCHRUN, f"--nproc-per-node={stage.ranks}"] if stage.ranks else []
    command = [sys.executable, *launcher, str(HERE / "limited.py"), str(deadline), *stage.script]
    process = subprocess.Popen(
        command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, start_new_session=True
    )
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(stage.seconds - _SECONDS_TO_END / 2)
    finally:
        _end(process)
    if process.returncode in (0, _NOTHING_RAN):
        return SKIPPED if process.returncode else PASSED
    return TIMED_OUT if time.time() >= deadline else FAILED


def run_all(stages: Sequence[Stage], environment: Mapping[str, str]) -> bool:
    """Whether something passed and nothing failed. Time that earlier stages left can double a limit."""
    verdicts, lines, due = set(), [], time.monotonic()
    for stage in stages:
        started, due = time.monotonic(), due + stage.seconds
        seconds = min(max(due - started, stage.seconds), 2 * stage.seconds)
        print(f"\n== {stage.name}, at most {seconds:.0f} s", flush=True)
        verdicts.add(verdict := run(replace(stage, seconds=seconds), environment))
        lines.append(f"{stage.name}: {verdict} after {time.monotonic() - started:.0f} s")
        print(f"== {lines[-1]}", flush=True)
    print("\nSummary", *lines, sep="\n  ", flush=True)
    return PASSED in verdicts and not verdicts & {FAILED, TIMED_OUT}
