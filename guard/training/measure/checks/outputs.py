"""Does a layer's output equal its input times its weight?"""

import functools
import importlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from fp8guard.hooks.products import Product, is_plain, product, some_rows
from fp8guard.hooks.protocol import Array, TensorId
from fp8guard.hooks.wrapping import has_library_forward
from fp8guard.training.measure.checks.matrices import Matrix, unquantized
from fp8guard.training.measure.checks.passes import StepHooks
from fp8guard.training.measure.checks.readings import Readings

SIGNAL = "layer_output_error"
_MATCHES = 0.2
_CLIPS, _CRUSHES = 1.1, 8  # an overflow ratio, and bits of range


def _plain_product(module: Any, x: Any, output: Any) -> Product | None:
    transposed = type(module).__name__ == "Conv1D"  # the GPT-2 family's linear
    if not (isinstance(module, torch.nn.Linear) or transposed) or "weight" not in module._parameters:
        return None
    # torchao and torchtitan wrap the weight. A DTensor's shard would give only a part of the product.
    weight = None if hasattr(module.weight, "placements") else unquantized(module.weight)
    if weight is None or not all(map(is_plain, (x, output, weight))):
        return None
    weight = weight.T if transposed else weight
    if weight.dim() != 2 or output.shape != (*x.shape[:-1], len(weight)):
        return None
    return product(some_rows(x), weight, module._parameters.get("bias"), some_rows(output))


def is_te(kind: type) -> bool:
    return any(base.__module__.startswith("transformer_engine.") for base in kind.__mro__)


class OutputCheck:
    def __init__(self, tensors: Sequence[TensorId], hooks: StepHooks, readings: Readings) -> None:
        self._tensors, self._hooks, self._readings = tensors, hooks, readings
        self._matched: dict[Matrix, bool] = {}  # of layers that may rightly compute something else
        self._waiting: set[Matrix] = set()

    def watch(self, matrices: Sequence[Matrix]) -> None:
        self.expect(matrices)
        self.listen(self._waiting)

    def expect(self, matrices: Iterable[Matrix]) -> None:
        self._waiting = set(filter(self._is_a_bare_product, matrices))

    def listen(self, matrices: Iterable[Matrix]) -> None:
        for matrix in matrices:
            self._hooks.after(matrix.module, functools.partial(self._see, matrix))

    def _is_a_bare_product(self, matrix: Matrix) -> bool:
        """An adapter such as LoRA adds to the product. It has weights of its own, or freezes this one."""
        module = matrix.module
        if has_library_forward(module):
            return True
        extra = any(p.dim() > 1 and p is not matrix.parameter for p in module.parameters())
        adapted = not matrix.parameter.requires_grad or (extra and not matrix.part)
        return not adapted and self._matched.get(matrix, True)

    def _see(self, matrix: Matrix, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if matrix not in self._waiting:
            return
        module, output = matrix.module, output[0] if isinstance(output, tuple) else output
        x = args[0] if args else kwargs.get("inp", kwargs.get("input"))
        if not torch.is_tensor(x) or not torch.is_tensor(output):
            return
        with torch.autocast(x.device.type, enabled=False):
            if is_te(type(module)):
                te = importlib.import_module("fp8guard.hooks.te.outputs")
                found = te.product_of(module, matrix.key, x, (*args[1:], kwargs.get("m_splits"))[0], output)
            else:
                found = _plain_product(module, x, output)
        if found is not None:
            self._waiting.discard(matrix)
            error = functools.partial(self._error, matrix, len(found.output))
            self._readings.add(matrix.tensor, error, **found._asdict())

    def _error(self, matrix: Matrix, tokens: int, **found: Array) -> dict[str, float]:
        """That of the median token. In a healthy pretrained model a few hold outliers that NVFP4 blurs."""
        output, exact, bias, terms = (found[name].reshape(tokens, -1) for name in Product._fields)
        # Rounding errors grow with the terms of a sum, also where those cancel, and with the bias.
        sizes = np.maximum(np.square(exact).sum(1), terms.sum(1)) + 0.01 * np.square(bias).sum(1)
        errors = np.sqrt(np.square(output - exact - bias).sum(1) / sizes)[sizes != 0]  # padding is all zeros
        error = float(np.median(errors)) if errors.size else math.nan
        known = has_library_forward(matrix.module)
        if math.isfinite(error) and not known and not self._matched.setdefault(matrix, error < _MATCHES):
            return {}
        return {SIGNAL: error}

    def excuse(self, signals: dict[str, Array]) -> None:
        """A scale that lags its tensor also spoils the output. That passes, and has rules of its own."""
        if SIGNAL not in signals or "overflow_ratio" not in signals:
            return
        lagging = (signals["overflow_ratio"] > _CLIPS) | (signals["range_bits"] < _CRUSHES)
        named = (self._tensors[index] for index in np.flatnonzero(lagging).tolist())
        layers = {layer for layer, kind, _ in named if kind != "grad_output"}
        for index in np.flatnonzero(np.isfinite(signals[SIGNAL])).tolist():
            if self._tensors[index][0] in layers:
                signals[SIGNAL][index] = np.nan
