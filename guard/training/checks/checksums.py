"""A checksum of one whole parameter a step, in turn, for the ranks to compare."""

from dataclasses import dataclass
from typing import Any

import torch

from fp8guard.hooks.names import clean, unwrapped
from fp8guard.hooks.storage import plain_parts
from fp8guard.hooks.transfer import Transfer

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


@dataclass(frozen=True)
class Checksum:
    parameter: str
    value: int


def _is_synchronised(name: str, parameter: Any) -> bool:
    """Experts may begin as copies of one another, and then rightly part. A DTensor knows its own place."""
    if getattr(parameter, "_ddp_ignored", False):
        return False
    is_expert = "expert" in name.lower() or not getattr(parameter, "allreduce", True)
    return not is_expert or hasattr(parameter, "placements")


class Checksums:
    def __init__(self, model: torch.nn.Module, *, alone: bool) -> None:
        named = () if alone else unwrapped(model).named_parameters()
        self._parameters = [(clean(name), each) for name, each in named if _is_synchronised(name, each)]
        self._sent: tuple[str, int] | None = None

    def collect(self, step: int, transfer: Transfer) -> None:
        if not self._parameters:
            return
        name, parameter = self._parameters[step % len(self._parameters)]
        parts = plain_parts(parameter)
        if (stored := parts.get("", parts.get("._data"))) is not None and stored.numel():
            # A sum of integers that wraps around is exact in any order, and changes with any one bit.
            kind = _INTEGERS[stored.element_size()]
            total = stored.reshape(-1).view(kind).sum(0, keepdim=True, dtype=kind)
            self._sent = name, transfer.add(total.view(torch.uint8))

    def decode(self, transfer: Transfer) -> Checksum | None:
        sent, self._sent = self._sent, None
        return sent and Checksum(sent[0], int.from_bytes(bytes(map(int, transfer[sent[1]])), "little"))
