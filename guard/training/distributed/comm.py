"""What the ranks tell each other. With one process nothing is communicated."""

import contextlib
import hashlib
import pickle
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from fp8guard.errors import GuardError
from fp8guard.hooks.transfer import Download
from fp8guard.training.distributed.channel import Channel, Part, Words

T = TypeVar("T")


class RankLost(GuardError, RuntimeError):
    """Another rank has died, hangs, or makes different calls."""


class _Packing:
    """Where messages of these sizes lie when they follow one another, each padded to whole words."""

    def __init__(self, sizes: Words) -> None:
        self._sizes: list[int] = sizes.tolist()
        self.starts: list[int] = [0, *np.cumsum((sizes + 7) // 8).tolist()]
        self.length = self.starts[-1]

    def part(self, index: int, message: bytes) -> Part:
        words = np.frombuffer(message + bytes(-len(message) % 8), np.int64)
        return slice(self.starts[index], self.starts[index + 1]), words

    def message(self, index: int, words: Words, first: int = 0) -> bytes:
        """`words` begin with the message `first`."""
        start = self.starts[index] - self.starts[first]
        return words[start:].view(np.uint8)[: self._sizes[index]].tobytes()


class Ranks:
    def __init__(self, group: Any = None, models: Iterable[Any] = ()) -> None:
        """`models` tell which device this rank trains on."""
        self.host = socket.gethostname()
        self.rank, self.size = 0, 1
        self.world_ranks = [0]  # each rank's number in the default group
        self._channel: Channel | None = None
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
        if self.size > 1:
            modules = (each for each in models if isinstance(each, torch.nn.Module))
            self._channel = Channel(whole, (parameter for each in modules for parameter in each.parameters()))

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    @property
    def device(self) -> torch.device | None:
        """Where their collectives take place. None for one rank."""
        return None if self._channel is None else self._channel.device

    def _merge(self, length: int, own: Sequence[Part], wanted: range | None = None) -> Words:
        with self._in_touch(self._channel) as channel:
            return channel.merge(length, own, wanted)

    @contextlib.contextmanager
    def _in_touch(self, channel: Channel | None) -> Iterator[Channel]:
        assert channel is not None
        if self._lost is not None:  # rather than wait out a second timeout while cleaning up
            raise RankLost(self._lost)
        try:
            yield channel
        except RuntimeError as error:
            self._lost = (
                f"Rank {self.rank} on {self.host} has lost touch with another rank, which has died, hangs, "
                "or did not make the same call. Every rank must call attach and then step. Look at the other "
                f"ranks' logs, restart the job and call guard.resume(). torch.distributed says: {error}"
            )
            raise RankLost(self._lost) from error

    def _table(self, row: Words) -> Words:
        """A column for each rank, so that the ranks' values of one kind lie side by side."""
        length = len(row) * self.size
        return self._merge(length, [(slice(self.rank, length, self.size), row)]).reshape(-1, self.size)

    def all_gather(self, row: Sequence[float]) -> npt.NDArray[np.float64]:
        """Every rank's row, bit for bit, in one collective. The result's columns are contiguous."""
        own = np.array(row, np.float64)
        return own[None] if self._channel is None else self._table(own.view(np.int64)).view(np.float64).T

    def queue_all_gather(
        self, row: Sequence[float | torch.Tensor]
    ) -> tuple[torch.Tensor, Callable[[], npt.NDArray[np.float64]]]:
        """`all_gather` of a row with tensors in it, without a wait: on the device, and later on the host."""
        tensors = {at: value for at, value in enumerate(row) if isinstance(value, torch.Tensor)}
        table = np.zeros((len(row), self.size))
        table[:, self.rank] = [0.0 if at in tensors else value for at, value in enumerate(row)]
        values = torch.stack([each.double() for each in tensors.values()]).view(torch.int64)
        with self._in_touch(self._channel) as channel:
            places = np.array(list(tensors)) * self.size + self.rank
            summed = channel.queue(table.view(np.int64).reshape(-1), places, values)
        download = Download(summed)

        def read() -> npt.NDArray[np.float64]:
            with self._in_touch(channel):
                return channel.received(download).view(np.float64).reshape(table.shape).T

        return summed[:-1].view(torch.float64).view(table.shape).T, read

    def _gather(self, value: T) -> tuple[dict[int, T], list[int]]:
        """Each distinct value by the lowest rank that has it, and that rank for every rank's value."""
        if self._channel is None:
            return {0: value}, [0]
        own = pickle.dumps(value)
        digest = np.frombuffer(hashlib.sha256(own).digest()[:16], np.int64)
        labels = self._table(np.append(digest, len(own)))
        if (labels == labels[:, :1]).all():
            return {0: pickle.loads(own)}, [0] * self.size
        _, firsts, kinds = np.unique(
            labels.T.copy().view("V24")[:, 0], return_index=True, return_inverse=True
        )
        senders = sorted(firsts.tolist())
        packing = _Packing(labels[-1, senders])
        parts = [packing.part(senders.index(self.rank), own)] if self.rank in senders else []
        words = self._merge(packing.length, parts)
        values = {rank: pickle.loads(packing.message(at, words)) for at, rank in enumerate(senders)}
        return values, firsts[kinds].tolist()

    def all_gather_object(self, value: T) -> list[T]:
        """For attach and flagged steps. Equal values travel once and arrive as one object: change none."""
        values, senders = self._gather(value)
        return [values[rank] for rank in senders]

    def distinct(self, value: T) -> list[T]:
        """The ranks' values in their order, without those whose pickle repeats another's."""
        return list(self._gather(value)[0].values())

    def exchange_with_first(self, mail: Mapping[int, bytes]) -> dict[int, bytes]:
        """Deliver messages, by rank, to and from the first rank. No other keeps more than its own."""
        if self._channel is None:
            return dict(mail)
        # Those to the first rank come first, by sender, and then its own to the others.
        size = self.size
        sent = {size + rank if rank else self.rank: message for rank, message in mail.items()}
        sizes = np.zeros(2 * size, np.int64)
        sizes[list(sent)] = [len(message) for message in sent.values()]
        packing = _Packing(self._merge(2 * size, [(slice(0, 2 * size), sizes)]))
        first, last = (0, size) if self.is_rank0 else (size + self.rank, size + self.rank + 1)
        parts = [packing.part(index, message) for index, message in sent.items()]
        words = self._merge(packing.length, parts, range(packing.starts[first], packing.starts[last]))
        received = (packing.message(index, words, first) for index in range(first, last))
        return {rank: message for rank, message in enumerate(received) if message}

    def first_problem(self, own: T | None) -> T | None:
        """That of the lowest rank which has one."""
        return next(filter(None, self.distinct(own)), None)

    @contextlib.contextmanager
    def together(self, doing: str) -> Iterator[None]:
        """If the block raises on one rank, it raises on all. It must not communicate itself."""
        try:
            yield
        except Exception as error:
            with contextlib.suppress(RankLost):
                self.distinct(f"Rank {self.rank} on {self.host} cannot {doing}: {error}")
            raise
        if problem := self.first_problem(""):
            raise GuardError(problem)

    def close(self) -> None:
        self._channel = None
