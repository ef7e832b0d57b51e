"""How much a run overflows. Under delayed scaling nearly every healthy step clips some value a little."""

from collections.abc import Mapping

import numpy as np

from fp8guard.record.jsonfiles import Json
from fp8guard.record.reader import RecordReader
from fp8guard.rules.catalog import LARGE_OVERFLOW

_BINS = 2048


class OverflowSteps:
    """The run's totals, in which `overflow_steps` counts only large overflows."""

    def __init__(self, record: RecordReader) -> None:
        self._record = record
        self._counted: tuple[object, int | None] = (None, None)

    def totals(self, state: Json, *, running: bool) -> dict[str, float]:
        totals: dict[str, float] = dict(state.get("totals", {}))
        large: float | None = totals.pop("large_overflow_steps", 0.0)
        if "large_overflow" not in state.get("run", {}) and totals.get("overflow_steps"):
            # A replay, or a run of a release without that signal. Counting is too slow for every look.
            key = state.get("started"), state.get("step", 0) // (64 if running else 1)
            if key != self._counted[0]:
                self._counted = key, self._count()
            large = self._counted[1]
        return totals if large is None or not totals else {**totals, "overflow_steps": float(large)}

    def _count(self) -> int | None:
        """In a long run, several steps that share a bin count once."""
        ratios = self._record.tensor_series("overflow_ratio", bins=_BINS).values
        return None if np.isnan(ratios).all() else int((ratios > LARGE_OVERFLOW).any(axis=1).sum())


def overflow_share(totals: Mapping[str, float]) -> float:
    return totals.get("overflow_steps", 0.0) / max(1.0, totals.get("steps", 0.0))


def clipped_share(record: RecordReader, start: int, stop: int) -> float | None:
    """The mean over the tensors that were sampled in these steps."""
    shares = record.tensor_series("overflow_fraction", bins=stop - start, start=start, stop=stop).values
    sampled = shares[~np.isnan(shares)]
    return float(sampled.mean()) if len(sampled) else None
