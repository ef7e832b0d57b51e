"""Let one rank give up a pass without leaving the others to wait in the model's collectives.

A collective that a rank never joins cannot be called back, and NCCL's watchdog ends the job over it. So while
the gate is up, a collective starts only once its whole group has arrived. Ranks tell each other through the
group's store, which involves no device and works inside coalesced calls.

Sends and receives pass freely: a pipeline posts them in an order that would deadlock if each had to wait.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from fp8guard.training.distributed.comm import Ranks

_FREE = ("c10d::send", "c10d::recv")
_GO, _STOP = "go", "stop"


@functools.cache
def _collectives() -> list[tuple[Any, int]]:
    """Each operator that a process group's methods call, and the position of the group among its arguments.

    Python's calls, DDP's reducer, FSDP, DTensor and compiled graphs all end in these.
    """
    found = []
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and not name.startswith(_FREE) and "." not in name:
            op = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            found += [
                (op, at) for at, each in enumerate(op._schema.arguments) if each.name == "process_group"
            ]
    return found


class Gate:
    """For one pass. `token` is the same on all ranks, and new each time."""

    def __init__(self, ranks: Ranks, token: str) -> None:
        ours, known = set(ranks.world_ranks), dist.distributed_c10d._world.pg_map
        self._stores = {
            group: store
            for group, (_, store) in known.items()
            if group.size() > 1 and ours.issuperset(dist.get_process_group_ranks(group))
        }
        self._prefix, self._thread = f"fp8guard/{token}", threading.current_thread()
        self._passed: collections.Counter[Any] = collections.Counter()
        self.turned_back = False
        """This rank has left the pass only because another did."""

    @contextlib.contextmanager
    def up(self) -> Iterator[None]:
        library = torch.library.Library("c10d", "IMPL")
        try:
            for op, at in _collectives():
                # A key that every call passes, and that these operators leave free.
                library.impl(op, functools.partial(self._call, op, at), "BackendSelect", with_keyset=True)
            yield
        finally:
            library._destroy()
            for group, store in self._stores.items():
                store.set(f"{self._prefix}/{self._passed[group]}", _STOP)

    def _call(self, op: Any, at: int, keys: Any, *args: Any, **kwargs: Any) -> Any:
        # Another thread may be saving a checkpoint, over a group of its own and at its own pace.
        if threading.current_thread() is self._thread or torch._C._current_graph_task_id() != -1:
            self._arrive(dist.ProcessGroup.unbox(args[at]))
        return op.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)

    def _arrive(self, group: Any) -> None:
        if group not in self._stores:
            return
        store, turn = self._stores[group], self._passed[group]
        if store.add(f"{self._prefix}/arrivals", 1) == group.size() * (turn + 1):
            store.set(f"{self._prefix}/{turn}", _GO)
            with contextlib.suppress(RuntimeError):  # not every store can delete
                store.delete_key(f"{self._prefix}/{turn - 1}")
        elif store.get(f"{self._prefix}/{turn}").decode() != _GO:
            self.turned_back = True
            raise RuntimeError("another rank ended its pass early")
        self._passed[group] += 1

    def drain(self) -> None:
        """Collective. Wait for what an abandoned pass has left running, which may write to gradients."""
        for group in sorted(self._passed, key=lambda group: group.group_name):
            dist.barrier(group)
