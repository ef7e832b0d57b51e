"""torchtitan's MXFP8 and NVFP4 linears, dense and grouped, which run on torchao's kernels.

They are patched where they compute, inside their tensor parallelism and their regions of recompute.
"""

import functools
import sys
from dataclasses import replace
from typing import Any

import torch

from fp8guard.hooks.scaling import MXFP8, NVFP4
from fp8guard.hooks.torchao import gathered, private
from fp8guard.hooks.torchao.sampler import CastSampler, Family, Site, plain_linear, watched

_PACKAGE = "torchtitan.quantization"
_DENSE = {"mxfp8": (MXFP8, replace(MXFP8, tile=(32, 32)), MXFP8), "nvfp4": NVFP4}
_UNGATHERED = "its weight reaches it quantized, by another way than FSDP's all-gather"


def family(module: Any) -> Family | None:
    for recipe, scalings in _DENSE.items():
        name = f"torchtitan {recipe}"
        linear, experts = (sys.modules.get(f"{_PACKAGE}.{recipe}.{part}") for part in ("linear", "experts"))
        if isinstance(module, kind := getattr(linear, f"{recipe.upper()}Linear", ())):
            tensors = sys.modules[f"{_PACKAGE}.{recipe}.tensor"]
            sharded = f"_LinearShardedTensorWith{recipe.upper()}Compute"
            private.require("torchtitan", "0.4", [(kind, ["_linear"]), (tensors, [sharded])])
            gather = Site(getattr(tensors, sharded), "_build_operands", gathered.watch_gathers)
            return Family(name, scalings, (Site(kind, "_linear", _linear), gather))
        # It makes a quantized subclass for each class of grouped linear that it converts.
        for kind in getattr(experts, f"_{recipe}_grouped_linear_cache", {}).values():
            if isinstance(module, kind):
                private.require("torchtitan", "0.4", [(kind, ["_grouped_mm"])])
                site = Site(kind, "_grouped_mm", functools.partial(_grouped_mm, kind))
                its = NVFP4 if recipe == "nvfp4" else private.mx_scalings(module._mxfp8_op_config)
                return Family(name, its, (site,))
    return None


def _linear(quantized: Any) -> Any:
    def linear(self: Any, input: torch.Tensor, weight: Any, bias: torch.Tensor | None) -> torch.Tensor:
        probe: CastSampler | None = self._fp8guard
        only_quantized = gathered.is_only_quantized(weight)
        if probe is not None and probe.switched:
            if not only_quantized or probe.gathered is not None:
                values = gathered.with_values(weight, probe.gathered) if only_quantized else weight
                output = plain_linear(input, values.flatten(0, -2), None if bias is None else bias.flatten())
                return watched(probe, input, None, output)
            probe.refusal = _UNGATHERED
        output = quantized(self, input, weight, bias)
        return watched(probe, input, None if only_quantized else getattr(weight, "_tensor", weight), output)

    return linear


def _grouped_mm(kind: Any, quantized: Any) -> Any:
    def grouped_mm(self: Any, **operands: torch.Tensor) -> torch.Tensor:
        probe: CastSampler | None = self._fp8guard
        if probe is not None and probe.switched:
            output = super(kind, self)._grouped_mm(**operands)
        else:
            output = quantized(self, **operands)
        return watched(probe, operands["input_RI"], operands["weight_EOI"], output, operands["offsets_E"])

    return grouped_mm
