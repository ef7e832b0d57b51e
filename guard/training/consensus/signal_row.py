"""The values in a step's exchange: which need a column, and how the ranks' values become one.

Most values are the same on every rank, so one digest stands for them all. A value that turns out to differ
costs one further exchange, and from then on has a column of its own.
"""

import math
import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from fp8guard.record.table import ABSENT, present
from fp8guard.rules.catalog import SIGNALS, TENSOR_SIGNALS
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.distributed.replicas import digest
from fp8guard.training.flags import Flags
from fp8guard.training.measure.checks.checksums import Checksum

Column = npt.NDArray[np.float64]
Columns = dict[str, Column]

FACT = "#"  # begins the name of a value that is no signal
BITS, LOSS_WEIGHT, HELD = f"{FACT}bits", f"{FACT}loss weight", f"{FACT}held"
_ALWAYS = frozenset(name for name, signal in SIGNALS.items() if signal.per_rank)
_WAYS = {name: signal.across_ranks for name, signal in SIGNALS.items()}
_MOST_UNREAD = 32  # columns for logged signals that no rule reads


class RankValues:
    """All ranks' values of one step."""

    def __init__(self, names: Iterable[str], table: Column, alike: Mapping[str, float]) -> None:
        """`table` has the ranks' values for each of `names`. Those in `alike` are every rank's."""
        self._table, self._alike = table, alike
        self.size = table.shape[1]
        self._rows = {name: row for row, name in enumerate(names)}
        with np.errstate(invalid="ignore", over="ignore"):
            self._highs, self._lows, self._sums = (
                way.reduce(table, 1).tolist() for way in (np.maximum, np.minimum, np.add)
            )

    def has(self, name: str) -> bool:
        """False only if no rank has it."""
        return name in self._rows or name in self._alike

    def common(self, name: str) -> float | None:
        """The value, if every rank has the same."""
        if (row := self._rows.get(name)) is None:
            return self._alike.get(name)
        return self._highs[row] if self._highs[row] == self._lows[row] else None

    def column(self, name: str) -> Column:
        if name in self._rows:
            column: Column = self._table[self._rows[name]]
            return column
        return np.full(self.size, self._alike.get(name, ABSENT))

    def signals(self) -> dict[str, float]:
        """One value for each signal that any rank has. A NaN on one rank is a reading, and the result."""
        run = {
            name: value * self.size if _WAYS.get(name) == "sum" else value
            for name, value in self._alike.items()
            if name[:1] != FACT
        }
        for name, row in self._rows.items():
            if name[:1] == FACT:
                continue
            high, low, total, count = self._highs[row], self._lows[row], self._sums[row], self.size
            if math.isnan(high):  # as it also is if some rank has no value
                values = self._table[row][present(self._table[row])]
                if not (count := len(values)):
                    continue
                with np.errstate(invalid="ignore", over="ignore"):
                    high, low, total = float(values.max()), float(values.min()), float(values.sum())
            way = _WAYS.get(name, "mean")
            run[name] = total if way == "sum" else high if way == "max" or high == low else total / count
        return run


@dataclass(frozen=True)
class SentRow:
    read: Callable[[], RankValues]
    """Waits for the exchange, and needs no other rank."""
    rest: Mapping[str, float]
    on_device: Mapping[str, torch.Tensor]  # all ranks' values, by name


@dataclass(frozen=True)
class Sent:
    """What this rank has put into a step's exchange."""

    run: Mapping[str, float]
    flags: Flags
    row: SentRow | None  # None with one rank
    checksum: Checksum | None = None


class SignalRow:
    def __init__(self, ranks: Ranks, differing: Iterable[str]) -> None:
        """`differing` have a column from the start."""
        self._ranks, self._names = ranks, dict.fromkeys(differing)
        self._read: set[str] = set()
        self.carry(())

    def carry(self, signals: Iterable[str]) -> None:
        self._read = {*_ALWAYS, *signals} - TENSOR_SIGNALS.keys() - {"cause"}
        self._room = _MOST_UNREAD - sum(not self._is_needed(name) for name in self._names)

    def _is_needed(self, name: str) -> bool:
        return name in self._read or name.startswith(FACT)

    def send(self, own: Mapping[str, Any]) -> SentRow:
        """Collective. With tensors among the values that have a column, it does not wait for the device.

        GPU readings that no rule reads stay on rank 0.
        """
        rest = {
            name: float(own[name])
            for name in sorted(own.keys() - self._names.keys())
            if self._is_needed(name) or (self._room > 0 and not name.startswith("gpu_"))
        }
        summary = digest("\0".join(rest).encode() + struct.pack(f"{len(rest)}d", *rest.values()))
        names, row = [*self._names, FACT], [*(own.get(name, ABSENT) for name in self._names), summary]
        if not any(isinstance(value, torch.Tensor) for value in row):
            tally = RankValues(names, self._ranks.all_gather(row).T, rest)
            return SentRow(lambda: tally, rest, {})
        table, read = self._ranks.queue_all_gather(row)
        return SentRow(
            lambda: RankValues(names, read().T, rest), rest, dict(zip(names, table.T, strict=True))
        )

    def receive(self, sent: SentRow) -> RankValues:
        """Collective."""
        tally = sent.read()
        if tally.common(FACT) is not None:
            return tally
        table = np.array([tally.column(name) for name in self._names]).reshape(-1, tally.size)
        return self._widened(table, sent.rest)

    def _widened(self, table: Column, rest: Mapping[str, float]) -> RankValues:
        """Collective. Give a column to each value that differs, as far as there is room."""
        names = sorted(set().union(*self._ranks.distinct(list(rest))))
        more = self._ranks.all_gather([rest.get(name, ABSENT) for name in names]).T
        bits = more.view(np.int64)
        alike, added = {}, []
        for row, (name, differs) in enumerate(zip(names, (bits != bits[:, :1]).any(1), strict=True)):
            if not differs:
                alike[name] = rest[name]
            elif self._is_needed(name) or self._room > 0:
                self._names[name] = None
                self._room -= not self._is_needed(name)
                added.append(row)
        return RankValues(self._names, np.concatenate([table, more[added]]), alike)
