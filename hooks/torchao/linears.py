"""torchao's own layer classes: `Float8Linear`, `MXFP8Linear` and `NVFP4Linear`."""

from typing import Any

import torch

from fp8guard.hooks.scaling import NVFP4, TENSOR
from fp8guard.hooks.torchao import private
from fp8guard.hooks.torchao.sampler import CastSampler, Family, Site, plain_linear, watched


def family(module: Any) -> Family | None:
    if isinstance(module, kind := private.Float8Linear):
        private.check_fit(module)
        scalings = private.scalings(module.config)
        per_tensor = all(scaling.tile == TENSOR for scaling in scalings if scaling)
        recipe = "tensorwise" if per_tensor else "rowwise"
    elif isinstance(module, kind := private.mxfp8_linear()):
        recipe, scalings = "mxfp8", private.mx_scalings(module)
    elif isinstance(module, kind := private.nvfp4_linear()):
        recipe, scalings = "nvfp4", NVFP4
    else:
        return None
    site = Site(kind, "forward", _nvfp4_forward if recipe == "nvfp4" else _forward)
    return Family(f"torchao {recipe}", scalings, (site,), lambda each: _cannot_switch(each, kind))


def _cannot_switch(module: Any, kind: Any) -> str | None:
    if private.gathers_in_fp8(module):
        return "FSDP gathers its weight in FP8. Turn off enable_fsdp_float8_all_gather"
    if private.casts_around(module):
        return "tensor parallelism casts its input before it runs. Use torch's own parallel styles"
    if getattr(module, "process_group", None) is not None:
        return "its NVFP4 kernels also do the communication of tensor parallelism"
    if "forward" in vars(module) or type(module).forward is not kind.forward:
        return "it has a forward of its own in place of torchao's"
    return None


def _forward(quantized: Any) -> Any:
    def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
        probe: CastSampler | None = self._fp8guard
        if probe is not None and probe.switched:
            return watched(probe, input, None, plain_linear(input, self.weight, self.bias))
        return watched(probe, input, self.weight, quantized(self, input))

    return forward


def _nvfp4_forward(quantized: Any) -> Any:
    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        probe: CastSampler | None = self._fp8guard
        if probe is not None and probe.switched:  # its product is in BF16 whatever it is given
            output = plain_linear(x.bfloat16(), self.weight, None)
            return watched(probe, x, None, output if self.bias is None else output + self.bias)
        return watched(probe, x, self.weight, quantized(self, x))

    return forward
