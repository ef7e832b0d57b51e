"""The checks' small tensors, on their way through the step's one copy to become signals."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from fp8guard.hooks.protocol import Array
from fp8guard.hooks.transfer import Carried, Transfer

Formula = Callable[..., Mapping[str, float]]


class Readings:
    def __init__(self, tensors: int) -> None:
        self._missing = np.full(tensors, np.nan, np.float32)
        self._queued: list[tuple[int, Formula, dict[str, Any]]] = []
        self._sent: list[tuple[int, Formula, Carried]] = []

    def add(self, tensor: int, formula: Formula, **arguments: Any) -> None:
        """`formula` runs on the host, with an array in place of each tensor among its arguments."""
        self._queued.append((tensor, formula, arguments))

    def add_value(self, tensor: int, signal: str, value: torch.Tensor) -> None:
        self.add(tensor, lambda value: {signal: float(value[0])}, value=value)

    def forget(self) -> None:
        self._queued = []

    def collect(self, transfer: Transfer) -> None:
        queued, self._queued, self._sent = self._queued, [], []
        self._sent += (
            (tensor, formula, transfer.carry(given, np.float64)) for tensor, formula, given in queued
        )

    def decode(self) -> dict[str, Array]:
        """A value that is not finite reads as missing: the rules on NaN and Inf speak for it."""
        sent, self._sent = self._sent, []
        signals: dict[str, Array] = {}
        if not sent:
            return signals
        with np.errstate(all="ignore"):
            for tensor, formula, arguments in sent:
                for signal, value in formula(**arguments()).items():
                    if math.isfinite(value):
                        if signal not in signals:
                            signals[signal] = self._missing.copy()
                        signals[signal][tensor] = value
        return signals
