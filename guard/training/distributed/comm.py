"""The guard's own channel between ranks. With one process it communicates nothing."""

import contextlib
import datetime
import socket
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from fp8guard.errors import GuardError

T = TypeVar("T")

# Kept for the next guard: torch names a subgroup by its ranks, so a second one would dial the first's ports.
_CHANNELS: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


class RankLost(GuardError, RuntimeError):
    """Another rank has died, hangs, or makes different calls."""


def _timeout(group: Any) -> datetime.timedelta | None:
    with contextlib.suppress(AttributeError, IndexError, RuntimeError):  # no public way to ask
        timeout: datetime.timedelta = group._get_backend(group._device_types[0]).options._timeout
        return timeout
    return None


class Ranks:
    def __init__(self, group: Any = None) -> None:
        self.host = socket.gethostname()
        self.rank, self.size = 0, 1
        self.world_ranks = [0]  # each rank's number in the default group
        self._group: Any = None
        self._lost: str | None = None
        if not (dist.is_available() and dist.is_initialized()):
            return
        whole = dist.group.WORLD if group is None else group
        if not isinstance(whole, dist.ProcessGroup):
            raise GuardError(
                f"process_group must be a process group that rank {dist.get_rank()} belongs to, "
                f"not {group!r}. From a device mesh, pass mesh.get_group()."
            )
        self.world_ranks = sorted(dist.get_process_group_ranks(whole))
        self.rank, self.size = self.world_ranks.index(dist.get_rank()), len(self.world_ranks)
        if self.size > 1 and whole not in _CHANNELS:
            with self._in_touch():
                # The rows are made on the host. Over gloo they need no copy to the GPU and back.
                _CHANNELS[whole] = dist.new_group(
                    self.world_ranks,
                    timeout=_timeout(whole),
                    backend="gloo",
                    use_local_synchronization=self.size < dist.get_world_size(),
                )
        self._group = _CHANNELS.get(whole)

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    @contextlib.contextmanager
    def _in_touch(self) -> Iterator[None]:
        if self._lost is not None:  # rather than wait out a second timeout while cleaning up
            raise RankLost(self._lost)
        try:
            yield
        except RuntimeError as error:
            self._lost = (
                f"Rank {self.rank} on {self.host} has lost touch with another rank, which has died, hangs, "
                "or did not make the same call. Every rank must call attach and then step. Look at the other "
                f"ranks' logs, restart the job and call guard.resume(). torch.distributed says: {error}"
            )
            raise RankLost(self._lost) from error

    def all_gather(self, row: Sequence[float]) -> npt.NDArray[np.float64]:
        """Every rank's row. A gather, since a reduction by maximum can drop a NaN."""
        own = np.array(row, np.float64)
        if self._group is None:
            return own[None]
        rows = np.empty((self.size, len(own)), np.float64)
        with self._in_touch():
            dist.all_gather(list(torch.from_numpy(rows)), torch.from_numpy(own), group=self._group)
        return rows

    def all_gather_object(self, value: T) -> list[T]:
        """For attach and flagged steps only."""
        if self._group is None:
            return [value]
        values: list[Any] = [None] * self.size
        with self._in_touch():
            dist.all_gather_object(values, value, group=self._group)
        return values

    def exchange_with_first(self, mail: Mapping[int, T]) -> dict[int, T]:
        """Deliver messages, by rank, to and from the first rank. No other receives more than its own."""
        if self._group is None:
            return dict(mail)
        everyone, first = range(self.size) if self.is_rank0 else (), self.world_ranks[0]
        gathered: list[Any] = [None for _ in everyone]
        answer: list[Any] = [None]
        with self._in_touch():
            dist.gather_object(mail.get(0), gathered or None, first, self._group)
            dist.scatter_object_list(
                answer, [mail.get(rank) for rank in everyone] or None, first, self._group
            )
        return {rank: message for rank, message in enumerate(gathered or answer) if message is not None}

    def first_problem(self, own: T | None) -> T | None:
        """That of the lowest rank which has one."""
        return next(filter(None, self.all_gather_object(own)), None)

    @contextlib.contextmanager
    def together(self, doing: str) -> Iterator[None]:
        """If the block raises on one rank, it raises on all. It must not communicate itself."""
        try:
            yield
        except Exception as error:
            with contextlib.suppress(RankLost):
                self.all_gather_object(f"Rank {self.rank} on {self.host} cannot {doing}: {error}")
            raise
        if problem := self.first_problem(""):
            raise GuardError(problem)

    def close(self) -> None:
        self._group = None
