"""The sampled signals: what a cast does to a handful of elements, worked out on the host."""

import math

import numpy as np

from fp8guard.hooks.formats import Format
from fp8guard.hooks.protocol import Array
from fp8guard.hooks.scaling import Scaling

# A tensor's norm is at most this many times that of a fair sample, up to four billion elements.
_MOST_NORM_RATIO = 1024


def statistics(
    values: Array, scale: Array, format: Format, gains: Array | None = None, *, stochastic: bool = False
) -> dict[str, float]:
    """An all-zero sample, such as padding, says nothing and gives no signals.

    `scale` is one number, or one for each value. Stochastic rounding is judged by its expected outcome.
    `gains` tell how strongly each value enters the layer's output.
    """
    magnitudes = np.abs(values)
    scaled = magnitudes * scale
    if math.isnan(scaled.max()):
        known = ~np.isnan(scaled)
        magnitudes, scaled = magnitudes[known], scaled[known]
        scale = scale[known] if scale.size > 1 else scale
        gains = None if gains is None else gains[known]
    nonzero = np.count_nonzero(magnitudes)
    if not nonzero:
        return {}
    rounded = format.round(scaled)
    peak = magnitudes.max()
    unit = magnitudes / peak  # keeps the squares and fourth powers inside float32
    squares, error = unit * unit, unit - rounded / scale / peak
    lost, noise = float(nonzero - np.count_nonzero(rounded)), float(error @ error)
    if stochastic:
        # A value at distance d from its nearest neighbour goes to the other with probability d / spacing.
        inside = (scaled <= format.largest) & (scaled > format.smallest * 1e-6)
        distance, spacing = np.abs(error[inside]), (format.spacing(scaled) / scale / peak)[inside]
        noise += float(distance @ (spacing - 2 * distance))
        lost = float(np.maximum(1 - scaled[magnitudes > 0] / format.smallest, 0).sum())
    energy = float(unit @ unit)
    return {
        **({} if gains is None else {"weighted_quantization_error": _weighted(error, unit, gains)}),
        # The slack spares an amax that its own scale rounded a hair over the top.
        "overflow_fraction": np.count_nonzero(scaled > format.largest * 1.000001) / scaled.size,
        "underflow_fraction": lost / nonzero,
        "quantization_error": math.sqrt(noise / energy),
        "kurtosis": float(squares @ squares) * unit.size / energy**2,
        "format_bits": format.bits,
    }


def _weighted(error: Array, values: Array, gains: Array) -> float:
    """An outlier hides the loss of all other values from a plain error, even if the weight ignores it."""
    noise, size = (float(np.linalg.norm(each.astype(np.float64) * gains)) for each in (error, values))
    return noise / size if size else 0.0


def dynamic_statistics(
    values: Array,
    peaks: Array | None,
    ends: Array,
    scaling: Scaling,
    block_size: float,
    gains: Array | None = None,
    is_gradient: bool = False,
) -> dict[str, float]:
    """The same for a cast that derives its scales. The arguments are those of a `DynamicSample`."""
    top = np.abs(ends).max(keepdims=True)
    amax = float(top[0])
    with np.errstate(all="ignore"):
        scales = scaling.scales(top if peaks is None else peaks, amax)
        found = statistics(values, scales, scaling.format, gains, stochastic=scaling.stochastic)
        broken = scaling.breaks(amax if peaks is None else float(ends[0]), amax)
        if is_gradient and found:
            # A softmax's gradient lies in a few elements. The amax stands for those that the sample missed.
            found["quantization_error"] *= min(1.0, _MOST_NORM_RATIO * float(np.linalg.norm(values / top)))
    # A NaN amax reads as missing. Beside the next micro-batch's finite one, its scale would blame the layer.
    broken = broken and not math.isnan(amax)
    return {**found, "amax": amax, "nonfinite_scale": broken, "block_size": block_size}
