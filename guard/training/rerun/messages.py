"""The sends and receives of a pass that a rank may give up.

They cannot wait for the other side, as collectives do: a pipeline posts them in an order that would then
deadlock. So each is announced to its peer through the group's store, and posted at once. A rank that leaves
the pass takes no more announcements, and answers those that it has not matched with tensors of zeros.
"""

import collections
import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_LEFT = 2**40  # added to the count of a rank's announcements as it leaves


class _Message(NamedTuple):
    """As the rank that must match it sees it."""

    peer: int
    sends: bool
    tag: int
    size: int
    dtype: str
    device: str
    batched: bool  # NCCL then uses another communicator


class Messages:
    """Those of one group. Peers are ranks in it."""

    def __init__(self, group: Any, store: Any, prefix: str) -> None:
        self._group, self._store, self._prefix = group, store, f"{prefix}/messages"
        self._posted: collections.Counter[tuple[int, bool, int]] = collections.Counter()
        self._announced: list[_Message] = []
        self._answers: list[Any] = []

    def announce(self, tensor: torch.Tensor, peer: int, tag: int, *, sends: bool) -> bool:
        """Whether the peer will match it. Only then may it be posted."""
        place = self._store.add(f"{self._prefix}/{peer}", 1)
        if place < _LEFT:
            batched = self._group in dist.distributed_c10d._world.pg_coalesce_state
            form = tensor.numel(), str(tensor.dtype).removeprefix("torch."), tensor.device.type, batched
            message = _Message(self._group.rank(), not sends, tag, *form)
            self._store.set(f"{self._prefix}/{peer}/{place}", json.dumps(message))
        elif not any(each[:3] == (peer, sends, tag) for each in self._unmatched(add=0)):
            return False
        self._posted[peer, sends, tag] += 1
        return True

    def _unmatched(self, *, add: int) -> Iterator[_Message]:
        own = f"{self._prefix}/{self._group.rank()}"
        for place in range(len(self._announced), self._store.add(own, add) - add):
            self._announced.append(_Message(*json.loads(self._store.get(f"{own}/{place + 1}"))))
            with contextlib.suppress(RuntimeError):  # not every store can delete
                self._store.delete_key(f"{own}/{place + 1}")
        seen: collections.Counter[Any] = collections.Counter()
        for message in self._announced:
            seen[message[:3]] += 1
            if seen[message[:3]] > self._posted[message[:3]]:
                yield message

    def leave(self) -> bool:
        """Whether any peer was waiting for this rank."""
        batch, unmatched = [], list(self._unmatched(add=_LEFT))
        for each in unmatched:
            zeros = torch.zeros(each.size, dtype=getattr(torch, each.dtype), device=each.device)
            call: Any = dist.isend if each.sends else dist.irecv
            peer = dist.get_global_rank(self._group, each.peer)
            if each.batched:
                batch.append(dist.P2POp(call, zeros, peer, self._group, each.tag))
            else:
                self._answers.append(call(zeros, peer, self._group, each.tag))
        if batch:
            self._answers += dist.batch_isend_irecv(batch)
        if self._announced:
            self._store.add(f"{self._prefix}/any", 1)
        return bool(unmatched)

    def finish(self) -> bool:
        """Call once every rank has left. Returns whether the group exchanged any."""
        while self._answers:
            self._answers.pop().wait()
        return bool(self._store.add(f"{self._prefix}/any", 0))
