"""The `scale_mismatch` signal: scales that differ between ranks that must share them.

Each rank's row holds a checksum for each group of ranks. The scales themselves travel only when
checksums differ.
"""

import math
import weakref
import zlib
from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt

from fp8guard.hooks.protocol import Array, ScaleGroup
from fp8guard.training.consensus.peers import Peers
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.distributed.replicas import digest
from fp8guard.training.distributed.topology import Topology

Indices = npt.NDArray[np.intp]
# Enough for dense and expert layers, each with a reduction group and a tensor-parallel group.
GROUPS = 4
# A wrong group stays wrong, so the scales are compared again only after this many steps.
_STEPS_BETWEEN = 16


class ScaleMismatch:
    def __init__(self, ranks: Ranks, topology: Topology) -> None:
        self._topology = topology
        self._ours = {world: rank for rank, world in enumerate(ranks.world_ranks)}
        self._known: weakref.WeakKeyDictionary[ScaleGroup, tuple[int, Indices, Indices]]
        self._known = weakref.WeakKeyDictionary()
        self._scales: dict[int, Array] = {}
        self._tensors: dict[int, Indices] = {}
        self._disputed: set[int] = set()
        self._peers, self._wait = Peers(), 0
        self._mismatch = np.zeros(len(topology.own_tensors), np.float32)

    def signals(self) -> dict[str, Array]:
        """As of the last exchange, so one step late."""
        return {"scale_mismatch": self._mismatch} if self._scales else {}

    def _identify(self, group: ScaleGroup) -> tuple[int, Indices, Indices]:
        """A key that its members agree on, and the tensors they all hold: in the group, and on this rank."""
        common = self._topology.held_by_all(self._ours[rank] for rank in group.ranks if rank in self._ours)
        chosen = sorted((tensor, index) for index, tensor in enumerate(group.tensors) if tensor in common)
        own = {tensor: index for index, tensor in enumerate(self._topology.own_tensors)}
        return (
            digest((group.ranks, [tensor for tensor, _ in chosen])),
            np.array([index for _, index in chosen], np.intp),
            np.array([own[tensor] for tensor, _ in chosen], np.intp),
        )

    def checksums(self, groups: Mapping[ScaleGroup, Array]) -> list[float]:
        """The keys of GROUPS groups, and then their checksums."""
        self._scales, self._tensors = {}, {}
        for group, scales in groups.items():
            if group not in self._known:
                self._known[group] = self._identify(group)
            key, chosen, tensors = self._known[group]
            if len(chosen) and len(self._scales) < GROUPS:
                self._scales[key], self._tensors[key] = scales[chosen], tensors
        unused = [math.nan] * (GROUPS - len(self._scales))
        return [
            *self._scales,
            *unused,
            *(zlib.crc32(each.tobytes()) for each in self._scales.values()),
            *unused,
        ]

    def must_compare(self, columns: npt.NDArray[np.float64]) -> bool:
        """From every rank's `checksums`, and so the same on all."""
        self._disputed = self._peers.differing(columns[:GROUPS], columns[GROUPS:]) or set()
        if not self._disputed:
            if self._wait:
                self._mismatch, self._wait = np.zeros_like(self._mismatch), 0
            return False
        self._wait = self._wait - 1 if self._wait > 1 else _STEPS_BETWEEN
        return self._wait == _STEPS_BETWEEN

    def disputed(self) -> dict[int, Array]:
        return {key: scales for key, scales in self._scales.items() if key in self._disputed}

    def compare(self, disputed: Sequence[Mapping[int, Array]]) -> None:
        """From the ranks' `disputed`."""
        self._mismatch = np.zeros_like(self._mismatch)
        for key, own in self.disputed().items():
            others = np.array([each[key] for each in disputed if key in each])
            self._mismatch[self._tensors[key][(others.view(np.int32) != own.view(np.int32)).any(0)]] = 1
