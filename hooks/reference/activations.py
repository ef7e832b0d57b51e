"""Activation functions and their gradients, with the cast that TE fuses into them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from fp8guard.hooks.reference.casts import emit_activation, is_fused, load
from fp8guard.hooks.reference.formats import rows

Activation = Callable[[torch.Tensor], torch.Tensor]


def gelu(x: torch.Tensor) -> torch.Tensor:
    return F.gelu(x, approximate="tanh")


def _gated(function: Activation) -> Activation:
    def gated(x: torch.Tensor) -> torch.Tensor:
        gate, value = x.chunk(2, -1)
        return function(gate) * value

    return gated


_PLAIN: dict[str, Activation] = {
    "gelu": gelu,
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "srelu": lambda x: F.relu(x).square(),
    "silu": F.silu,
}
_GATES = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu", "swiglu": "silu"}
_ALL = {
    **_PLAIN,
    **{name: _gated(_PLAIN[gate]) for name, gate in _GATES.items()},
    "glu": _gated(torch.sigmoid),
}


def gradient(function: Activation, grad: Any, x: Any) -> torch.Tensor:
    # The identity hooks keep an enclosing checkpoint from recording this little graph.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        x = load(x).requires_grad_()
        y = function(x)
        dx: torch.Tensor = torch.autograd.grad(y, x, load(grad).reshape(y.shape))[0]
        return dx


def _kernels(name: str, function: Activation) -> dict[str, Callable[..., Any]]:
    def forward(x: torch.Tensor, quantizer: Any) -> Any:
        return emit_activation(function(load(x)), quantizer, x.dtype)

    def backward(grad: torch.Tensor, x: torch.Tensor, quantizer: Any) -> Any:
        return emit_activation(gradient(function, grad, x), quantizer, x.dtype)

    def backward_with_bias(grad: torch.Tensor, x: torch.Tensor, quantizer: Any) -> tuple[torch.Tensor, Any]:
        dx = gradient(function, grad, x)
        summed = dx if is_fused(quantizer) else dx.to(x.dtype).float()
        return rows(summed).sum(0).to(x.dtype), emit_activation(dx, quantizer, x.dtype)

    return {name: forward, f"d{name}": backward, f"dbias_d{name}": backward_with_bias}


KERNELS = {key: kernel for name, function in _ALL.items() for key, kernel in _kernels(name, function).items()}
