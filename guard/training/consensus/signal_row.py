"""The run signals in a step's exchange: which are carried, and how the ranks' values become one."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import numpy.typing as npt

from fp8guard.record.table import ABSENT, present
from fp8guard.rules.catalog import SIGNALS, TENSOR_SIGNALS
from fp8guard.training.distributed.replicas import digest

Columns = dict[str, npt.NDArray[np.float64]]

_ALWAYS = tuple(name for name, signal in SIGNALS.items() if signal.per_rank)
# Columns for logged signals that no rule reads, so that a new one does not change the row's length.
_SPARE = 32


class SignalRow:
    def __init__(self) -> None:
        self._fixed: tuple[str, ...] = _ALWAYS
        self._logged: list[str] = []

    @property
    def names(self) -> tuple[str, ...]:
        return (*self._fixed, *self._logged)

    @property
    def width(self) -> int:
        return 1 + len(self._fixed) + _SPARE

    def carry(self, signals: Iterable[str]) -> None:
        self._fixed = (*_ALWAYS, *sorted(set(signals) - set(_ALWAYS) - TENSOR_SIGNALS.keys() - {"cause"}))
        self._logged = [name for name in self._logged if name not in self._fixed]

    def unknown(self, run: Mapping[str, float]) -> dict[str, float]:
        """The signals that have no column yet, as far as there is room. GPU readings stay on rank 0."""
        fresh = sorted(name for name in run.keys() - self.names if not name.startswith("gpu_"))
        return {name: run[name] for name in fresh[: _SPARE - len(self._logged)]}

    def fill(self, run: Mapping[str, float]) -> list[float]:
        fresh = self.unknown(run)
        row = [digest(list(fresh)) if fresh else 0, *(run.get(n, ABSENT) for n in (*self.names, *fresh))]
        return row + [ABSENT] * (self.width - len(row))

    def read(self, rows: npt.NDArray[np.float64], run: Mapping[str, float]) -> tuple[Columns, bool]:
        """Each signal by rank, and whether the ranks have logged different new names, for `learn`."""
        differ = bool((rows[:, 0] != rows[0, 0]).any())
        if rows[0, 0] and not differ:
            self._logged += self.unknown(run)
        return dict(zip(self.names, rows[:, 1:].T, strict=False)), differ

    def learn(self, by_rank: Sequence[Mapping[str, float]]) -> Columns:
        """Give columns to what each rank's `unknown` returned."""
        fresh = sorted({name for each in by_rank for name in each})[: _SPARE - len(self._logged)]
        self._logged += fresh
        return {name: np.array([each.get(name, ABSENT) for each in by_rank]) for name in fresh}


def combine(columns: Columns) -> dict[str, float]:
    """One value for each signal that any rank has. A NaN on one rank is a reading, and the result."""
    if not columns:
        return {}
    table = np.array(list(columns.values()))
    given = present(table)
    with np.errstate(invalid="ignore", over="ignore"):
        highest = np.max(table, 1, where=given, initial=-math.inf).tolist()
        lowest = np.min(table, 1, where=given, initial=math.inf).tolist()
        sums = np.sum(table, 1, where=given).tolist()
    run = {}
    for name, count, high, low, total in zip(
        columns, given.sum(1).tolist(), highest, lowest, sums, strict=True
    ):
        way = SIGNALS[name].across_ranks if name in SIGNALS else "mean"
        if count:
            run[name] = total if way == "sum" else high if way == "max" or high == low else total / count
    return run
