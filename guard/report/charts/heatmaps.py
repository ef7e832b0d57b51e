"""One tensor signal over layers and steps."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fp8guard.record.jsonfiles import Json
from fp8guard.record.series import TensorSeries
from fp8guard.record.table import LOW_IS_WORST, Array
from fp8guard.report.page import plain

ROWS = 16
_MISSED_TURNS = 3  # a layer whose wait for a sample is this many times the usual one was not measured


@dataclass(frozen=True)
class Suspects:
    """What is known of the layers in a stretch of steps, apart from their readings."""

    first: Sequence[str]
    """The first few that each incident names, the latest incident's first."""
    blamed: Collection[str]
    origins: Collection[str]
    bf16: Mapping[str, list[list[int]]]


def heatmap(series: TensorSeries, kinds: Sequence[str], suspects: Suspects, *, sampled: bool) -> Json | None:
    """A row each for the worst layers, and one for the rest: a thousand rows would hide any one of them."""
    layers, values = series.by_layer(kinds)
    measured = np.count_nonzero(~np.isnan(values), axis=0)
    if not measured.any():
        return None
    kept = [i for i, layer in enumerate(layers) if measured[i] or layer in suspects.bf16]
    layers, rows = [layers[i] for i in kept], values.T[kept]
    reach = _reach(rows, sampled=sampled)
    labels, others = layers, list[str]()
    if len(layers) > ROWS:
        badness = np.nan_to_num(-rows if series.signal in LOW_IS_WORST else rows, nan=-np.inf)
        position = {layer: index for index, layer in enumerate(layers)}
        named = [position[layer] for layer in suspects.first if layer in position][: ROWS // 2]
        worst = np.argsort(-badness.max(axis=1), kind="stable")[:ROWS].tolist()
        chosen = sorted(list(dict.fromkeys(named + worst))[: ROWS - 1])
        rest = np.setdiff1d(np.arange(len(layers)), chosen)
        worst_of_rest = rest[badness[rest].argmax(axis=0)]
        others = [layers[index] for index in worst_of_rest]
        rows = np.vstack([rows[chosen], rows[worst_of_rest, np.arange(rows.shape[1])]])
        labels = [*(layers[index] for index in chosen), f"worst of {len(layers) - len(chosen):,} others"]
    return {
        "signal": series.signal,
        "labels": labels,
        "blamed": [label in suspects.blamed for label in labels],
        "origins": [label in suspects.origins for label in labels],
        "bf16": [suspects.bf16.get(label, []) for label in labels],
        "others": others,  # the layer behind each cell of the last row
        "edges": [*series.steps.tolist(), int(series.last_steps[-1]) + 1],
        "reach": reach,
        "values": [plain(row, digits=3) for row in rows],
    }


def _reach(rows: Array, *, sampled: bool) -> int:
    """How many cells may lie between two samples of a layer. The more layers take turns, the more."""
    layer, cell = np.nonzero(~np.isnan(rows))
    within, samples, width = np.diff(layer) == 0, np.bincount(layer), rows.shape[1]
    gaps, longest = np.diff(cell)[within], np.zeros(len(samples), np.intp)
    np.maximum.at(longest, layer[1:][within], gaps)
    # A layer's longest gap may be an outage, and is left out.
    counts = np.bincount(gaps, minlength=width + 1) - np.bincount(longest[samples > 2], minlength=width + 1)
    counts[width] += np.count_nonzero(samples == 1)
    # The gap in which the median cell lies, since a run's first steps and suspect layers are sampled densely.
    cells = np.cumsum(counts * np.arange(width + 1))
    usual = int(np.searchsorted(cells, cells[-1] / 2))
    # Under a recipe with no stored scale, even the amax is only sampled.
    return _MISSED_TURNS * usual if sampled or usual > 1 else 0
