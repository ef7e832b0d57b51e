"""Modules whose weights `quantize_` has wrapped, so that each dense or grouped GEMM with them is quantized.

The module is one layer, however many weights it has. The compiler looks neither into the wrapper's
`__torch_function__` nor for overrides of a grouped GEMM. So a compiled module other than `nn.Linear`
cannot be switched.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fp8guard.hooks.torchao import private
from fp8guard.hooks.torchao.sampler import (
    PATCH,
    CastSampler,
    Family,
    Site,
    note_tracing,
    plain_linear,
    watched,
)

# `quantize_` wraps their weights too, but they make no GEMM that it takes over.
_WITHOUT_GEMM = (torch.nn.Embedding, torch.nn.modules.conv._ConvNd)


def family(module: Any) -> Family | None:
    weights = [weight for weight in module.parameters(recurse=False) if weight.dim() > 1]
    configs = [config for weight in weights if (config := private.wrapper_config(weight)) is not None]
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    if not configs or isinstance(module, _WITHOUT_GEMM) or owner is torch.nn.Module:
        return None
    recipe, scalings = private.wrapper_recipe(configs[0], grouped=weights[0].dim() > 2)

    def cannot_switch(module: Any) -> str | None:
        if "forward" in vars(module):
            return "it has a forward of its own in place of its class's"
        if owner is not torch.nn.Linear and (PATCH.tracing.happened or module._fp8guard.in_older_graph):
            return "torch.compile hides its GEMMs with torchao's wrapped weights"
        if recipe == "mxfp8" and owner is torch.nn.Linear and module.bias is not None:
            return "torchao's MXFP8 wrapper may leave out its bias, which a switch would then bring in"
        return None

    site = Site(owner, "forward", _linear_forward if owner is torch.nn.Linear else _forward)
    return Family(f"torchao {recipe}", scalings, (site,), cannot_switch, several_weights=len(configs) > 1)


def _linear_forward(real: Any) -> Any:
    def forward(self: Any, input: torch.Tensor) -> Any:
        probe: CastSampler | None = self._fp8guard
        if probe is None:
            return real(self, input)
        if not torch.compiler.is_compiling() and not private.is_wrapped(self.weight):
            probe.refusal = "tensor parallelism hides its wrapped weight"
        if probe.switched:
            output = plain_linear(input, private.unwrapped(self.weight), private.unwrapped(self.bias))
            return watched(probe, input, None, output)
        return watched(probe, input, self.weight, real(self, input))

    return forward


def _forward(real: Any) -> Any:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        probe: CastSampler | None = self._fp8guard
        if probe is None:
            return real(self, *args, **kwargs)
        if torch.compiler.is_compiling():
            note_tracing()
            return real(self, *args, **kwargs)
        with _Gemms(probe):
            return real(self, *args, **kwargs)

    return forward


class _Gemms(TorchFunctionMode):
    def __init__(self, probe: CastSampler) -> None:
        super().__init__()
        self._probe = probe

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        probe, kwargs = self._probe, kwargs or {}
        if len(args) < 2 or not private.is_wrapped(args[1]):
            return func(*args, **kwargs)
        grouped = func is torch._grouped_mm and kwargs.get("offs") is not None
        if not grouped and func is not F.linear:
            if func.__name__ in ("mm", "matmul", "addmm"):
                probe.refusal = f"it uses its wrapped weight in {func.__name__}. Use F.linear"
            return func(*args, **kwargs)
        input, weight = args[:2]
        if private.is_mx(input):
            probe.refusal = "its tokens arrive in MXFP8 already"
        elif probe.switched:
            weight = private.unwrapped(weight)
            bias = private.unwrapped(args[2] if len(args) > 2 else kwargs.get("bias"))
            if not grouped:
                return watched(probe, input, None, plain_linear(input, weight, bias))
            output = func(input.bfloat16(), weight.bfloat16(), offs=kwargs["offs"])
            return watched(probe, input, None, output if bias is None else output + bias.to(output.dtype))
        output = func(*args, **kwargs)
        return watched(probe, input, weight.mT if grouped else weight, output, kwargs.get("offs"))
