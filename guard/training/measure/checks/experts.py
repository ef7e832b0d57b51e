"""How evenly are the tokens spread over a mixture's experts? Reported under its first expert layer."""

import functools
import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fp8guard.hooks.names import named_modules
from fp8guard.hooks.products import is_plain
from fp8guard.hooks.protocol import Array
from fp8guard.training.measure.checks.matrices import Matrix
from fp8guard.training.measure.checks.passes import StepHooks
from fp8guard.training.measure.checks.readings import Readings

# What TE, Megatron, torchtitan and Hugging Face call the argument that says where the tokens go.
_ROUTING = re.compile(r"m_splits|.*tokens_per_expert.*|top_k_index")
_LEAST_TOKENS = 8  # for each expert, or chance alone leaves many idle
_UNEVEN = 1.25


def _routing_argument(module: torch.nn.Module) -> tuple[int, str] | None:
    if not inspect.isfunction(forward := inspect.getattr_static(type(module), "forward")):  # TorchScript's
        return None
    names = list(inspect.signature(forward).parameters)[1:]
    return next(((at, name) for at, name in enumerate(names) if _ROUTING.fullmatch(name)), None)


@dataclass(frozen=True)
class _Mixture:
    matrix: Matrix
    experts: torch.nn.Module  # it is told the routing, or lists the experts
    parent: torch.nn.Module  # it sees every token
    routing: tuple[int, str] | None  # the place and the name of the argument that tells `experts`


def _find_mixtures(model: torch.nn.Module, matrices: Sequence[Matrix]) -> dict[str, _Mixture]:
    first = {matrix.module: matrix for matrix in reversed(matrices)}
    mixtures, inside = {}, set[torch.nn.Module]()
    for _, parent in named_modules(model):
        for name, module in parent.named_children():
            is_list = isinstance(module, torch.nn.ModuleList) and name.endswith("experts") and len(module) > 1
            if module not in inside and (is_list or _routing_argument(module)):
                inside.update(module.modules())
                if matrix := next((first[each] for each in module.modules() if each in first), None):
                    mixtures[matrix.layer] = _Mixture(matrix, module, parent, _routing_argument(module))
    return mixtures


class ExpertCheck:
    def __init__(
        self, model: torch.nn.Module, matrices: Sequence[Matrix], hooks: StepHooks, readings: Readings
    ) -> None:
        self._hooks, self._readings = hooks, readings
        self._mixtures = _find_mixtures(model, matrices)
        self._counts: dict[Matrix, Any] = {}  # over the step's micro-batches
        self._tokens: dict[Matrix, int] = {}

    def reports(self, matrix: Matrix) -> bool:
        return matrix.layer in self._mixtures and self._mixtures[matrix.layer].matrix is matrix

    def watch(self, matrices: Sequence[Matrix]) -> None:
        for layer in {matrix.layer for matrix in matrices} & self._mixtures.keys():
            mixture = self._mixtures[layer]
            matrix, module = mixture.matrix, mixture.experts
            self._hooks.before(mixture.parent, functools.partial(self._see_tokens, matrix))
            if isinstance(module, torch.nn.ModuleList):
                for expert, one in zip(module, np.eye(len(module), dtype=np.float32), strict=True):
                    self._hooks.before(expert, functools.partial(self._see_expert, matrix, one))
            else:
                self._hooks.before(module, functools.partial(self._see_routing, mixture))

    def _see_tokens(self, matrix: Matrix, args: Sequence[Any], _: Any) -> None:
        if args and torch.is_tensor(args[0]) and args[0].is_floating_point():
            self._tokens[matrix] = self._tokens.get(matrix, 0) + args[0].shape[:-1].numel()

    def _see_expert(self, matrix: Matrix, one: Array, args: Sequence[Any], _: Any) -> None:
        if args and torch.is_tensor(args[0]):
            self._count(matrix, one * args[0].shape[:-1].numel())

    def _see_routing(self, mixture: _Mixture, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        matrix, (at, name) = mixture.matrix, mixture.routing or (0, "")
        routing: Any = args[at] if at < len(args) else kwargs.get(name)
        if isinstance(routing, list | tuple):
            self._count(matrix, np.array(routing))
        elif is_plain(routing) and name == "top_k_index":
            # `bincount` would wait for the device. An index past the end stands for another rank's expert.
            experts, chosen = len(matrix.parameter), routing.reshape(-1)
            counts = chosen.new_zeros(experts + 1).index_add_(
                0, chosen.clamp(max=experts), torch.ones_like(chosen)
            )
            self._count(matrix, counts[:experts])
        elif is_plain(routing) and routing.dim() == 1:
            self._count(matrix, routing)

    def _count(self, matrix: Matrix, counts: Any) -> None:
        self._counts[matrix] = self._counts.get(matrix, 0) + counts

    def measure(self) -> None:
        for matrix, counts in self._counts.items():
            self._readings.add(matrix.tensor, _balance, counts=counts, tokens=self._tokens.get(matrix, 0))
        self._counts, self._tokens = {}, {}


def _balance(counts: Array, tokens: int) -> dict[str, float]:
    if len(counts) < 2 or counts.mean() < _LEAST_TOKENS:
        return {}
    # A capacity hides how many tokens chose the busiest expert, but then some reach no expert at all.
    if counts.max() > _UNEVEN * counts.mean():
        counts[counts.argmax()] += max(0, tokens - counts.sum())
    shares = counts[counts > 0] / counts.sum()
    in_use = np.exp(-shares @ np.log(shares))
    return {"layer_expert_share": shares.max(), "layer_expert_usage": in_use / len(counts)}
