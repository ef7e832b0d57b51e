"""A window over a tensor signal: one ring for each tensor, since sampled signals arrive sparsely."""

from typing import Any, NamedTuple

import numpy as np

from fp8guard.rules.packing import COUNT, FLOAT, Packer, unpack
from fp8guard.rules.run_windows import NOISE_SCALE
from fp8guard.rules.tree import Measure
from fp8guard.rules.verdict import Floats, Indices
from fp8guard.rules.window_plans import WindowPlan

EVERY = slice(None)
Where = Indices | slice  # some tensors, or EVERY
_BLOCK = 128  # tensors that are put in order at a time, which takes several times their memory


def _median(rows: Floats) -> Floats:
    """Of each row, without its NaNs. Many times faster than np.nanmedian."""
    ordered = np.sort(rows, axis=1)
    count = rows.shape[1] - np.isnan(ordered).sum(axis=1)
    row = np.arange(len(rows))
    middle: Floats = (ordered[row, (count - 1) // 2].astype(np.float64) + ordered[row, count // 2]) / 2
    return middle


def _quantile(rows: Floats, q: float) -> Floats:
    """Of each row, without its NaNs."""
    ordered = np.sort(rows, axis=1)
    position = q * np.maximum(rows.shape[1] - np.isnan(ordered).sum(axis=1) - 1, 0)
    row, below = np.arange(len(rows)), position.astype(np.intp)
    low, high = ordered[row, below].astype(np.float64), ordered[row, np.ceil(position).astype(np.intp)]
    between: Floats = low + (high - low) * (position - below)
    return between


def _mad(rows: Floats) -> Floats:
    return _median(np.abs(rows - _median(rows)[:, None]))


def order_statistic(measure: Measure, rows: Floats) -> Floats:
    """Of each row, without its NaNs. For `noise` the oldest value must come first."""
    name, q = measure
    if name == "noise":
        return NOISE_SCALE * _mad(np.diff(rows.astype(np.float64)))
    if name in ("min", "max"):
        extremes: Floats = (np.fmin if name == "min" else np.fmax).reduce(rows, axis=1)
        return extremes
    return _quantile(rows, q) if name == "quantile" else _median(rows) if name == "median" else _mad(rows)


class _Moments:
    """Running sums of each ring, so that mean and std do not cost a pass over it."""

    def __init__(self, size: int) -> None:
        self.origin, self.sum, self.squares, self.peak = (np.zeros(size) for _ in range(4))

    def replace(self, where: Where, old: Floats, new: Floats) -> None:
        origin = self.origin[where]
        entering, leaving = new - origin, old - origin
        leaving[np.isnan(leaving)] = 0
        change = entering - leaving
        self.sum[where] += change
        self.squares[where] += change * (entering + leaving)
        self.peak[where] = np.maximum(self.peak[where], self.squares[where])

    def restart(self, tensors: Indices, rings: Floats) -> None:
        rings = rings.astype(np.float64)
        origin = np.nansum(rings, axis=0) / np.maximum(np.isfinite(rings).sum(axis=0), 1)
        self.origin[tensors], self.sum[tensors] = origin, 0
        self.squares[tensors] = self.peak[tensors] = np.nansum((rings - origin) ** 2, axis=0)


class Offer(NamedTuple):
    """A step's finite values of one signal, for all windows over it."""

    where: Where
    values: Floats

    @classmethod
    def of(cls, values: Floats) -> "Offer":
        (finite,) = np.isfinite(values).nonzero()
        where = EVERY if len(finite) == len(values) else finite
        return cls(where, values[where].astype(np.float32, copy=False))


class TensorWindow:
    def __init__(self, plan: WindowPlan, size: int) -> None:
        self.plan = plan
        self._rings = np.full((plan.length, size), np.nan, np.float32)
        self._tensors = np.arange(size)
        self._slot = np.arange(size)  # where each tensor's next value goes, in the flattened rings
        self._taken = np.zeros(size, np.intp)  # values, including those that have left the ring
        self._debt = np.zeros(size, np.intp)  # as in RunWindow
        self._indebted = False
        self._moments = _Moments(size) if any(name in ("mean", "std") for name, _ in plan.measures) else None
        self._latest: tuple[Where, dict[str, Floats]] | None = None  # a z-score reads both moments
        # A sort is repeated only for the tensors that have had a value since.
        self._cache = {m: np.zeros(size) for m in plan.measures if m[0] not in ("mean", "std", "previous")}
        self._sorted_at = np.full(size, -1, np.intp)

    def read(self, measure: Measure, least: int, where: Where) -> Floats:
        function = measure[0]
        if function == "previous":  # the oldest value, which is NaN until the ring is full
            return self._rings.reshape(-1)[self._slot[where]]
        if measure in self._cache:
            values = self._sorted(measure, where)
        else:
            if self._latest is None or self._latest[0] is not where:
                self._latest = (where, self._mean_and_std(where))
            values = self._latest[1][function]
        return np.where(self._taken[where] >= least, values, np.nan)

    def _mean_and_std(self, where: Where) -> dict[str, Floats]:
        moments = self._moments
        assert moments is not None
        count = np.minimum(self._taken[where], self.plan.length)
        shift = moments.sum[where] / count
        spread = moments.squares[where] - moments.sum[where] * shift
        # Subtracting a huge value that has left the ring cancels the digits of all the others.
        (inexact,) = (spread < 1e-6 * moments.peak[where]).nonzero()
        if inexact.size:
            tensors = self._tensors[where][inexact]
            moments.restart(tensors, self._rings[:, tensors])
            shift[inexact], spread[inexact] = 0, moments.squares[tensors]
        return {"mean": moments.origin[where] + shift, "std": np.sqrt(spread / count)}

    def _sorted(self, measure: Measure, where: Where) -> Floats:
        stale = self._tensors[where][self._sorted_at[where] != self._taken[where]]
        if stale.size:
            rows = np.ascontiguousarray(self._rings[:, stale].T)
            for each, cache in self._cache.items():
                cache[stale] = order_statistic(each, self._in_order(stale) if each[0] == "noise" else rows)
            self._sorted_at[stale] = self._taken[stale]
        return self._cache[measure][where]

    def _in_order(self, tensors: Indices) -> Floats:
        """One row for each tensor, oldest first, with NaN in front until it is full."""
        slots = self._slot[tensors, None] + np.arange(self.plan.length) * len(self._tensors)
        rows: Floats = self._rings.take(slots, mode="wrap")
        return rows

    def feed(self, offer: Offer, held: Indices, dropped: bool) -> None:
        if not self.plan.takes_all and (dropped or held.size or self._indebted):
            offer = self._hold_out(offer, held, dropped)
        (where, new), size, flat = offer, len(self._tensors), self._rings.reshape(-1)
        slots = self._slot[where]
        if self._moments:
            self._moments.replace(where, flat[slots], new)
            self._latest = None
        flat[slots] = new
        slots += size
        slots[slots >= flat.size] -= flat.size
        if where is not EVERY:  # else `slots` is a view
            self._slot[where] = slots
        self._taken[where] += 1

    def _hold_out(self, offer: Offer, held: Indices, dropped: bool) -> Offer:
        debt, admitted = self._debt, np.zeros(len(self._debt), bool)
        admitted[offer.where] = True
        out = np.full(len(debt), dropped)
        out[held] |= self._taken[held] >= self.plan.least
        out &= admitted & (debt >= 0)
        admitted &= ~out
        debt += out - np.sign(debt) * admitted
        debt[debt >= self.plan.patience] = -self.plan.length
        self._indebted = bool(debt.any())
        return Offer(admitted.nonzero()[0], offer.values[admitted[offer.where]])

    def clear(self, where: Where) -> None:
        tensors = self._tensors[where]
        self._assign(tensors, np.full((len(tensors), self.plan.length), np.nan), 0)

    def _assign(self, tensors: Indices, rows: Floats, debt: Any) -> None:
        self._rings[:, tensors] = rows.T
        self._slot[tensors] = tensors
        self._taken[tensors], self._sorted_at[tensors] = (~np.isnan(rows)).sum(axis=1), -1
        self._debt[tensors] = debt
        self._indebted = bool(self._debt.any())
        self._latest = None
        if self._moments:
            self._moments.restart(tensors, self._rings[:, tensors])

    def state(self, pack: Packer) -> dict[str, Any]:
        """Only the values that it holds, tensor by tensor and oldest first."""
        (filled,) = self._taken.nonzero()
        blocks = (self._in_order(each) for each in np.array_split(filled, len(filled) // _BLOCK + 1))
        values = np.concatenate([rows[~np.isnan(rows)] for rows in blocks])
        return {
            "values": pack(values, FLOAT),
            "counts": pack(np.minimum(self._taken, self.plan.length), COUNT),
            "debt": pack(self._debt, COUNT),
        }

    def load(self, state: dict[str, Any], saved: Indices, tensors: Indices) -> None:
        """Give `tensors` the history that the tensors at `saved` have in `state`."""
        if not tensors.size:
            return
        rows = values = unpack(state["values"], FLOAT)
        if "counts" in state:  # earlier releases stored whole rows
            counts, length = unpack(state["counts"], COUNT), self.plan.length
            rows = np.full((len(counts), length), np.nan, np.float32)
            rows[np.arange(length) >= length - counts[:, None]] = values
        self._assign(tensors, rows[saved], unpack(state["debt"], COUNT)[saved])
