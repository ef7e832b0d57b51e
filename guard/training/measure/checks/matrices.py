"""The model's weight matrices, and the tensor under which each one's checks are reported."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from fp8guard.hooks.names import named_modules
from fp8guard.hooks.protocol import TensorId
from fp8guard.hooks.samples import ELEMENTS, spread
from fp8guard.hooks.storage import elements, local, plain_parts


@dataclass(frozen=True, eq=False)
class Matrix:
    tensor: int  # its index among this rank's tensors
    layer: str
    part: str
    module: torch.nn.Module
    key: str

    @property
    def parameter(self) -> Any:
        """Looked up each time, since a load or a conversion may replace it."""
        return self.module._parameters.get(self.key)

    @property
    def gradient(self) -> torch.Tensor | None:
        """This rank's shard. Megatron, and TE's fused accumulation, keep it in `main_grad`."""
        grad = getattr(self.parameter, "main_grad", None)
        grad = self.parameter.grad if grad is None else grad
        return None if grad is None else local(grad)


def positions(tensor: torch.Tensor, most: int = ELEMENTS) -> torch.Tensor:
    shard = local(tensor)
    return spread(shard.numel(), shard.shape[-1], most, shard.device)


def usual_size(weight: torch.Tensor) -> float:
    """That of an element at initialisation, for a weight of this shape."""
    return 0.5 / math.sqrt(max(weight.shape[1:].numel(), 1))


def unquantized(weight: torch.Tensor) -> torch.Tensor | None:
    """This rank's shard, out of any wrapper of torchao's or torchtitan's. None if it is stored quantized."""
    first, *others = plain_parts(weight).values()
    return first if not others and first.is_floating_point() and first.shape == local(weight).shape else None


def values(weight: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
    """A weight that is stored with block scales can only be decoded whole."""
    found = elements(weight if (plain := unquantized(weight)) is None else plain, at)
    return torch.take(local(weight).dequantize(), at).float() if found is None else found


def _own(modules: Iterable[torch.nn.Module]) -> list[tuple[torch.nn.Module, str]]:
    return [
        (module, key)
        for module in modules
        if not isinstance(module, torch.jit.ScriptModule)  # which takes no hooks
        for key, parameter in module.named_parameters(recurse=False)
        if not is_lazy(parameter) and parameter.dim() > 1 and parameter.is_floating_point()
    ]


def find_matrices(
    model: torch.nn.Module, fp8_tensors: Sequence[TensorId]
) -> tuple[list[Matrix], list[TensorId]]:
    """Also the tensors that plain layers add. They are numbered after the FP8 ones."""
    cast: dict[str, list[tuple[int, str]]] = {}
    for index, (layer, kind, part) in enumerate(fp8_tensors):
        if kind == "weight":
            cast.setdefault(layer, []).append((index, part))
    matrices: list[Matrix] = []
    plain: list[TensorId] = []
    taken: set[torch.nn.Module] = set()
    for layer, module in named_modules(model):
        if layer in cast:
            held = _own([module]) or _own(module.modules())  # one of TE's ops may wrap the linear
            taken.update(owner for owner, _ in held)
            pairs = zip(cast[layer], held, strict=False)
            matrices += [Matrix(index, layer, part, *place) for (index, part), place in pairs]
        elif module not in taken:
            for _, key in _own([module]):
                part = "" if key == "weight" else key
                matrices.append(Matrix(len(fp8_tensors) + len(plain), layer, part, module, key))
                plain.append((layer, "weight", part))
    return matrices, plain
