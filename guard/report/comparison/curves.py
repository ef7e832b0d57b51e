"""One run's signals as arrays."""

from array import array
from bisect import bisect_left
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fp8guard.errors import GuardError
from fp8guard.incidents.reader import RunReader
from fp8guard.logs import open_log
from fp8guard.record.directory import is_run
from fp8guard.record.table import Array

SIGNALS = ("loss", "val_loss", "tokens_per_second", "step_seconds", "mfu", "memory_bytes")


class Curve(NamedTuple):
    steps: Array
    values: Array


@dataclass(frozen=True)
class Curves:
    name: str
    signals: dict[str, Curve]
    notes: list[str]
    run_name: str | None = None
    """Of a run directory. `name` is the path that the user gave."""


def read_curves(source: str, loss_column: str | None = None) -> Curves:
    """The run as it stands at its end: steps that a restart took back are left out."""
    columns = {signal: (array("q"), array("d")) for signal in SIGNALS}
    restarts = 0
    with open_log(source, loss_column=loss_column) as log:
        for point in log:
            restarts += point.restart
            for signal, (steps, values) in columns.items():
                if point.restart or (signal in point.run and steps and steps[-1] == point.step):
                    kept = bisect_left(steps, point.step)
                    del steps[kept:], values[kept:]
                if signal in point.run:
                    steps.append(point.step)
                    values.append(point.run[signal])
    signals = {signal: Curve(*map(np.array, column)) for signal, column in columns.items() if column[0]}
    if "loss" not in signals:
        raise GuardError(f"{source} has no training loss to compare.")
    notes = [note for note in log.notes if not note.startswith("Tensor signals")]
    if restarts:
        notes.append("The step counter went back. The steps that were taken back are left out.")
    run_name = RunReader(source).name if is_run(Path(source)) else None
    return Curves(source, signals, [f"{source}: {note}" for note in notes], run_name)
