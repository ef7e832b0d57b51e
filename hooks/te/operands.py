"""The tensors that a TE module casts, as they are before the cast.

Fused modules never expose the norm's output or the MLP's hidden values, so these are recomputed for a
few tokens.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te

from fp8guard.hooks.samples import spread
from fp8guard.hooks.te import private
from fp8guard.hooks.te.layers import GRAD_OUTPUT, INPUT, WEIGHT, Layer

_TOKENS = 32
_Function = Callable[[torch.Tensor], torch.Tensor]
_PLAIN: dict[str, _Function] = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "srelu": lambda x: F.relu(x).square(),
    "silu": F.silu,
}
_GATES: dict[str, _Function] = {
    "geglu": _PLAIN["gelu"],
    "qgeglu": _PLAIN["qgelu"],
    "reglu": F.relu,
    "sreglu": _PLAIN["srelu"],
    "swiglu": F.silu,
    "glu": torch.sigmoid,
}


@dataclass(frozen=True)
class Operand:
    tensor: int
    values: torch.Tensor  # the whole tensor, or whole rows of it


def _is_plain(tensor: Any) -> bool:
    """False for a tensor that arrives already quantized, which this layer does not cast."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.numel() > 0


def _tokens(tensor: torch.Tensor) -> torch.Tensor:
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows[spread(len(rows), len(rows), _TOKENS, rows.device)].float()


def _normed(module: Any, x: torch.Tensor) -> torch.Tensor:
    gain = module.layer_norm_weight.float() + module.zero_centered_gamma
    if module.normalization == "RMSNorm":
        return F.rms_norm(x, x.shape[-1:], gain, module.eps)
    return F.layer_norm(x, x.shape[-1:], gain, module.layer_norm_bias.float(), module.eps)


def _activation(module: Any) -> _Function | None:
    if gate := _GATES.get(module.activation):
        return lambda x: gate(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]
    return _PLAIN.get(module.activation)


def _times(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (rows.to(weight.dtype) @ weight).float()


class Pass:
    """One call of one layer."""

    def __init__(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._layer = layer
        self._input: Any = args[0] if args else kwargs.get("inp")
        self._splits: list[int] | None = None
        self._hidden: torch.Tensor | None = None
        if isinstance(layer.module, te.GroupedLinear):
            splits = args[1] if len(args) > 1 else kwargs["m_splits"]
            # Splits that live on the GPU are not worth a sync: such a call has only its weights sampled.
            on_device = isinstance(splits, torch.Tensor) and not splits.is_cpu
            self._splits = [] if on_device else [int(size) for size in splits]

    def _by_gemm(self, tensor: torch.Tensor, kind: int) -> Iterator[Operand]:
        if self._splits is None:
            yield Operand(self._layer.index(0, kind), tensor)
        elif self._splits:
            for gemm, rows in enumerate(tensor.reshape(-1, tensor.shape[-1]).split(self._splits)):
                if len(rows):
                    yield Operand(self._layer.index(gemm, kind), rows)

    def forward(self) -> Iterator[Operand]:
        layer, module = self._layer, self._layer.module
        x, self._input = self._input, None  # the backward hook keeps this object; do not keep the input
        weights = private.weights(module)
        for gemm, weight in enumerate(weights):
            if _is_plain(weight):
                yield Operand(layer.index(min(gemm, len(layer.parts) - 1), WEIGHT), weight.detach())
        if not _is_plain(x):
            return
        if not isinstance(module, te.LayerNormLinear | te.LayerNormMLP):
            yield from self._by_gemm(x.detach(), INPUT)
            return
        normed = _normed(module, _tokens(x))
        yield Operand(layer.index(0, INPUT), normed)
        if isinstance(module, te.LayerNormMLP) and (act := _activation(module)) and _is_plain(weights[0]):
            hidden = _times(normed, weights[0].T)
            self._hidden = hidden + module.fc1_bias if module.use_bias else hidden
            yield Operand(layer.index(1, INPUT), act(self._hidden))

    def backward(self, grad: torch.Tensor) -> Iterator[Operand]:
        layer, module = self._layer, self._layer.module
        if not _is_plain(grad):
            return
        if not isinstance(module, te.LayerNormMLP):
            yield from self._by_gemm(grad, GRAD_OUTPUT)
            return
        yield Operand(layer.index(1, GRAD_OUTPUT), grad)
        if self._hidden is not None and (act := _activation(module)):
            upstream = _times(_tokens(grad), private.weights(module)[1])
            with torch.enable_grad():
                hidden = self._hidden.detach().requires_grad_()
                (through,) = torch.autograd.grad(act(hidden), hidden, upstream)
            yield Operand(layer.index(0, GRAD_OUTPUT), through)
