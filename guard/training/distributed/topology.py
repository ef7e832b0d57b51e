"""Who takes part in the run, and which layers each holds. Exchanged once, at attach."""

import hashlib
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fp8guard.errors import GuardError
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.protocol import Array, Numerics, TensorId, attention_among
from fp8guard.rules.ruleset import matches_layer
from fp8guard.rules.verdict import Verdict
from fp8guard.training.distributed import host_memory
from fp8guard.training.distributed.comm import Ranks

# The rest of the node's free memory is left to data loaders and the page cache.
MEMORY_SHARE = 0.8


class StateSize(NamedTuple):
    """In bytes."""

    snapshot: int
    frozen: int  # weights that all snapshots share


@dataclass(frozen=True)
class RankInfo:
    host: str
    pid: int
    gpu_uuid: str | None
    layers_digest: str
    settings: Mapping[str, Any]
    run_dir: str
    size: StateSize
    free_bytes: int | None
    device: str = "cpu"


def _device() -> str:
    return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_initialized() else "cpu"


def _gpu_uuid() -> str | None:
    if not torch.cuda.is_initialized():
        return None
    return "GPU-" + str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid).removeprefix(
        "GPU-"
    )


class Topology:
    def __init__(
        self,
        ranks: Ranks,
        fp8: Fp8Layers,
        settings: Mapping[str, Any],
        run_dir: str,
        size: StateSize,
        plain: Sequence[TensorId] = (),
    ) -> None:
        """`plain` are the weights of layers that have no FP8. They follow the FP8 layers' tensors."""
        self.own_fp8_tensors, self.own_tensors = fp8.tensors, [*fp8.tensors, *plain]
        digest = hashlib.sha256(repr(self.own_tensors).encode()).hexdigest()
        free = host_memory.available()
        own = RankInfo(ranks.host, os.getpid(), _gpu_uuid(), digest, settings, run_dir, size, free, _device())
        self.rank, self.ranks = ranks.rank, ranks.all_gather_object(own)
        self._require_agreement()
        self.ranks_on_this_host = sum(each.host == ranks.host for each in self.ranks)
        # Replicas hold the same layers, so only the first of each kind sends them.
        sends = [member.layers_digest for member in self.ranks].index(digest) == ranks.rank
        lists = ranks.all_gather_object(self.own_tensors if sends else [])
        self._kinds = {m.layers_digest: held for m, held in zip(self.ranks, lists, strict=True) if held}
        self.tensors = list(dict.fromkeys(tensor for tensors in lists for tensor in tensors))
        self.possible_layers = list(dict.fromkeys(name for name, kind, _ in self.tensors if kind == "input"))
        attention = attention_among(self.tensors)
        self.layers = [layer for layer in self.possible_layers if layer not in attention]
        """The FP8 layers. Attention joins them once any rank has run it in FP8."""
        places = {tensor: index for index, tensor in enumerate(self.tensors)}
        self.shared_index = [places[tensor] for tensor in self.own_tensors]
        self.own_index = {shared: own for own, shared in enumerate(self.shared_index)}
        # Each tensor is recorded by the lowest rank that holds it, or writes would grow as ranks x layers.
        below = {tensor for tensors in lists[: ranks.rank] for tensor in tensors}
        self._recorded = np.flatnonzero([tensor not in below for tensor in self.own_tensors])
        self.recorded_tensors = [self.own_tensors[index] for index in self._recorded]
        self._layer_numbers = np.unique([name for name, _, _ in self.recorded_tensors], return_inverse=True)[
            1
        ]

    def layers_of(self, verdict: Verdict) -> Sequence[str]:
        """The FP8 layers that triggered it, or else those that its rule is limited to."""
        if verdict.layers:
            cast = set(self.layers)
            return [name for name in verdict.layers if name in cast]
        return [name for name in self.layers if matches_layer(verdict.layer_patterns, name)]

    def tensors_of(self, layers: Sequence[str], kinds: Sequence[str] = ()) -> list[int]:
        chosen = set(layers)
        return [
            index
            for index, (layer, kind, _) in enumerate(self.tensors)
            if layer in chosen and (not kinds or kind in kinds)
        ]

    def to_record(self, signals: Mapping[str, Array]) -> Mapping[str, Array]:
        """This rank's signals, cut down to `recorded_tensors`."""
        if len(self._recorded) == len(self.own_tensors):
            return signals
        return {name: values[self._recorded] for name, values in signals.items()}

    def recorded_layers_in_fp8(self, numerics: Numerics) -> int:
        """Summed over the ranks, this counts each layer once."""
        if len(self._recorded) == len(self.own_tensors):
            return numerics.fp8_layers
        if not len(self._recorded) or (amax := numerics.signals.get("amax")) is None:
            return 0
        return len(np.unique(self._layer_numbers[~np.isnan(amax[self._recorded])]))

    def held_by_all(self, ranks: Iterable[int]) -> set[TensorId]:
        kinds = {self.ranks[rank].layers_digest for rank in ranks}
        return set(self.own_tensors).intersection(*(self._kinds.get(kind, ()) for kind in kinds))

    def _require_agreement(self) -> None:
        first = self.ranks[0].settings
        for rank, member in enumerate(self.ranks):
            for name, value in member.settings.items():
                if value != first[name]:
                    raise GuardError(
                        f"Rank {rank} on {member.host} differs from rank 0 in its {name} ({value} against "
                        f"{first[name]}), so they would act differently. Give every rank the same {name}."
                    )

    def room(self, sizes: Sequence[StateSize]) -> int:
        """How many copies of its state, of these sizes by rank, a rank can keep on the fullest node."""
        nodes: dict[str, list[int]] = {}
        for rank, member in enumerate(self.ranks):
            nodes.setdefault(member.host, []).append(rank)
        copies = sys.maxsize
        for here in nodes.values():
            free = [size for rank in here if (size := self.ranks[rank].free_bytes) is not None]
            if free and (need := sum(sizes[rank].snapshot for rank in here)):
                left = MEMORY_SHARE * min(free) - sum(sizes[rank].frozen for rank in here)
                copies = min(copies, max(int(left // need), 0))
        return copies

    def describe(self) -> list[dict[str, Any]]:
        return [
            {"rank": rank, "host": member.host, "pid": member.pid, "gpu_uuid": member.gpu_uuid}
            for rank, member in enumerate(self.ranks)
        ]
