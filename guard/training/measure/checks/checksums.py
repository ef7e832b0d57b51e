"""A checksum of one whole parameter a step, in turn, for the ranks to compare."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fp8guard.hooks.names import named_modules
from fp8guard.hooks.products import is_plain
from fp8guard.hooks.storage import plain_parts
from fp8guard.hooks.transfer import Transfer
from fp8guard.training.measure.checks.matrices import unquantized

_EXPERTS = re.compile("expert|grouped", re.IGNORECASE)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


@dataclass(frozen=True)
class Checksum:
    parameter: str
    value: int


def _synchronised(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Experts may begin as copies of one another, and then rightly part. A DTensor knows its own place."""
    for layer, module in named_modules(model):
        for key, parameter in module.named_parameters(recurse=False):
            is_expert = _EXPERTS.search(layer + type(module).__name__) or not getattr(
                parameter, "allreduce", True
            )
            if (not is_expert or hasattr(parameter, "placements")) and not hasattr(parameter, "_ddp_ignored"):
                yield f"{layer}.{key}", parameter


class Checksums:
    def __init__(self, model: torch.nn.Module, *, alone: bool) -> None:
        self._parameters = [] if alone else list(_synchronised(model))
        self._sent: tuple[str, int] | None = None

    def collect(self, step: int, transfer: Transfer) -> None:
        if not self._parameters:
            return
        name, parameter = self._parameters[step % len(self._parameters)]
        plain = unquantized(parameter)
        stored = plain_parts(parameter).get("._data") if plain is None else plain
        if stored is not None and is_plain(stored):
            # A sum of integers that wraps around is exact in any order, and changes with any one bit.
            kind = _INTEGERS[stored.element_size()]
            total = stored.reshape(-1).view(kind).sum(0, keepdim=True, dtype=kind)
            self._sent = name, transfer.add(total.view(torch.uint8))

    def decode(self, transfer: Transfer) -> Checksum | None:
        sent, self._sent = self._sent, None
        return sent and Checksum(sent[0], int.from_bytes(bytes(map(int, transfer[sent[1]])), "little"))
