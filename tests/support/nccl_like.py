"""Process groups that refuse what NCCL refuses, for the ranks of `run_ranks`.

    with SimulatedDevice() as device, NcclLike() as nccl:
        ...

Inside the block every group says that it is NCCL's. Gloo still carries the bytes, but each collective is
first checked where all of them pass, in torch's dispatcher. What would hang or corrupt data on NCCL raises
here, and fails the test again on leaving the block, in case the guard has swallowed the error.

The simulated device knows where the guard's tensors lie and not the trainer's, so only the guard's are
required to be on it.
"""

import contextlib
import functools
import sys
import threading
import zlib
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.support.simulated_device import on_device

_DTYPES = {
    *(torch.int8, torch.uint8, torch.bool, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
_REDUCTIONS = {
    dist.ReduceOp.SUM,
    dist.ReduceOp.AVG,
    dist.ReduceOp.PRODUCT,
    dist.ReduceOp.MIN,
    dist.ReduceOp.MAX,
}
_MISSING = {"monitored_barrier_", "recv_any_source_", "allgather_coalesced_"}
_PAIRWISE = {"send", "recv_"}
_SPLIT_BY_RANK = {"alltoall_", "alltoall_base_"}
_KEY = torch._C.DispatchKey.ADInplaceOrView  # which calls from every thread pass, and the gate leaves free


class Refused(RuntimeError):
    pass


class Call(NamedTuple):
    name: str
    nbytes: int


def _guard_is_calling():
    if torch._C._current_graph_task_id() != -1:  # a backward pass is the trainer's, whoever began it
        return False
    frame = sys._getframe(1)
    while (module := frame.f_globals.get("__name__", "")) == __name__ or module.startswith("torch."):
        frame = frame.f_back
    return module.startswith("fp8guard.training.")


class NcclLike(contextlib.ExitStack):
    def __init__(self, backends="cuda:nccl"):
        super().__init__()
        self.refusals = []
        self._backends, self._calls = backends, []
        self._thread, self._comparing = threading.current_thread(), False

    def take(self):
        """The guard's collectives since the last call."""
        calls, self._calls = self._calls, []
        return calls

    def __enter__(self):
        library, new_group = torch.library.Library("c10d", "IMPL"), dist.distributed_c10d._new_group_with_tag
        self.callback(library._destroy)
        for name in torch._C._dispatch_get_all_op_names():
            if name.startswith("c10d::") and "." not in name:
                op = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
                if any(each.name == "process_group" for each in op._schema.arguments):
                    library.impl(op, functools.partial(self._call, op), _KEY.name, with_keyset=True)

        def without_gloo(ranks=None, timeout=None, backend=None, *args, **kwargs):
            if "gloo" in (backend or ""):
                self._refuse("gloo cannot connect here")
            return new_group(ranks, timeout, None, *args, **kwargs)

        self.enter_context(mock.patch.object(dist.distributed_c10d, "_new_group_with_tag", without_gloo))
        self.enter_context(mock.patch.object(dist, "get_backend_config", lambda _=None: self._backends))
        return self

    def __exit__(self, *error):
        super().__exit__(*error)
        if self.refusals:
            pytest.fail("\n".join(["On NCCL this would go wrong:", *self.refusals]), pytrace=False)

    def _refuse(self, what):
        self.refusals.append(what)
        raise Refused(what)

    def _call(self, op, keys, *args, **kwargs):
        if not self._comparing:
            given = dict(zip((each.name for each in op._schema.arguments), args, strict=False))
            self._check(op.overloadpacket.__name__, given)
        return op.redispatch(keys.remove(_KEY), *args, **kwargs)

    def _check(self, name, given):
        tensors = [each for each in tree_leaves(list(given.values())) if torch.is_tensor(each)]
        tensors = [] if name == "barrier" else tensors  # NCCL makes one of its own
        if threading.current_thread() is not self._thread:
            self._refuse(f"{name} is called off the training thread, so its order may differ by rank")
        if name in _MISSING:
            self._refuse(f"there is no {name}")
        if (way := given.get("reduce_op")) is not None and way.op() not in map(int, _REDUCTIONS):
            self._refuse(f"{name} cannot reduce bit by bit")
        for tensor in tensors:
            if tensor.layout is not torch.strided or not tensor.is_contiguous():
                self._refuse(f"{name} needs dense, contiguous tensors")
            if tensor.dtype not in _DTYPES:
                self._refuse(f"{name} does not know {tensor.dtype}")
        if _guard_is_calling():
            if "cpu:" not in self._backends and not all(map(on_device, tensors)):
                self._refuse(f"{name} was given a tensor on the host")
            self._calls.append(Call(name, max((each.nbytes for each in tensors), default=0)))
        if name not in _PAIRWISE:
            sizes = set() if name in _SPLIT_BY_RANK else {(str(each.dtype), each.numel()) for each in tensors}
            self._require_same(dist.ProcessGroup.unbox(given["process_group"]), name, sorted(sizes))

    def _require_same(self, group, *call):
        """NCCL matches collectives by their order alone."""
        self._comparing = True
        try:
            with _disable_current_modes():
                own = zlib.crc32(repr(call).encode())
                extremes = torch.tensor([own, -own])
                dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
                same = extremes.tolist() == [own, -own]
        finally:
            self._comparing = False
        if not same:
            self._refuse(f"another rank is in a different call than {call}")
