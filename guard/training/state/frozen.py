"""One copy of the frozen weights, which all snapshots share.

A weight that needs no gradient can still be loaded, averaged or damaged. So each snapshot compares sums of
its bits with those that it had when it was copied. One that has changed is copied anew from then on.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from fp8guard.hooks.transfer import Transfer
from fp8guard.training.state.host_buffers import HostBuffers

_WORD = torch.int64.itemsize


def _has_words(tensor: torch.Tensor) -> bool:
    aligned = tensor.storage_offset() * tensor.element_size() % _WORD == 0
    return aligned and tensor.is_contiguous() and tensor.nbytes >= _WORD


def _sums(tensor: torch.Tensor) -> torch.Tensor:
    """Its bits as a square of integers, summed both ways so that values which change places show too."""
    data = tensor.reshape(-1).view(torch.uint8)
    words = len(data) // _WORD
    width = math.isqrt(words) | 1
    end = words // width * width * _WORD
    square = data[:end].view(torch.int64).view(-1, width)
    return torch.cat([square.sum(0).view(torch.uint8), square.sum(1).view(torch.uint8), data[end:]])


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


class _Copy(NamedTuple):
    host: HostBuffers
    form: tuple[object, ...]
    sums: torch.Tensor  # on the weight's device


class FrozenWeights:
    """Each `parts` is what is `shareable` of the parameters that are frozen at the time, by name."""

    def __init__(self) -> None:
        self._copies: dict[str, _Copy] = {}
        self._changing: set[str] = set()
        self.next = HostBuffers()
        """For those that have yet to be copied."""

    def shareable(self, parts: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: part for name, part in parts.items() if name not in self._changing and _has_words(part)}

    def _new(self, parts: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Those that have no copy. It also lets go of the copies that no longer have a part."""
        self._copies = {n: c for n, c in self._copies.items() if n in parts and c.form == _form(parts[n])}
        return {name: part for name, part in parts.items() if name not in self._copies}

    def prepare(self, parts: Mapping[str, torch.Tensor]) -> None:
        self.next.prepare(self._new(parts))

    def compare(self, parts: Mapping[str, torch.Tensor]) -> "Comparison":
        self._new(parts)
        differs = {name: (_sums(parts[name]) != copy.sums).any() for name, copy in self._copies.items()}
        return Comparison(differs, self._changing)

    def share(self, parts: Mapping[str, torch.Tensor]) -> dict[str, HostBuffers]:
        """Copy those that are new. Returns where each is kept."""
        if new := self._new(parts):
            host, self.next = self.next, HostBuffers()
            host.fill(new)
            self._copies |= {name: _Copy(host, _form(part), _sums(part)) for name, part in new.items()}
        return {name: copy.host for name, copy in self._copies.items()}


class Comparison:
    """Whether each frozen weight differs from its copy, computed on its device and on its way to the host."""

    def __init__(self, differs: Mapping[str, torch.Tensor], changing: set[str]) -> None:
        self._changing, self._transfer = changing, Transfer()
        self._tickets = {name: self._transfer.add(each) for name, each in differs.items()}
        self._transfer.start()

    def found_change(self) -> bool:
        self._transfer.run()
        changed = {name for name, ticket in self._tickets.items() if self._transfer[ticket][0]}
        self._changing |= changed
        return bool(changed)
