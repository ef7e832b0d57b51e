"""Does a layer's output equal its input times its weight?"""

import collections
import functools
import importlib
import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fp8guard.hooks.custom.detection import looks_like_fp8
from fp8guard.hooks.products import Product, product, some_rows
from fp8guard.hooks.protocol import Array, TensorId
from fp8guard.training.measure.checks.linears import Linears, is_te, main_tensors, plain_values
from fp8guard.training.measure.checks.matrices import Matrix
from fp8guard.training.measure.checks.passes import StepHooks
from fp8guard.training.measure.checks.product_check import ProductCheck
from fp8guard.training.measure.checks.readings import Readings

SIGNAL = "layer_output_error"
PRODUCT_SIGNALS = (SIGNAL, "layer_input_gradient_error", "layer_weight_gradient_error")
_MATCHES = 0.2
_CLIPS = 1.1  # an overflow ratio
_CRUSHES, _CRUSHES_GRADIENTS = 8, 12  # bits of range
_FEWEST_TO_FIT = 24


def _is_scrambled(output: Array, exact: Array) -> bool:
    """Whether no multiplier, cap or activation that a layer may apply to its product explains the output."""
    left = []
    for got, z in zip(output, exact, strict=True):
        if (size := np.abs(z).max()) > 0:
            z = z / size
            curves = np.stack([z**0, z, np.abs(z), z * z, z * np.abs(z)], 1)
            rest = got - curves @ np.linalg.lstsq(curves, got, rcond=None)[0]
            left.append(rest.std() / got.std() if got.any() else 1.0)
    return output.shape[1] >= _FEWEST_TO_FIT and bool(np.median(left) > _MATCHES)


class OutputCheck(ProductCheck):
    def __init__(self, tensors: Sequence[TensorId], hooks: StepHooks, readings: Readings) -> None:
        super().__init__(Linears(), hooks, readings)
        self._tensors = tensors

    def _see(self, matrix: Matrix, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        x, splits, output = main_tensors(args, kwargs, output)
        if matrix not in self._waiting or x is None:
            return
        with torch._C._DisableAutocast():
            products = self._products(matrix, x, splits, output)
        for flip, found in products.items():
            self._waiting.discard(matrix)
            error = functools.partial(self._error, matrix, flip, list(products), len(found.output))
            self._readings.add(matrix.tensor, error, **found._asdict())

    def _products(self, matrix: Matrix, x: Any, splits: Any, output: Any) -> dict[bool, Product]:
        """For each way round in which the weight may be stored."""
        module = matrix.module
        if is_te(type(module)):
            te = importlib.import_module("fp8guard.hooks.te.outputs")
            found = te.product_of(module, matrix.key, x, splits, output)
            return {} if found is None else {False: found}
        flips, bias = self.linears.flips(matrix, x, output), module._parameters.get("bias")
        if not flips or (weight := plain_values(matrix.parameter)) is None:
            return {}
        bias = bias if bias is not None and bias.shape == output.shape[-1:] else None
        return {
            flip: product(some_rows(x), weight.T if flip else weight, bias, some_rows(output))
            for flip in flips
        }

    def _error(
        self, matrix: Matrix, flip: bool, flips: list[bool], tokens: int, **found: Array
    ) -> dict[str, float]:
        """That of the median token. In a healthy pretrained model a few hold outliers that NVFP4 blurs."""
        output, exact, bias, terms = (found[name].reshape(tokens, -1) for name in Product._fields)
        # Rounding errors grow with the terms of a sum, also where those cancel, and with the bias.
        sizes = np.maximum(np.square(exact).sum(1), terms.sum(1)) + 0.01 * np.square(bias).sum(1)
        errors = np.sqrt(np.square(output - exact - bias).sum(1) / sizes)[sizes != 0]  # padding is all zeros
        error = statistics.median(errors.tolist()) if errors.size and errors.min() >= 0 else math.nan
        if math.isfinite(error) and not self.linears.is_a_product(matrix, flip):
            # Fixed scales that do not suit a hand-written cast spoil even its first output.
            bare = len(flips) == 1 and not matrix.module._modules and looks_like_fp8(matrix.module)
            matches = error < _MATCHES or (bare and _is_scrambled(output, exact + bias))
            self.linears.settle(matrix, flip, matches=matches, last=flip == flips[-1])
        return {SIGNAL: error} if self.linears.is_a_product(matrix, flip) else {}

    def excuse(self, signals: dict[str, Array]) -> None:
        """A scale that lags its tensor also spoils the products. That passes, and has rules of its own."""
        if (ratios := signals.get("overflow_ratio")) is None:
            return
        for name in filter(signals.__contains__, PRODUCT_SIGNALS):
            fewest = _CRUSHES if name == SIGNAL else _CRUSHES_GRADIENTS
            for index in np.isfinite(signals[name]).nonzero()[0].tolist():
                casts = self._casts[self._tensors[index][0], name != SIGNAL]
                if any(ratios[at] > _CLIPS or signals["range_bits"][at] < fewest for at in casts):
                    signals[name][index] = np.nan

    @functools.cached_property
    def _casts(self) -> dict[tuple[str, bool], list[int]]:
        """Each layer's tensors, without and with its gradients."""
        found = collections.defaultdict[tuple[str, bool], list[int]](list)
        for index, (layer, kind, _) in enumerate(self._tensors):
            found[layer, True].append(index)
            found[layer, False] += [index] * (kind != "grad_output")
        return found
