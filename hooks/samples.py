"""Pick a few elements of a tensor on its device, and judge their cast on the host."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch

from fp8guard.hooks.formats import Format
from fp8guard.hooks.protocol import Array, Numerics
from fp8guard.hooks.transfer import Transfer

ELEMENTS = 4096
# A loop that never reaches `guard.step` must not fill the device with samples.
MOST_PENDING = 4096


@functools.lru_cache(maxsize=256)
def spread(size: int, width: int, most: int, device: torch.device) -> torch.Tensor:
    """Up to `most` indices into `size` elements, covering every position modulo `width` alike."""
    if size <= most:
        return torch.arange(size, device=device)
    stride = -(-size // most)
    while math.gcd(stride, width) > 1:  # a stride that divides the width would see a few channels only
        stride += 1
    return torch.arange(0, size, stride, device=device)


def pick(tensor: torch.Tensor) -> torch.Tensor:
    return torch.take(tensor, spread(tensor.numel(), tensor.shape[-1], ELEMENTS, tensor.device))


@dataclass(frozen=True)
class Sample:
    """Elements of one tensor before its cast."""

    tensor: int
    values: torch.Tensor
    scale: torch.Tensor  # what they were multiplied by: one number, or one each
    format: Format


def statistics(values: Array, scale: Array, format: Format) -> dict[str, float]:
    """The sampled signals. An all-zero sample, such as padding, says nothing and gives none."""
    magnitudes = np.abs(values)
    scaled = magnitudes * scale
    if np.isnan(scaled.max()):
        known = ~np.isnan(scaled)
        magnitudes, scaled = magnitudes[known], scaled[known]
        scale = scale[known] if scale.size > 1 else scale
    nonzero = np.count_nonzero(magnitudes)
    if not nonzero:
        return {}
    rounded = format.round(scaled)
    peak = magnitudes.max()
    unit = magnitudes / peak  # keeps the squares and fourth powers inside float32
    squares, error = unit * unit, unit - rounded / scale / peak
    energy = float(squares.sum())
    return {
        # The slack spares an amax that its own scale rounded a hair over the top.
        "overflow_fraction": np.count_nonzero(scaled > format.largest * 1.000001) / scaled.size,
        "underflow_fraction": (nonzero - np.count_nonzero(rounded)) / nonzero,
        "quantization_error": math.sqrt(float(error @ error) / energy),
        "kurtosis": float(squares @ squares) * unit.size / energy**2,
    }


class SampleQueue:
    """The samples of one step, on their way from the hooks to the signals."""

    def __init__(self, tensors: int) -> None:
        self._tensors = tensors
        self._samples: list[Sample] = []
        self._values: list[tuple[str | None, int, torch.Tensor]] = []
        self._sent_samples: list[tuple[Sample, int, int]] = []
        self._sent_values: list[tuple[str | None, int, int]] = []

    @property
    def full(self) -> bool:
        return len(self._samples) + len(self._values) >= MOST_PENDING

    def add(self, sample: Sample) -> None:
        self._samples.append(sample)

    def add_value(self, signal: str, tensor: int, value: torch.Tensor) -> None:
        """Queue a signal that was reduced on the device."""
        self._values.append((signal, tensor, value))

    def add_idle(self, tensor: int, values: torch.Tensor) -> None:
        """Queue the amax of a tensor that ran outside FP8."""
        self._values.append((None, tensor, values.abs().max()))

    def collect(self, transfer: Transfer) -> None:
        self._sent_samples = [(s, transfer.add(s.values), transfer.add(s.scale)) for s in self._samples]
        self._sent_values = [(name, tensor, transfer.add(value)) for name, tensor, value in self._values]
        self._samples, self._values = [], []

    def decode(self, transfer: Transfer, into: Numerics) -> None:
        with np.errstate(all="ignore"):  # an Inf element makes some signals NaN, which reads as missing
            for sample, values, scale in self._sent_samples:
                for name, value in statistics(transfer[values], transfer[scale], sample.format).items():
                    self._keep_worst(into, name, sample.tensor, value)
        for signal, tensor, ticket in self._sent_values:
            value = float(transfer[ticket][0])
            if signal is None:
                into.idle_amax[tensor] = max(value, into.idle_amax.get(tensor, 0.0))
            else:
                self._keep_worst(into, signal, tensor, value)
        self._sent_samples, self._sent_values = [], []

    def _keep_worst(self, into: Numerics, name: str, tensor: int, value: float) -> None:
        if name not in into.signals:
            into.signals[name] = np.full(self._tensors, np.nan, np.float32)
        before = into.signals[name][tensor]
        if value > before or before != before:
            into.signals[name][tensor] = value
