"""Arrays as short, strict JSON."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def plain(values: ArrayLike, digits: int = 6) -> list[float | str | None]:
    """NaN becomes None, and an infinity "inf" or "-inf"."""
    return [
        float(f"{value:.{digits}g}") if abs(value) < 1e308 else None if math.isnan(value) else str(value)
        for value in np.asarray(values, float).tolist()
    ]


def thinned(x: ArrayLike, y: ArrayLike, stretches: int = 1000) -> dict[str, Any]:
    """A line of at most three points a stretch: the lowest, the highest and the first non-finite."""
    xs, ys = np.asarray(x, float), np.asarray(y, float)
    if xs.ndim != 1 or xs.shape != ys.shape:
        raise ValueError(f"a line needs as many x as y values, not {xs.shape} and {ys.shape}")
    if len(xs) > 3 * stretches:
        width = -(-len(xs) // stretches)
        grid = np.pad(ys, (0, -len(ys) % width), mode="edge").reshape(-1, width)
        finite = np.isfinite(grid)
        picks = (np.where(finite, grid, np.inf).argmin(1), np.where(finite, grid, -np.inf).argmax(1))
        found = np.stack([*picks, np.where(finite.all(1), picks[0], finite.argmin(1))])
        keep = np.union1d(np.minimum(found + width * np.arange(len(grid)), len(xs) - 1), [0, len(xs) - 1])
        xs, ys = xs[keep], ys[keep]
    return {"x": plain(xs, digits=15), "y": plain(np.where(np.isfinite(ys), ys, np.nan))}
