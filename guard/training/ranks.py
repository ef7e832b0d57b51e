"""The guard's own channel between ranks. With one process it communicates nothing."""

import socket
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

T = TypeVar("T")


def _timeout(group: Any) -> Any:
    return group._get_backend(group._device_types[0]).options._timeout


class Ranks:
    def __init__(self, group: Any = None) -> None:
        self.host = socket.gethostname()
        self.rank, self.size = 0, 1
        self._group: Any = None
        if dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1:
            whole = group or dist.group.WORLD
            self.rank, self.size = dist.get_rank(whole), dist.get_world_size(whole)
            # Votes are made on the host. Over gloo they need no copy to the GPU and back.
            self._group = dist.new_group(
                dist.get_process_group_ranks(whole),
                timeout=_timeout(whole),
                backend="gloo",
                use_local_synchronization=group is not None,
            )

    @property
    def lead(self) -> bool:
        return self.rank == 0

    def vote(self, ballot: Sequence[float]) -> npt.NDArray[np.float64]:
        """Every rank's ballot, one a row. A gather, since a reduction by maximum can drop a NaN."""
        if self._group is None:
            return np.array([ballot], np.float64)
        votes = torch.empty(self.size * len(ballot), dtype=torch.float64, device="cpu")
        own = torch.tensor(ballot, dtype=torch.float64, device="cpu")
        dist.all_gather(list(votes.chunk(self.size)), own, group=self._group)
        return votes.view(self.size, -1).numpy()

    def gather(self, value: T) -> list[T]:
        """For attach and flagged steps only."""
        if self._group is None:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def close(self) -> None:
        if self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._group = None
