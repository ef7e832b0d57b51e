"""Put rows in the order of their steps, without hiding a restart.

Ranks and loggers flush at their own pace, so a counter that goes back does not prove a restart. It does when
it returns to a step that every writer has already printed.
"""

import math
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp8guard.logs.layouts import RowLayout
from fp8guard.logs.notes import FaultNotes, at_step
from fp8guard.logs.rows import Spool

_LARGEST_STEP = 2**53
_UNSORTED = 0.05  # the share of rows that go back, in a log that is in no order at all

Entry = tuple[RowLayout, Sequence[float], float | None]  # a row and its step
Floats = NDArray[np.float64]
Indexes = NDArray[np.intp]


class Ordered(NamedTuple):
    entries: Iterator[Entry]
    interleaved: bool = False  # several writers gave each step


def _entry(layout: RowLayout, values: Sequence[float]) -> Entry:
    return layout, values, None if layout.step is None else values[layout.step[0]] * layout.step[1]


def is_step(step: float) -> bool:
    return abs(step) < _LARGEST_STEP


def _in_file_order(spool: Spool, layouts: Sequence[RowLayout]) -> Iterator[Entry]:
    return (_entry(layouts[index], values) for index, values in spool)


def _writers(places: Indexes) -> int:
    """How many times the log gives each step. A second run repeats steps too, but from far behind."""
    lag = np.maximum.accumulate(places) - places
    copies = np.bincount(places[lag <= places.max() / 2])
    return max(1, int(np.quantile(copies, 0.25, method="lower")))


def _fills_a_gap(steps: Floats, places: Indexes) -> NDArray[np.bool_]:
    """For each place, whether its step is as far from its neighbours as steps usually are."""
    distinct = np.empty(places.max() + 1)
    distinct[places] = steps
    moves = np.abs(np.diff(steps))
    wide = np.abs(np.diff(distinct, prepend=-math.inf, append=math.inf)) >= 0.75 * np.median(moves[moves > 0])
    return np.asarray(wide[:-1] & wide[1:])


def _restarts_by_count(steps: Floats, places: list[int], writers: int) -> Iterator[int]:
    fills = _fills_a_gap(steps, np.array(places))
    copies: Counter[int] = Counter()
    lowest = highest = places[0]
    start = went_back = 0
    for row, place in enumerate(places):
        if row and place < places[row - 1]:
            went_back = row
        if place < highest and place != places[row - 1] and went_back > start:
            if place in copies:
                restart = copies[place] >= writers
            else:
                rejoins = row + 1 < len(places) and places[row + 1] > highest
                restart = not (fills[place] and (place > lowest or rejoins))
            if restart:
                yield (start := went_back)
                copies = Counter(places[start:row])
                lowest, highest = places[start], place
        copies[place] += 1
        lowest, highest = min(lowest, place), max(highest, place)


def _restarts_by_rank(places: list[int], ranks: list[float]) -> Iterator[int]:
    latest: dict[float, int] = {}
    for row, (place, rank) in enumerate(zip(places, ranks, strict=True)):
        if place < latest.get(rank, 0):
            latest.clear()
            yield row
        latest[rank] = place


def _runs(steps: Floats, epochs: Floats, ranks: Floats, tally: FaultNotes) -> tuple[Indexes, bool]:
    """The run that each loss belongs to, and whether writers are interleaved in them."""
    places = np.unique(epochs + 1j * steps, return_inverse=True)[1]  # complex numbers sort as pairs
    back = np.flatnonzero(np.diff(places) < 0) + 1
    starts, writers = np.zeros(len(steps), np.intp), _writers(places)
    labelled = 1 < len(np.unique(ranks)) <= len(ranks) / 2
    if labelled:
        starts[list(_restarts_by_rank(places.tolist(), ranks.tolist()))] = 1
    elif places.max() + 1 < len(places) or len(back) < max(3, _UNSORTED * len(places)):
        starts[list(_restarts_by_count(steps, places.tolist(), writers))] = 1
    late = back[starts[back] == 0]
    if len(late) and not labelled:
        tally.add("Rows are out of order, and were sorted by step", at_step(steps[late[0]]), len(late))
    return np.cumsum(starts), len(late) >= 3 and writers > 1


def _columns(entries: Iterator[Entry]) -> Floats:
    """Each row's step, epoch and rank, and whether it has a loss."""
    cells, epoch = array("d"), 0.0
    for layout, values, step in entries:
        if layout.loss is not None and layout.epoch is not None and math.isfinite(values[layout.epoch]):
            epoch = values[layout.epoch]
        rank = -1.0 if layout.rank is None else values[layout.rank]
        cells.extend(
            (step if step is not None and is_step(step) else math.nan, epoch, rank, layout.loss is not None)
        )
    return np.frombuffer(cells).reshape(-1, 4).T


def _goes_back(spool: Spool, layouts: Sequence[RowLayout]) -> bool:
    """Most logs never do, and need no memory for sorting."""
    counters = [None if layout.loss is None else layout.step for layout in layouts]
    previous = -math.inf
    for index, values in spool:
        if (counter := counters[index]) and is_step(step := values[counter[0]] * counter[1]):
            if step < previous:
                return True
            previous = step
    return False


def in_order(spool: Spool, layouts: Sequence[RowLayout], tally: FaultNotes) -> Ordered:
    if not _goes_back(spool, layouts):
        return Ordered(_in_file_order(spool, layouts))
    steps, epochs, ranks, has_loss = _columns(_in_file_order(spool, layouts))
    losses = np.flatnonzero((has_loss > 0) & ~np.isnan(steps))
    if not np.any((np.diff(steps[losses]) < 0) & (np.diff(epochs[losses]) > 0)):
        epochs = np.zeros_like(epochs)  # the counter does not start again with each epoch
    runs, interleaved = _runs(steps[losses], epochs[losses], ranks[losses], tally)
    if np.all(np.diff(np.lexsort((steps[losses], epochs[losses], runs))) > 0):
        return Ordered(_in_file_order(spool, layouts))
    # A row with no step stays behind the row before it. One with no loss joins the nearer loss's run.
    rows = np.arange(len(steps))
    placed = np.maximum.accumulate(np.where(np.isnan(steps), 0, rows))
    steps = np.nan_to_num(steps[placed], nan=-math.inf)
    before = np.maximum(np.searchsorted(losses, placed, side="right") - 1, 0)
    after = np.minimum(before + 1, len(losses) - 1)
    nearer = np.where(abs(steps[losses[after]] - steps) < abs(steps[losses[before]] - steps), after, before)
    ordered = spool.select(np.lexsort((steps, epochs[losses[nearer]], runs[nearer])))
    return Ordered((_entry(layouts[index], values) for index, values in ordered), interleaved)
