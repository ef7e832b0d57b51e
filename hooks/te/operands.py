"""The tensors that a TE module casts, as they are before the cast.

Fused modules never expose the norm's output or the MLP's hidden values, so these are recomputed for a
few tokens.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformer_engine.pytorch as te

from fp8guard.hooks.products import is_plain
from fp8guard.hooks.te import attention, private, recompute
from fp8guard.hooks.te.layers import GRAD_OUTPUT, INPUT, WEIGHT, Layer
from fp8guard.hooks.te.recompute import rows


@dataclass(frozen=True)
class Operand:
    tensor: int
    values: torch.Tensor  # the whole tensor, or whole rows of it; a weight may be stored in FP8


def weights(layer: Layer) -> Iterator[Operand]:
    for gemm, weight in enumerate(private.weights(layer.module)):
        if is_plain(weight) or private.is_quantized(weight):
            yield Operand(layer.index(min(gemm, len(layer.parts) - 1), WEIGHT), weight)


class Pass:
    """One call of one layer. It must not keep the input, since the backward hook keeps this object."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._splits: list[int] | None = None
        self._hidden: tuple[torch.Tensor, torch.Tensor] | None = None  # the tokens, and their values

    def _by_gemm(self, tensor: torch.Tensor, kind: int) -> Iterator[Operand]:
        if self._splits is None:
            yield Operand(self._layer.index(0, kind), tensor)
        elif self._splits:
            for gemm, own in enumerate(rows(tensor).split(self._splits)):
                if self._splits[gemm]:
                    yield Operand(self._layer.index(gemm, kind), own)

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Iterator[Operand]:
        """Given `output`, the recomputed tokens include the one where it peaks."""
        layer, module = self._layer, self._layer.module
        if isinstance(module, te.GroupedLinear):
            splits = args[1] if len(args) > 1 else kwargs["m_splits"]
            # Splits that live on the GPU are not worth a sync: such a call has only its weights sampled.
            on_device = isinstance(splits, torch.Tensor) and not splits.is_cpu
            self._splits = [] if on_device else [int(size) for size in splits]
        x: Any = args[0] if args else kwargs.get("inp")
        if not is_plain(x):
            return
        if not isinstance(module, te.LayerNormLinear | te.LayerNormMLP):
            yield from self._by_gemm(x.detach(), INPUT)
            return
        act = recompute.activation(module.activation) if isinstance(module, te.LayerNormMLP) else None
        tokens = recompute.choose_tokens(x, output if act else None)
        bias = None if module.normalization == "RMSNorm" else module.layer_norm_bias
        normed = recompute.normed(rows(x)[tokens].float(), module, module.layer_norm_weight, bias)
        yield Operand(layer.index(0, INPUT), normed)
        if act and (weight := recompute.values_of(private.weights(module)[0])) is not None:
            hidden = recompute.times(normed, weight.T)
            self._hidden = tokens, (hidden + module.fc1_bias if module.use_bias else hidden)
            yield Operand(layer.index(1, INPUT), act(self._hidden[1]))

    def backward(self, grad: torch.Tensor) -> Iterator[Operand]:
        layer, module = self._layer, self._layer.module
        if not is_plain(grad):
            return
        if not isinstance(module, te.LayerNormMLP):
            yield from self._by_gemm(grad, GRAD_OUTPUT)
            return
        yield Operand(layer.index(1, GRAD_OUTPUT), grad)
        act, weight = recompute.activation(module.activation), recompute.values_of(private.weights(module)[1])
        if self._hidden is not None and act and weight is not None:
            tokens, hidden = self._hidden
            upstream = recompute.times(rows(grad)[tokens], weight)
            yield Operand(layer.index(0, GRAD_OUTPUT), recompute.through(act, hidden, upstream))


class AttentionPass:
    """One call of attention. Its other casts are inside the kernel, where no sample reaches."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> Iterator[Operand]:
        if (joined := attention.joined_inputs(args, kwargs)) is not None:
            yield Operand(self._layer.index(attention.QKV, INPUT), joined)

    def backward(self, grad: torch.Tensor) -> Iterator[Operand]:
        if is_plain(grad):
            yield Operand(self._layer.index(attention.OUT, GRAD_OUTPUT), grad)
