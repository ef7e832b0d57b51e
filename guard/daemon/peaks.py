"""The worst and the latest of every signal over a run's last minute of steps.

Nothing here resets on a scrape, so every scraper sees every peak. The minute ends at the latest step, so a
run that has stopped keeps its last readings.
"""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fp8guard.daemon.catalogue import PEAK_SECONDS
from fp8guard.record.shard import Tail
from fp8guard.record.table import Array, Table, changes, joined

_BUCKET_SECONDS = 10.0
_FIRST = np.zeros(1, np.intp)


@dataclass(frozen=True)
class RecentSignals:
    peak: Table
    """One row: the window's rows merged."""
    latest: Table
    """One row: the last reading of each signal and member, however old."""


class PeakTracker:
    """Follows one folder of rows, in memory that does not depend on how fast they come."""

    def __init__(self, folder: Path) -> None:
        self._tail = Tail(folder, since=time.time() - PEAK_SECONDS - _BUCKET_SECONDS)
        self._buckets: Table | None = None
        self._latest: Table | None = None
        self._readings: RecentSignals | None = None

    def poll(self) -> RecentSignals | None:
        """None until there is a row. The result never changes, so a scrape needs no lock to use it."""
        for rows in self._tail.poll():
            self._readings = None
            self._add(rows.summarized())
        if self._readings is None and self._buckets and self._latest:
            self._readings = RecentSignals(self._buckets.merged(_FIRST), self._latest)
        return self._readings

    def _add(self, rows: Table) -> None:
        schema = self._buckets.schema.union(rows.schema) if self._buckets else rows.schema
        rows = rows.conformed(schema)
        earlier = self._latest.conformed(schema).values[0] if self._latest else np.nan
        self._latest = Table(schema, rows.heads[-1:].copy(), _last_readings(rows.values, earlier)[None])
        rows = _bucketed(rows)
        buckets = _bucketed(joined([self._buckets.conformed(schema), rows])) if self._buckets else rows
        age = buckets.heads["time"][-1] - buckets.heads["time"]
        self._buckets = buckets[np.abs(age) <= PEAK_SECONDS]  # a clock can be set back


def _bucketed(rows: Table) -> Table:
    return rows.merged(changes(rows.heads["time"] // _BUCKET_SECONDS))


def _last_readings(values: Array, earlier: Array | float) -> Array:
    latest: Array = values[-1].copy()
    for signal, members in enumerate(np.isnan(latest)):
        if members.any():
            plane = values[::-1, signal]
            latest[signal] = plane[np.argmax(~np.isnan(plane), axis=0), np.arange(plane.shape[1])]
    return np.where(np.isnan(latest), earlier, latest)
