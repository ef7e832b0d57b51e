"""High-precision copies of weights that are stored in FP8, for a layer that runs outside FP8.

TE's own copies lack the attributes through which it adds a weight's gradient to `main_grad`.
"""

from typing import Any

import torch

from fp8guard.hooks.te import private

_MARK = "grad_added_to_main_grad"
_CARRIED = ("main_grad", _MARK, "overwrite_main_grad", "zero_out_wgrad", "zero_tensor_dummy_wgrad")


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Any, fused: bool) -> Any:
        ctx.set_materialize_grads(False)  # TE gives no gradient once it has added it to `main_grad`
        ctx.marked = weight if fused and hasattr(weight, _MARK) else None
        return weight.dequantize()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        if ctx.marked is not None:  # this gradient is a placeholder, which Megatron must not add again
            setattr(ctx.marked, _MARK, True)
        return grad, None


def dequantized(module: Any) -> dict[str, torch.Tensor]:
    """By parameter name. Gradients reach the parameters, or their `main_grad`, as they do in FP8."""
    copies = {}
    for name, weight in module.named_parameters(recurse=False):
        if private.is_quantized(weight):
            copies[name] = _Dequantize.apply(weight, module.fuse_wgrad_accumulation)  # type: ignore[no-untyped-call]
            vars(copies[name]).update({key: vars(weight)[key] for key in _CARRIED if key in vars(weight)})
    return copies


def cannot_dequantize(module: Any) -> str | None:
    """Why a copy's gradient would not reach its parameter. Else None."""
    if not private.has_fp8_weights(module):
        return None
    if not module.fuse_wgrad_accumulation:
        if private.delays_wgrad(module):
            return "its weight is stored in FP8 and its gradient is delayed. Set fuse_wgrad_accumulation=True"
    elif any(private.lends_main_grad(weight) for weight in module.parameters(recurse=False)):
        return (
            "its weight is stored in FP8, and Megatron's FSDP makes its main_grad only in the backward pass"
        )
    return None
