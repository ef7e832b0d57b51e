"""The `scale_mismatch` signal: scales that differ between ranks that must share them.

Each rank's row holds a checksum for each group of ranks. The scales themselves travel only when
checksums differ.
"""

import weakref
import zlib
from collections.abc import Mapping

import numpy as np
import numpy.typing as npt

from fp8guard.hooks.protocol import Array, ScaleGroup
from fp8guard.training.consensus.peers import Peers
from fp8guard.training.consensus.signal_row import FACT, RankValues
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.distributed.replicas import digest
from fp8guard.training.distributed.topology import Topology

Indices = npt.NDArray[np.intp]
# Enough for dense and expert layers, each with a reduction group and a tensor-parallel group.
GROUPS = 4
_KEYS = [f"{FACT}scale group {at}" for at in range(GROUPS)]
_CHECKSUMS = [f"{FACT}scale checksum {at}" for at in range(GROUPS)]
# A wrong group stays wrong, so the scales are compared again only after this many steps.
_STEPS_BETWEEN = 16


class ScaleMismatch:
    def __init__(self, ranks: Ranks, topology: Topology) -> None:
        self._ranks, self._topology = ranks, topology
        self._ours = {world: rank for rank, world in enumerate(ranks.world_ranks)}
        self._known: weakref.WeakKeyDictionary[ScaleGroup, tuple[int, Indices, Indices]]
        self._known = weakref.WeakKeyDictionary()
        self._scales: dict[int, Array] = {}
        self._tensors: dict[int, Indices] = {}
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

    def own(self, groups: Mapping[ScaleGroup, Array]) -> dict[str, float]:
        """For this rank's row: a key and a checksum for each of up to GROUPS groups."""
        self._scales, self._tensors = {}, {}
        for group, scales in groups.items():
            if group not in self._known:
                self._known[group] = self._identify(group)
            key, chosen, tensors = self._known[group]
            if len(chosen) and len(self._scales) < GROUPS:
                self._scales[key], self._tensors[key] = scales[chosen], tensors
        checksums = (zlib.crc32(each.tobytes()) for each in self._scales.values())
        return dict((*zip(_KEYS, self._scales, strict=False), *zip(_CHECKSUMS, checksums, strict=False)))

    def compare(self, tally: RankValues) -> None:
        """Collective."""
        disputed = None
        if places := [at for at in range(GROUPS) if tally.has(_KEYS[at])]:
            keys, sums = (
                np.array([tally.column(names[at]) for at in places]) for names in (_KEYS, _CHECKSUMS)
            )
            disputed = self._peers.differing(keys, sums)
        if not disputed:
            if self._wait:
                self._mismatch, self._wait = np.zeros_like(self._mismatch), 0
            return
        self._wait = self._wait - 1 if self._wait > 1 else _STEPS_BETWEEN
        if self._wait == _STEPS_BETWEEN:
            self._mark({key: scales for key, scales in self._scales.items() if key in disputed})

    def _mark(self, disputed: Mapping[int, Array]) -> None:
        everyone = self._ranks.distinct(disputed)
        self._mismatch = np.zeros_like(self._mismatch)
        for key, own in disputed.items():
            others = np.array([each[key] for each in everyone if key in each])
            self._mismatch[self._tensors[key][(others.view(np.int32) != own.view(np.int32)).any(0)]] = 1
