"""The tensors that one linear of TE's operations API casts.

An `ops.Sequential` shows only its own input and output. What lies between is recomputed for a few tokens,
as far as every op on the way has a stand-in.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fp8guard.hooks.products import is_plain
from fp8guard.hooks.te import recompute
from fp8guard.hooks.te.layers import GRAD_OUTPUT, INPUT, Layer
from fp8guard.hooks.te.operands import Operand
from fp8guard.hooks.te.recompute import Function, rows

_KEEPS_VALUES = {"Identity", "Quantize", "MakeExtraOutput"}
_KEEPS_GRADIENT = {"Identity", "Quantize", "Bias", "AddExtraInput", "AddInPlace"}


def _kind(op: Any) -> str:
    return type(op).__name__ if type(op).__module__.startswith("transformer_engine.") else ""


def _stand_in(op: Any) -> Function | None:
    kind = _kind(op)
    if getattr(op, "tensor_parallel_size", 1) > 1 or getattr(op, "glu_interleave_size", None):
        return None
    if not all(is_plain(parameter) for parameter in op.parameters()) and kind != "BasicLinear":
        return None
    if kind in _KEEPS_VALUES:
        return lambda x: x
    if kind == "BasicLinear" and (weight := recompute.values_of(op.weight)) is not None:
        return lambda x: recompute.times(x, weight.T)
    if kind in ("LayerNorm", "RMSNorm"):
        return lambda x: recompute.normed(x, op, op.weight, getattr(op, "bias", None))
    if kind == "Bias":
        return lambda x: x + op.bias
    if kind == "ConstantScale":
        return lambda x: x * op.scale
    return recompute.activation(kind.lower())


def _chained(ops: Sequence[Any]) -> Function | None:
    functions = [function for op in ops if (function := _stand_in(op))]
    if len(functions) < len(ops):
        return None
    return lambda x: functools.reduce(lambda value, function: function(value), functions, x)


class OpPass:
    """One call of the module that runs one op. Like `Pass`."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._before, self._after = layer.module.chain()
        # A residual at the end changes the values, but no gradient.
        while self._after and _kind(self._after[-1]) in _KEEPS_GRADIENT:
            self._after.pop()
        self._result: tuple[torch.Tensor, torch.Tensor] | None = None  # the tokens, and their values

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Iterator[Operand]:
        x: Any = args[0] if args else kwargs.get("input")
        if self._layer.module.grouped or not is_plain(x) or not (before := _chained(self._before)):
            return
        at_hand = all(_kind(op) in _KEEPS_VALUES for op in self._before)
        tokens = recompute.choose_tokens(x, None if at_hand else output)
        values = before(rows(x)[tokens].float())
        yield Operand(self._layer.index(0, INPUT), x.detach() if at_hand else values)
        if self._after and (linear := _stand_in(self._layer.module.op)):
            self._result = tokens, linear(values)

    def backward(self, grad: torch.Tensor) -> Iterator[Operand]:
        if self._layer.module.grouped or not is_plain(grad):
            return
        index = self._layer.index(0, GRAD_OUTPUT)
        if not self._after:
            yield Operand(index, grad)
        # An extra output has a gradient of its own, which this hook does not see.
        elif self._result is not None and all(_kind(op) != "MakeExtraOutput" for op in self._after):
            tokens, result = self._result
            if after := _chained(self._after):
                yield Operand(index, recompute.through(after, result, rows(grad)[tokens].float()))
