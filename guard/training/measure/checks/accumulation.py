"""Explain the gradient that a weight ends up with as a weighted sum of its parts.

A loop may unscale, clip or mask a gradient, so neither its size nor its zeros count.
"""

import math

import numpy as np

from fp8guard.hooks.protocol import Array

LOST, REPLACED = "layer_micro_batches_lost", "layer_gradient_replaced"
_ELEMENTS_A_PART = 6
_SURE = 4  # standard errors
_UNDERWEIGHT = 0.6
_EXPLAINED = 0.35  # the largest relative residual; NVFP4's rounding alone leaves 0.2


def _is_multiple(a: Array, b: Array) -> bool:
    """By a positive factor, and up to the rounding of FP32."""
    return bool(0.999_999_99 * math.sqrt((a @ a) * (b @ b)) < a @ b < math.inf)


def compare(received: Array, parts: list[Array], others: list[Array]) -> dict[str, float]:
    """`others` may rightly be in the sum with any weight, such as what the buffer held before."""
    kept = received != 0
    parts, others = ([each[kept] for each in given if each[kept].any()] for given in (parts, others))
    if not parts or (room := int(kept.sum()) // _ELEMENTS_A_PART - len(others)) < 1:
        return {}
    if _is_multiple(received[kept], sum(parts[1:], parts[0])):  # as it mostly is, which spares the fit
        return {REPLACED: 0.0, **({LOST: 0.0} if min(len(parts), room) > 1 else {})}
    joined = -(-len(parts) // room)
    parts = [np.sum(parts[at : at + joined], 0) for at in range(0, len(parts), joined)]
    columns, received = np.stack(parts + others, 1), received[kept]
    if not (np.isfinite(columns).all() and np.isfinite(received).all()):
        return {}
    # Gradients have heavy tails, and the standard errors hold only if no few elements decide the fit.
    sizes = np.linalg.norm(columns, axis=0)
    spread = np.linalg.norm(columns / sizes, axis=1)
    spread += spread.mean()
    columns, received = columns / sizes / spread[:, None], received / spread
    inverse = np.linalg.inv(columns.T @ columns + 1e-9 * np.eye(len(sizes)))
    weights = inverse @ (columns.T @ received)
    fitted = columns @ weights
    # Clipping by value changes no sign, and an unrelated gradient has half of them wrong.
    found = {REPLACED: float(2 * np.abs(fitted)[fitted * received < 0].sum() / np.abs(fitted).sum())}
    residual = float(np.linalg.norm(received - fitted) / np.linalg.norm(received))
    if residual < _EXPLAINED and len(parts) > 1:
        noise = max(residual, 0.01) * np.linalg.norm(received) / np.sqrt(len(received) - len(sizes))
        margins = _SURE * noise * np.sqrt(np.diag(inverse))
        least, most = (((weights + sign * margins) / sizes)[: len(parts)] for sign in (-1, 1))
        found[LOST] = float(np.mean(most < _UNDERWEIGHT * least.max()) if least.max() > 0 else np.nan)
    return found
