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
_MOST_UNREAD = 32  # logged signals that no rule reads
# Empty columns, so that a few new signals that all ranks log at once need no second exchange.
_SPARE = 4


class SignalRow:
    """A signal gets its column once some rank has it, since every column is sent for every rank."""

    def __init__(self) -> None:
        self.names = list(_ALWAYS)
        self._read = set(_ALWAYS)

    def carry(self, signals: Iterable[str]) -> None:
        self._read = {*_ALWAYS, *signals} - TENSOR_SIGNALS.keys() - {"cause"}

    def _admitted(self, names: Iterable[str]) -> list[str]:
        """Those that have no column yet, as far as there is room. Unread GPU readings stay on rank 0."""
        fresh = set(names).difference(self.names)
        unread = sorted(name for name in fresh - self._read if not name.startswith("gpu_"))
        room = max(_MOST_UNREAD - len(set(self.names) - self._read), 0) if unread else 0
        return [*sorted(fresh & self._read), *unread[:room]]

    def unknown(self, run: Mapping[str, float]) -> dict[str, float]:
        return {name: run[name] for name in self._admitted(run)}

    def fill(self, run: Mapping[str, float]) -> list[float]:
        fresh = self.unknown(run)
        spare = [*fresh.values(), *[ABSENT] * _SPARE][:_SPARE]
        return [digest(list(fresh)) if fresh else 0, *(run.get(name, ABSENT) for name in self.names), *spare]

    def read(self, table: npt.NDArray[np.float64], run: Mapping[str, float]) -> tuple[Columns, bool]:
        """Each signal by rank, and whether there are new ones that need `learn`."""
        digests, learn = table[0], False
        if digests.any():
            fresh = self.unknown(run)
            if not (learn := bool((digests != digests[0]).any()) or len(fresh) > _SPARE):
                self.names += fresh
        return dict(zip(self.names, table[1:], strict=False)), learn

    def learn(self, by_rank: Sequence[Mapping[str, float]]) -> Columns:
        """Give columns to what each rank's `unknown` returned."""
        fresh = self._admitted(name for each in by_rank for name in each)
        self.names += fresh
        return {name: np.array([each.get(name, ABSENT) for each in by_rank]) for name in fresh}


def combine(columns: Columns) -> dict[str, float]:
    """One value for each signal that any rank has. A NaN on one rank is a reading, and the result."""
    run = {}
    with np.errstate(invalid="ignore", over="ignore"):
        for name, values in columns.items():
            if math.isnan(high := np.maximum.reduce(values)):  # as it is if any rank has no value
                if not len(values := values[present(values)]):
                    continue
                high = np.maximum.reduce(values)
            way = SIGNALS[name].across_ranks if name in SIGNALS else "mean"
            if way == "max" or (way == "mean" and high == np.minimum.reduce(values)):
                run[name] = float(high)
            else:
                run[name] = float(np.add.reduce(values)) / (1 if way == "sum" else len(values))
    return run
