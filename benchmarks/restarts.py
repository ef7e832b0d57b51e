"""Damage the weights just before a save, kill the job, and start the same command again. Real processes.

python benchmarks/restarts.py [TRAINER ...]

Each row gives the final loss above that of an undamaged run. It fails if a guarded one is over 0.05 nats.
`megatron` needs a checkout of Megatron-LM in MEGATRON_LM.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
MOST_GAP = 0.05  # nats


class Trainer(NamedTuple):
    """The job resumes from its latest checkpoint, calls `restart_jobs.mishaps`, and prints `FINAL <loss>`."""

    script: Callable[[Path], list[str]]  # the script and its arguments, given a folder for its output
    damaged_save: int = 180  # the step of the save that holds the damage
    launcher: tuple[str, ...] = ()  # the arguments of Python that come before `-m fp8guard run`


def _job(name: str) -> Trainer:
    return Trainer(lambda folder: [str(Path(__file__).with_name("restart_jobs.py")), name, str(folder)])


TRAINERS = {name: _job(name) for name in ("huggingface", "lightning", "accelerate")}
TRAINERS["torchtitan"] = Trainer(lambda folder: ["-m", "benchmarks.restart_torchtitan", str(folder)])
if os.environ.get("MEGATRON_LM"):
    TRAINERS["megatron"] = Trainer(lambda folder: ["-m", "benchmarks.restart_megatron", str(folder)], 90)
GUARDS = {"no guard": None, "snapshots": [], "no snapshots": ["--snapshot-every", "0"]}
# The kind of damage, and the steps from the save to the kill.
MISHAPS = [("finite", 0), ("nan", 0), ("finite", 20)]


def launch(trainer: Trainer, folder: Path, flags: list[str] | None, mishaps: str = "") -> str:
    guard = [] if flags is None else ["-m", "fp8guard", "run", *flags]
    command = [sys.executable, *trainer.launcher, *guard, *trainer.script(folder)]
    environment = {**os.environ, "RESTART_MISHAPS": mishaps, "OMP_NUM_THREADS": "1"}
    # A pipe would stay open for as long as any helper process of a killed job lives.
    with tempfile.TemporaryFile("w+") as output:
        job = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
        )
        try:
            job.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
        output.seek(0)
        return output.read()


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
