"""Damage the weights just before a save, kill the job, and start the same command again. Real processes.

python benchmarks/restarts.py [TRAINER ...]

Each row gives the final loss above that of an undamaged run. It fails if a guarded one is over 0.05 nats.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

MOST_GAP = 0.05  # nats


class Trainer(NamedTuple):
    """The job resumes from its latest checkpoint, calls `restart_jobs.mishaps`, and prints `FINAL <loss>`."""

    script: Callable[[Path], list[str]]  # the script and its arguments, given a folder for its output
    damaged_save: int = 180  # the step of the save that holds the damage
    launcher: tuple[str, ...] = ()  # the arguments of Python that come before `-m fp8guard run`


def _job(name: str) -> Trainer:
    return Trainer(lambda folder: [str(Path(__file__).with_name("restart_jobs.py")), name, str(folder)])


TRAINERS = {name: _job(name) for name in ("huggingface", "lightning", "accelerate")}
GUARDS = {"no guard": None, "snapshots": [], "no snapshots": ["--snapshot-every", "0"]}
# The kind of damage, and the steps from the save to the kill.
MISHAPS = [("finite", 0), ("nan", 0), ("finite", 20)]


def launch(trainer: Trainer, folder: Path, flags: list[str] | None, mishaps: str = "") -> str:
    guard = [] if flags is None else ["-m", "fp8guard", "run", *flags]
    command = [sys.executable, *trainer.launcher, *guard, *trainer.script(folder)]
    environment = {**os.environ, "RESTART_MISHAPS": mishaps, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return done.stdout + done.stderr


def final_loss(output: str) -> float:
    if (found := re.search(r"FINAL (\S+)", output)) is None:
        raise SystemExit(f"The job did not finish:\n{output[-3000:]}")
    return float(found[1])


def gap(trainer: Trainer, flags: list[str] | None, kind: str, later: int, undamaged: float) -> float:
    with tempfile.TemporaryDirectory() as folder:
        first = launch(
            trainer, Path(folder), flags, f"{kind} {trainer.damaged_save} {trainer.damaged_save + later}"
        )
        if "FINAL" in first:
            raise SystemExit("The job was not killed.")
        return final_loss(launch(trainer, Path(folder), flags)) - undamaged


def main(names: list[str]) -> int:
    failed = False
    print("| Trainer | Guard | Damage | Killed after | Loss above undamaged |\n|---|---|---|---|---|")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            undamaged = final_loss(launch(TRAINERS[name], Path(folder), None))
        for guard, flags in GUARDS.items():
            for kind, later in MISHAPS[:1] if flags is None else MISHAPS:
                found = gap(TRAINERS[name], flags, kind, later, undamaged)
                failed |= flags is not None and not found <= MOST_GAP
                print(f"| {name} | {guard} | {kind} | {later} steps | {found:+.3f} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(TRAINERS)))
