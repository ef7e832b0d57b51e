"""Which TE modules are FP8 layers, and where each of their tensors keeps its scale."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformer_engine.pytorch as te

from fp8guard.hooks.names import named_modules
from fp8guard.hooks.protocol import ATTENTION_PARTS, KINDS, TensorId
from fp8guard.hooks.te import attention, private
from fp8guard.hooks.te.private import BACKWARD, FORWARD
from fp8guard.hooks.te.private.ops import Op, linears

INPUT, WEIGHT, GRAD_OUTPUT = range(3)


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    module: Any  # a TE module, or an `Op`
    parts: tuple[str, ...]  # one a GEMM
    first: int  # the index of its first tensor in the adapter's list
    neighbours: tuple[Any, ...] = ()  # the modules, itself included, that may hand each other FP8 tensors

    @functools.cached_property
    def is_attention(self) -> bool:
        return private.is_attention(self.module)

    @property
    def tensors(self) -> list[TensorId]:
        return [(self.name, kind, part) for part in self.parts for kind in KINDS]

    @property
    def caller(self) -> Any:
        """The module whose hooks fire when this layer runs."""
        return self.module.caller if isinstance(self.module, Op) else self.module

    def index(self, gemm: int, kind: int) -> int:
        return self.first + 3 * gemm + kind

    def slot(self, index: int) -> tuple[str, int]:
        """The direction and the column of a tensor's quantizer and delayed-scaling state."""
        gemm, kind = divmod(index - self.first, 3)
        if self.is_attention:
            return BACKWARD if kind == GRAD_OUTPUT else FORWARD, attention.SLOTS[gemm][kind]
        forward, backward = (2, 1) if isinstance(self.module, Op) else (3, 2)
        return (BACKWARD, backward * gemm) if kind == GRAD_OUTPUT else (FORWARD, forward * gemm + kind)


def _parts(module: Any) -> tuple[str, ...]:
    if isinstance(module, Op):
        return tuple(str(expert) for expert in range(module.gemms)) if module.grouped else ("",)
    if isinstance(module, te.Linear | te.LayerNormLinear):
        return ("",)
    if isinstance(module, te.LayerNormMLP):
        return ("fc1", "fc2")
    if isinstance(module, te.GroupedLinear):
        return tuple(str(expert) for expert in range(module.num_gemms))
    return ATTENTION_PARTS if private.is_attention(module) else ()


def _candidates(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    named = list(named_modules(model))
    names = {module: name for name, module in named}
    containers = {unit: m for _, m in named if isinstance(m, te.ops.Sequential) for unit in m}
    taken: set[Any] = set()
    for name, module in named:
        ops = [op for op in linears(module) if op not in taken]
        taken.update(ops)
        for op in ops:
            yield name if len(ops) == 1 else names[op], Op(op, module, containers.get(module, module))
        if not ops:
            yield name, module


def find_layers(model: torch.nn.Module) -> list[Layer]:
    layers: list[Layer] = []
    first = 0
    blocks = (each for each in model.modules() if isinstance(each, te.MultiheadAttention))
    groups = (tuple(filter(_parts, block.children())) for block in blocks)
    neighbours = {module: group for group in groups for module in group}
    for name, module in _candidates(model):
        if parts := _parts(module):
            layers.append(Layer(name, module, parts, first, neighbours.get(module, ())))
            first += 3 * len(parts)
    return layers
