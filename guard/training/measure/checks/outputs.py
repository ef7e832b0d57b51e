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

from fp8guard.hooks.edges import call_graph
from fp8guard.hooks.products import Product, miscast_fits, product, some_rows
from fp8guard.hooks.protocol import Array, TensorId
from fp8guard.training.measure.checks.linears import (
    MATCHES,
    Linears,
    is_stated_linear,
    is_te,
    main_tensors,
    plain_values,
)
from fp8guard.training.measure.checks.matrices import Matrix
from fp8guard.training.measure.checks.passes import StepHooks
from fp8guard.training.measure.checks.product_check import ProductCheck
from fp8guard.training.measure.checks.readings import Readings

SIGNAL = "layer_output_error"
PRODUCT_SIGNALS = (SIGNAL, "layer_input_gradient_error", "layer_weight_gradient_error")
_CLIPS = 1.1  # an overflow ratio
_CRUSHES, _CRUSHES_GRADIENTS = 8, 12  # bits of range
_FEWEST_TO_FIT = 24


def _is_miscast(output: Array, cosines: Array) -> bool:
    """Whether operands that saturate or round to zero explain the output, and the true ones do not."""
    left = np.sqrt(1 - np.clip(cosines, 0, 1) ** 2)
    explained = left[0] > MATCHES and np.fmin.reduce(left) < min(left[0] / 2, 1.5 * MATCHES)
    return output.shape[1] >= _FEWEST_TO_FIT and bool(explained or not output.any())


class OutputCheck(ProductCheck):
    def __init__(self, tensors: Sequence[TensorId], hooks: StepHooks, readings: Readings) -> None:
        super().__init__(Linears(), hooks, readings)
        self._tensors = tensors

    def _see(self, matrix: Matrix, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        x, splits, output = main_tensors(args, kwargs, output)
        if matrix not in self._waiting or x is None:
            return
        does_more = False
        if output.grad_fn is not None and not is_stated_linear(matrix.module):
            graph = call_graph(output, (x, matrix.parameter))
            # An output that once matched and no longer does is a fault, unless a residual's gate has opened.
            does_more = graph.has_residual if self.linears.has_matched(matrix) else graph.does_more
        with torch._C._DisableAutocast():
            for flip, found in (products := self._products(matrix, x, splits, output)).items():
                self._waiting.discard(matrix)
                given = matrix, flip, list(products), len(found.output), does_more
                fits = None
                if matrix in self.linears.doubted and (weight := plain_values(matrix.parameter)) is not None:
                    fits = miscast_fits(some_rows(x), weight.T if flip else weight, found)
                error = functools.partial(self._error, *given)
                self._readings.add(matrix.tensor, error, fits=fits, **found._asdict())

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
        self, matrix: Matrix, flip: bool, flips: list[bool], tokens: int, does_more: bool, **found: Any
    ) -> dict[str, float]:
        """That of the median token. In a healthy pretrained model a few hold outliers that NVFP4 blurs."""
        output, exact, bias, terms = (found[name].reshape(tokens, -1) for name in Product._fields)
        # Rounding errors grow with the terms of a sum, also where those cancel, and with the bias.
        sizes = np.maximum(np.square(exact).sum(1), terms.sum(1)) + 0.01 * np.square(bias).sum(1)
        errors = np.sqrt(np.square(output - exact - bias).sum(1) / sizes)[sizes != 0]  # padding is all zeros
        error = statistics.median(errors.tolist()) if errors.size and errors.min() >= 0 else math.nan
        miscast = None if found["fits"] is None else _is_miscast(output - bias, found["fits"])
        self.linears.note_output(matrix, flip, flips, error, does_more=does_more, miscast=miscast)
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
