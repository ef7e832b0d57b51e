"""Fewer rows for a tracker that cannot take them all, without losing a peak or an action."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from fp8guard.record.table import worst
from fp8guard.trackers.protocol import INCIDENTS, LAYERS, STRETCH, Row

_ROWS_A_DOUBLING = 500


def merged(old: Row, new: Row) -> Row:
    """One row for two: the layers' worst readings, and the first step that the guard acted on or the last."""
    if new.section == LAYERS:
        shared = old.values.keys() & new.values.keys()
        peaks = {
            key: float(worst(key.rpartition("/")[2])(old.values[key], new.values[key])) for key in shared
        }
        return replace(new, values={**old.values, **new.values, **peaks})
    kept, other = (old, new) if old.notable else (new, old)
    return replace(kept, values={**other.values, **kept.values})


def thinned(held: Mapping[str, Row], rows: Iterable[Row]) -> tuple[list[Row], dict[str, Row]]:
    """The rows to write, and by section the one to hold for the next call.

    The first 1,000 steps stay as they are. From there, each doubling of the run's length gets 500 rows.
    """
    ready, waiting = [], dict(held)
    for row in rows:
        old = waiting.pop(row.section, None)
        if old is not None and _stretch(old) == _stretch(row):
            row = merged(old, row)
        elif old is not None:
            ready.append(old)
        if row.section == INCIDENTS or row.step < 2 * _ROWS_A_DOUBLING:
            ready.append(row)
        else:
            waiting[row.section] = row
    return ready, waiting


def _stretch(row: Row) -> tuple[int, int]:
    width = 2 ** max(0, (row.step // _ROWS_A_DOUBLING).bit_length() - 1)
    return width, row.step // (width * (STRETCH if row.section == LAYERS else 1))
