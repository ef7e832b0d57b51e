"""The backward pass of TE's modules, whose norms and activations have to be recomputed."""

import functools
from typing import Any

import torch
import transformer_engine.pytorch as te

from fp8guard.hooks.backward import Block, LinearCall, Rms, back_through, fp32, norms, some
from fp8guard.hooks.products import is_plain
from fp8guard.hooks.te import private, recompute
from fp8guard.hooks.te.outputs import own_tokens, parallel_mode, span_of


def call_of(module: Any, key: str, x: Any, splits: Any, output: Any) -> LinearCall | None:
    """`key` names a weight, and `splits` are a grouped linear's. None where this rank cannot tell."""
    if not (is_plain(x) and is_plain(output)):
        return None
    if (mode := parallel_mode(module)) and module.sequence_parallel:
        return _ScatteredCall(module, x) if mode == "row" and isinstance(module, te.Linear) else None
    x, weight = recompute.rows(x), getattr(module, key)
    call: LinearCall
    if isinstance(module, te.GroupedLinear):
        if (span := span_of(key, splits)) is None:
            return None
        return LinearCall(x[span], lambda: recompute.values_of(weight), len(weight), span=span)
    if isinstance(module, te.LayerNormMLP):
        weights = [recompute.values_of(each) for each in private.weights(module)]
        if recompute.activation(module.activation) is None or weights[0] is None:
            return None
        call = _MlpCall(module, x, weights[0], first=key == "fc1_weight")
    elif isinstance(module, te.LayerNormLinear):
        call = _NormedCall(module, x, _normed(module, x), len(weight))
    elif isinstance(module, te.Linear):
        call = LinearCall(x, functools.partial(_joined, private.weights(module)), len(weight))
    else:
        return None
    call.checks_input = mode in (None, "row") and not getattr(module, "return_layernorm_output", False)
    return call


def _joined(pieces: list[Any]) -> torch.Tensor | None:
    values = [each for each in map(recompute.values_of, pieces) if each is not None]
    if len(values) < len(pieces):
        return None
    return torch.cat(values) if len(values) > 1 else values[0]


def _normed(module: Any, x: torch.Tensor) -> torch.Tensor:
    bias = None if module.normalization == "RMSNorm" else module.layer_norm_bias
    return recompute.normed(x, module, module.layer_norm_weight.detach(), bias)


class _ScatteredCall(LinearCall):
    """A row-parallel layer is given all tokens, but sees the output's gradient only for this rank's."""

    def __init__(self, module: Any, x: torch.Tensor) -> None:
        own = own_tokens(module, x)
        super().__init__(own, functools.partial(_joined, private.weights(module)), module.out_features)
        self._module, self._count = module, len(own)

    def own(self, gradient: torch.Tensor) -> torch.Tensor:
        rows = recompute.rows(gradient)
        return rows if len(rows) == self._count else own_tokens(self._module, rows)

    def weight_gradient(self, dy: torch.Tensor) -> None:
        return None


class _NormedCall(LinearCall):
    def __init__(self, module: Any, x: torch.Tensor, normed: torch.Tensor, outputs: int) -> None:
        super().__init__(normed, functools.partial(_joined, private.weights(module)), outputs)
        self._module, self._x = module, fp32(self.tokens(x))

    def _normed_gradient(self, dy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        return super().input_gradient(dy)

    def input_gradient(self, dy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        module = self._module
        if not is_plain(module.layer_norm_weight) or (found := self._normed_gradient(dy)) is None:
            return None
        normed, terms = found
        exact = recompute.through(functools.partial(_normed, module), self._x, normed.float())
        # The norm takes away the part of the gradient that lies along its input, but not that part's error.
        stretch = norms(module.layer_norm_weight + module.zero_centered_gamma) / norms(self._x)
        return exact, torch.maximum(norms(normed), terms) * stretch.nan_to_num_(posinf=0)


class _MlpCall(_NormedCall):
    """It recomputes all hidden values of a few tokens, and a few hidden values of all tokens."""

    def __init__(self, module: Any, x: torch.Tensor, fc1: torch.Tensor, *, first: bool) -> None:
        normed, (outputs, hidden) = _normed(module, x), module.fc2_weight.shape
        super().__init__(module, x, normed, outputs)
        self._first, self._hidden, self._channels = first, hidden, some(hidden)
        self._weights = private.weights(module)
        self._activation: Any = recompute.activation(module.activation)
        # Rounding puts some hidden values on the other side of a ReLU's kink, which doubles a healthy error.
        self.slack = 2 if module.activation in ("relu", "reglu") else 1
        bias = module.fc1_bias if module.use_bias else fc1.new_zeros(len(fc1))
        self._of_tokens = recompute.times(self.tokens(normed), fc1.T) + bias
        self._of_channels = recompute.times(normed, self._chosen(fc1).T) + self._chosen(bias)

    def _chosen(self, rows: torch.Tensor) -> torch.Tensor:
        """A gated activation has two rows of the first weight for each hidden channel."""
        return torch.unflatten(rows, 0, (-1, self._hidden))[:, self._channels].flatten(0, 1)

    def block(self, matrix: torch.Tensor) -> torch.Tensor:
        if self._first:
            return fp32(self._chosen(matrix[:, self._columns]))
        return fp32(matrix[self._rows, self._channels])

    def _hidden_gradient(self, dy: torch.Tensor, fc2: torch.Tensor) -> torch.Tensor:
        return recompute.through(self._activation, self._of_tokens, recompute.times(self.tokens(dy), fc2))

    def weight_gradient(self, dy: torch.Tensor) -> Block | None:
        if not self._first:
            few, whole = map(self._activation, (self._of_channels, self._of_tokens))
            return Block.of(dy[:, self._rows].float(), few, Rms.of(self.tokens(dy)), Rms.of(whole))
        if (fc2 := recompute.values_of(self._weights[1])) is None:
            return None
        upstream = recompute.times(dy, fc2[:, self._channels])
        hidden = recompute.through(self._activation, self._of_channels, upstream)
        return Block.of(hidden, self._inputs, Rms.of(self._hidden_gradient(dy, fc2)), self._usual)

    def _normed_gradient(self, dy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        fc1, fc2 = map(recompute.values_of, self._weights)
        return None if fc1 is None or fc2 is None else back_through(self._hidden_gradient(dy, fc2), fc1)
