"""Let one rank give up a pass without leaving the others to wait for it.

A collective that a rank never joins cannot be called back, and NCCL's watchdog ends the job over it. So while
the gate is up, a collective starts only once its whole group has arrived. Ranks tell each other through the
group's store, which involves no device and works inside coalesced calls. `messages.py` covers sends and
receives. What neither can cover fails the pass before it communicates.
"""

import collections
import contextlib
import functools
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.rerun.messages import Messages

_GO, _STOP = "go", "stop"
_GROUP_ARGUMENT = {"c10d": "process_group", "symm_mem": "group_name"}
# These name no group, or no peer, so there is nobody to agree with.
_UNCOVERED = re.compile(r"c10d::recv_any_source_|symm_mem::(nccl|nvshmem)_(put|get|wait).*")
# Libraries whose kernels wait for other ranks unseen by torch: a module, and what it holds once in use.
_OWN_KERNELS = {
    "Transformer Engine's userbuffers": ("transformer_engine.pytorch.module.base", "_ub_communicators"),
    "DeepEP": ("deep_ep", "Buffer"),
}
_SCHEDULE_STATE = ("_internal_losses", "fwd_recv_ops", "bwd_recv_ops", "unshard_ops", "unsharded_stages")


def _operators() -> Iterator[tuple[str, Any, int | None]]:
    """Each operator that communicates, and the position of the group among its arguments.

    Python's calls, DDP's reducer, FSDP, DTensor and compiled graphs all end in these.
    """
    for name in torch._C._dispatch_get_all_op_names():
        space, _, short = name.partition("::")
        if space in _GROUP_ARGUMENT and "." not in short:
            op = getattr(getattr(torch.ops, space), short).default
            arguments = [each.name for each in op._schema.arguments]
            if _UNCOVERED.fullmatch(name):
                yield name, op, None
            elif _GROUP_ARGUMENT[space] in arguments:
                yield name, op, arguments.index(_GROUP_ARGUMENT[space])


def _refusal(what: str) -> RuntimeError:
    return RuntimeError(f"the job uses {what}, where one rank's failure would leave the others waiting")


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
        self._messages = {
            group: Messages(group, store, self._prefix) for group, store in self._stores.items()
        }
        self._passed: collections.Counter[Any] = collections.Counter()
        self._under_way: list[Any] = []  # gloo breaks the connection if these are dropped
        self.turned_back = False
        """This rank has left the pass only because another did."""

    @contextlib.contextmanager
    def up(self) -> Iterator[None]:
        libraries = {space: torch.library.Library(space, "IMPL") for space in _GROUP_ARGUMENT}
        try:
            for what, (module, name) in _OWN_KERNELS.items():
                if getattr(sys.modules.get(module), name, None):
                    raise _refusal(what)
            for name, op, at in _operators():
                # A key that every call passes, and that these operators leave free.
                call = functools.partial(self._call, name, op, at)
                libraries[op.namespace].impl(op, call, "BackendSelect", with_keyset=True)
            yield
        except Exception as error:
            _reset_schedules(error)
            traceback.clear_frames(error.__traceback__)  # the pass may have run out of memory
            raise
        finally:
            for library in libraries.values():
                library._destroy()
            awaited = self._leave()
        if awaited:
            raise RuntimeError("it ended its pass without a send or receive that another rank expected")

    def _leave(self) -> bool:
        for group, store in self._stores.items():
            store.set(f"{self._prefix}/{self._passed[group]}", _STOP)
        return sum(messages.leave() for messages in self._messages.values()) > 0

    def _call(self, name: str, op: Any, at: int | None, keys: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(
            op.redispatch, keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs
        )
        # Another thread may be saving a checkpoint, over a group of its own and at its own pace.
        if threading.current_thread() is not self._thread and torch._C._current_graph_task_id() == -1:
            return call()
        if at is None:
            raise _refusal(name)
        group = _group(args[at] if at < len(args) else kwargs["group_name"])
        if group not in self._stores:
            return call()
        if name in ("c10d::send", "c10d::recv_"):
            return self._post(call, group, args[0][0], *args[2:], sends=name == "c10d::send")
        self._arrive(group)
        return call()

    def _post(self, call: Callable[[], Any], group: Any, tensor: Any, *address: int, sends: bool) -> Any:
        if not self._messages[group].announce(tensor, *address, sends=sends):
            # torch leaves a batch open if an exception leaves it. Its earlier parts have been announced.
            if dist.distributed_c10d._world.pg_coalesce_state.pop(group, None) is not None:
                with contextlib.suppress(RuntimeError):  # the back end may have no batches
                    group._end_coalescing(tensor.device)
            self._turn_back()
        work = call()
        if tensor.is_cpu:
            self._under_way.append(work)
        return work

    def _arrive(self, group: Any) -> None:
        store, turn = self._stores[group], self._passed[group]
        if store.add(f"{self._prefix}/arrivals", 1) == group.size() * (turn + 1):
            store.set(f"{self._prefix}/{turn}", _GO)
            with contextlib.suppress(RuntimeError):  # not every store can delete
                store.delete_key(f"{self._prefix}/{turn - 1}")
        elif store.get(f"{self._prefix}/{turn}").decode() != _GO:
            self._turn_back()
        self._passed[group] += 1

    def _turn_back(self) -> None:
        self.turned_back = True
        raise RuntimeError("another rank ended its pass early")

    def drain(self) -> None:
        """Collective. Wait for what an abandoned pass has left running, which may write to gradients."""
        used = {group for group, messages in self._messages.items() if messages.finish()}
        for group in sorted(used.union(self._passed), key=lambda group: group.group_name):
            dist.barrier(group)


def _reset_schedules(error: Exception) -> None:
    """A pipeline schedule of torch's that an exception has left would carry its losses into the next step."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == "torch.distributed.pipelining.schedules":
            for name in _SCHEDULE_STATE:
                getattr(frame.f_locals.get("self"), name, []).clear()


def _group(argument: Any) -> Any:
    if isinstance(argument, str):
        return next(group for group in dist.distributed_c10d._world.pg_map if group.group_name == argument)
    return dist.ProcessGroup.unbox(argument)
