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


def _is_table(matrix: Matrix) -> bool:
    kind = type(matrix.module).__name__
    return "Embedding" in kind or "Norm" in kind or not ("weight" in matrix.key or "proj" in matrix.key)


class SizeCheck:
    """Only the weights of products are compared. An embedding, and a head tied to it, may have any size."""

    def __init__(self, matrices: Sequence[Matrix], readings: Readings) -> None:
        self._readings = readings
        tables = {id(matrix.parameter) for matrix in matrices if _is_table(matrix)}
        self._matrices = [matrix for matrix in matrices if id(matrix.parameter) not in tables]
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
