"""Plain-torch stand-ins for what TE fuses, to recompute hidden values for a few tokens."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from fp8guard.hooks.products import is_plain
from fp8guard.hooks.samples import spread
from fp8guard.hooks.te import private

TOKENS = 32
Function = Callable[[torch.Tensor], torch.Tensor]
_PLAIN: dict[str, Function] = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "srelu": lambda x: F.relu(x).square(),
    "silu": F.silu,
}
_GATES: dict[str, Function] = {
    "geglu": _PLAIN["gelu"],
    "qgeglu": _PLAIN["qgelu"],
    "reglu": F.relu,
    "sreglu": _PLAIN["srelu"],
    "swiglu": F.silu,
    "glu": torch.sigmoid,
}


def rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def choose_tokens(x: torch.Tensor, output: Any = None) -> torch.Tensor:
    """Evenly spread rows of `x`, and the row where `output` peaks.

    A hidden outlier in a single token sets the scale of all, and shows in that token's output.
    """
    count = x.shape[:-1].numel()
    tokens = spread(count, count, TOKENS, x.device)
    if count <= TOKENS or not is_plain(output) or output.shape[:-1].numel() != count:
        return tokens
    peaks = torch.maximum(rows(output).amax(1), rows(output).amin(1).neg_())
    return torch.cat([tokens, peaks.argmax(0, keepdim=True)])


def activation(name: str) -> Function | None:
    if gate := _GATES.get(name):
        return lambda x: gate(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]
    return _PLAIN.get(name)


def normed(x: torch.Tensor, norm: Any, gain: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """An RMS norm if there is no bias."""
    gain = (gain.float() + norm.zero_centered_gamma).to(x.dtype)
    if bias is None:
        return F.rms_norm(x, x.shape[-1:], gain, norm.eps)
    return F.layer_norm(x, x.shape[-1:], gain, bias.to(x.dtype), norm.eps)


def values_of(weight: Any) -> torch.Tensor | None:
    """None for a weight that FSDP holds in shards just now."""
    if private.is_quantized(weight):
        weight = weight.dequantize()
    return weight.detach() if is_plain(weight) else None


def times(tokens: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (tokens.to(weight.dtype) @ weight).float()


def through(function: Function, x: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """The gradient at `x`, given that of `function(x)`."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x), x, grad)[0]
