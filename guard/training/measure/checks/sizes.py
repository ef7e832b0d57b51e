"""After a load: is a weight far larger than its peers, as FP8 codes are without their scale?"""

from collections.abc import Sequence

import numpy as np

from fp8guard.hooks.protocol import Array
from fp8guard.hooks.storage import local
from fp8guard.training.measure.checks.matrices import Matrix, positions, usual_size, values
from fp8guard.training.measure.checks.readings import Readings

SIGNAL = "layer_weight_ratio"
_ELEMENTS = 512
_LEAST_PEER = 0.05  # so that one weight drawn from a unit normal never stands out
_LARGEST_PEER = 4  # FP8 and INT8 codes average some tens, and may be all that a model holds


def _may_have_any_size(matrix: Matrix) -> bool:
    """As an embedding may, or a weight's scales and norms, or codes that are stored in FP8 or packed."""
    kind, key, weight = type(matrix.module).__name__, matrix.key, matrix.parameter
    if "Embedding" in kind or "Norm" in kind or "scale" in key or not ("weight" in key or "proj" in key):
        return True
    return bool(weight.dtype.itemsize == 1 or weight.numel() == max(weight.shape))


class SizeCheck:
    """Only the weights of products are compared, and not a head that is tied to an embedding."""

    def __init__(self, matrices: Sequence[Matrix], readings: Readings) -> None:
        self._readings = readings
        left_out = {id(matrix.parameter) for matrix in matrices if _may_have_any_size(matrix)}
        self._matrices = [matrix for matrix in matrices if id(matrix.parameter) not in left_out]
        self._usual = {matrix.tensor: usual_size(matrix.parameter) for matrix in self._matrices}

    def measure(self) -> None:
        for matrix in self._matrices:
            if (weight := matrix.parameter) is not None and local(weight).numel():
                self._readings.add(matrix.tensor, _size, sample=values(weight, positions(weight, _ELEMENTS)))

    def compare(self, signals: dict[str, Array]) -> None:
        """Turn the sizes into ratios. Many peers may be near zero, as adapters are, hence the quartile."""
        if (sizes := signals.get(SIGNAL)) is None:
            return
        peers = sizes[sizes < _LARGEST_PEER]
        level = np.quantile(peers, 0.75, method="lower") if peers.size else 0.0
        sizes[list(self._usual)] /= np.maximum(list(self._usual.values()), max(level, _LEAST_PEER))


def _size(sample: Array) -> dict[str, float]:
    """The mean magnitude, which a pretrained weight's few outliers hardly move."""
    return {SIGNAL: float(np.abs(sample).mean())}
