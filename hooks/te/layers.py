"""Which TE modules are FP8 layers, and where each of their tensors keeps its scale."""

from dataclasses import dataclass
from typing import Any

import torch
import transformer_engine.pytorch as te

from fp8guard.hooks.names import named_modules
from fp8guard.hooks.protocol import KINDS, TensorId
from fp8guard.hooks.te.private import BACKWARD, FORWARD

INPUT, WEIGHT, GRAD_OUTPUT = range(3)


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    module: Any
    parts: tuple[str, ...]  # one a GEMM
    first: int  # the index of its first tensor in the adapter's list

    @property
    def tensors(self) -> list[TensorId]:
        return [(self.name, kind, part) for part in self.parts for kind in KINDS]

    def index(self, gemm: int, kind: int) -> int:
        return self.first + 3 * gemm + kind

    def slot(self, index: int) -> tuple[str, int]:
        """The direction and the column of a tensor's delayed-scaling state."""
        gemm, kind = divmod(index - self.first, 3)
        return (BACKWARD, 2 * gemm) if kind == GRAD_OUTPUT else (FORWARD, 3 * gemm + kind)


def _parts(module: Any) -> tuple[str, ...]:
    if isinstance(module, te.Linear | te.LayerNormLinear):
        return ("",)
    if isinstance(module, te.LayerNormMLP):
        return ("fc1", "fc2")
    if isinstance(module, te.GroupedLinear):
        return tuple(str(expert) for expert in range(module.num_gemms))
    return ()


def find_layers(model: torch.nn.Module) -> list[Layer]:
    layers: list[Layer] = []
    first = 0
    for name, module in named_modules(model):
        if parts := _parts(module):
            layers.append(Layer(name, module, parts, first))
            first += 3 * len(parts)
    return layers
