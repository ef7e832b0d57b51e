"""Who takes part in the run, and which layers each holds. Exchanged once, at attach."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fp8guard.errors import GuardError
from fp8guard.hooks.watch import LayerWatch
from fp8guard.training import host_memory
from fp8guard.training.ranks import Ranks
from fp8guard.training.snapshots import FEWEST_SLOTS, MOST_SLOTS

# The rest of the node's free memory is left to data loaders and the page cache.
_MEMORY_SHARE = 0.8


@dataclass(frozen=True)
class Member:
    host: str
    pid: int
    gpu_uuid: str | None
    layers_digest: str
    settings: Mapping[str, Any]
    run_dir: str
    snapshot_bytes: int
    free_bytes: int | None


def _gpu_uuid() -> str | None:
    if not torch.cuda.is_initialized():
        return None
    return "GPU-" + str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid).removeprefix(
        "GPU-"
    )


class Roster:
    def __init__(
        self, ranks: Ranks, watch: LayerWatch, settings: Mapping[str, Any], run_dir: str, snapshot_bytes: int
    ) -> None:
        digest = hashlib.sha256(repr(watch.tensors).encode()).hexdigest()
        free = host_memory.available()
        own = Member(ranks.host, os.getpid(), _gpu_uuid(), digest, settings, run_dir, snapshot_bytes, free)
        self.members = ranks.gather(own)
        self._require_agreement()
        # Replicas hold the same layers, so only the first of each kind sends and records them.
        self.first_of_its_kind = [m.layers_digest for m in self.members].index(digest) == ranks.rank
        lists = ranks.gather(watch.tensors if self.first_of_its_kind else [])
        self.tensors = list(dict.fromkeys(tensor for tensors in lists for tensor in tensors))
        self.layers = list(dict.fromkeys(layer for layer, _, _ in self.tensors))
        places = {tensor: index for index, tensor in enumerate(self.tensors)}
        self.shared_index = [places[tensor] for tensor in watch.tensors]
        self.own_index = {shared: own for own, shared in enumerate(self.shared_index)}

    def _require_agreement(self) -> None:
        first = self.members[0].settings
        for rank, member in enumerate(self.members):
            for name, value in member.settings.items():
                if value != first[name]:
                    raise GuardError(
                        f"Rank {rank} on {member.host} has different {name} from rank 0 ({value} against "
                        f"{first[name]}), so they would act differently. Give every rank the same."
                    )

    def snapshot_slots(self) -> int:
        """How many snapshots a rank can keep on the fullest node."""
        slots = MOST_SLOTS
        for host in {member.host for member in self.members}:
            here = [member for member in self.members if member.host == host]
            free = [member.free_bytes for member in here if member.free_bytes is not None]
            if free and (need := sum(member.snapshot_bytes for member in here)):
                slots = min(slots, int(_MEMORY_SHARE * min(free) // need))
        return slots if slots >= FEWEST_SLOTS else 0

    def describe(self) -> list[dict[str, Any]]:
        return [
            {"rank": rank, "host": member.host, "pid": member.pid, "gpu_uuid": member.gpu_uuid}
            for rank, member in enumerate(self.members)
        ]
