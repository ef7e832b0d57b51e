"""Choose the layers that remove most harm for a share of the FLOPs: a knapsack problem."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fp8guard.auditing.findings import LayerScore

# Of choices whose costs differ by less than one part in this many, only the best is followed up.
_RESOLUTION = 4096
_ROUNDING = 1e-9
_CURVE_POINTS = 100


class Selection(NamedTuple):
    layers: list[LayerScore]
    curve: list[tuple[float, float]]


def choose(layers: Sequence[LayerScore], budget: float) -> Selection:
    limit = budget + _ROUNDING
    # The choices so far that no cheaper one beats, by cost, and how each came from the round before.
    costs, gains = np.zeros(1), np.zeros(1)
    origins = []
    for layer in layers:
        count = len(costs)
        costs, gains = np.append(costs, costs + layer.flops), np.append(gains, gains + layer.harm)
        order = np.lexsort((-gains, costs))
        order = order[np.diff(np.maximum.accumulate(gains[order]), prepend=-1) > 0]
        kept = np.diff(np.ceil((costs[order] - limit) * _RESOLUTION), append=np.inf) > 0
        kept[0] = True  # the empty choice fits every budget
        order = order[kept]
        costs, gains = costs[order], gains[order]
        origins.append((count, order.astype(np.int32)))
    at, chosen = int(np.searchsorted(costs, limit, "right")) - 1, []
    for layer, (count, sources) in zip(reversed(layers), reversed(origins), strict=True):
        taken, at = divmod(int(sources[at]), count)
        if taken:
            chosen.append(layer)
    budgets = np.union1d(np.arange(_CURVE_POINTS + 1) / _CURVE_POINTS, [budget])
    left = (1 - gains[np.searchsorted(costs, budgets + _ROUNDING, "right") - 1]).clip(0).round(6)
    return Selection(chosen[::-1], list(zip(budgets.tolist(), left.tolist(), strict=True)))
