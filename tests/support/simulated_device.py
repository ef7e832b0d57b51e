"""A GPU for machines that have none. Values stay in CPU memory, and each storage is marked with its place.

Only the guard's code sees the marks, so it takes its CUDA branches while torch and the FP8 libraries run as
on a CPU. The device counts what that code launches, copies and waits for. Leaving the block fails the test
if it mixed devices, called `.numpy()` on a device tensor, or touched pinned memory during a copy.

    with SimulatedDevice() as device:
        device.place(model)
        ...
        assert device.take().count(WAIT) == 1

It has one stream, knows nothing of speed, and does not work under `torch.compile`.
"""

import collections
import contextlib
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import fp8guard.hooks.samples
from fp8guard.training.state import pinned, staging

WAIT, TO_HOST, TO_DEVICE, LAUNCH = "wait", "copy to the host", "copy to the device", "launch"
# For something that was queued before the latest passes, so that the device has those to go on with.
WAIT_BEHIND = "wait behind"
# A CPU build of torch refuses "cuda" in a factory call before any mode sees it.
DEVICE, HOST = torch.device("cpu", 1), torch.device("cpu")

_KERNELS = ("transformer_engine", "torchao", "fp8guard.hooks.reference")
# What the guard calls through these, the loop would also run without it.
_TRAINING = ("torch.autograd", "torch.nn.modules", "torch.optim", "torch.amp")
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "lift_fresh", "_unsafe_view", "set_"}
_MAY_COPY = {"lift_fresh", "to", "reshape", "contiguous", "flatten"}  # although torch calls them views
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_NO_SCALARS = {"cat", "stack", "take"}  # other operations accept a host tensor without dimensions
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _storage(tensor):
    return tensor.untyped_storage() if type(tensor) in _PLAIN and tensor.layout is torch.strided else None


def on_device(tensor):
    """A wrapper, such as a quantized tensor, has no storage to mark and is taken to be on the device."""
    return (storage := _storage(tensor)) is None or getattr(storage, "on_device", False)


_REGISTERED = {}  # sizes by address


def is_pinned(tensor):
    storage = _storage(tensor)
    return storage is not None and (getattr(storage, "pinned", False) or storage.data_ptr() in _REGISTERED)


def _mark(tensor, **marks):
    if (storage := _storage(tensor)) is not None:
        vars(storage).update(marks)
    return tensor


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _module(frame):
    return frame.f_globals.get("__name__", "")


def _is_guard(frame):
    return _module(frame).startswith("fp8guard.") and not _module(frame).startswith(_KERNELS)


def _origin():
    """Who asked for the running operation, and the frame that did.

    It is the `guard`, a function of `torch.nn` that it called, the `kernels`, the `optimizer` or the `loop`.
    """
    frame, guard = sys._getframe(1), "guard"
    while frame.f_back:
        module = _module(frame)
        if module.startswith(_KERNELS):
            return "kernels", frame
        if module.startswith(_TRAINING):
            return "optimizer" if module.startswith("torch.optim") else "kernels", frame
        if module.startswith("torch.nn"):
            guard = "torch.nn"
        passes_on = frame.f_code.co_name == "__torch_function__"
        if not passes_on and module != __name__ and module.partition(".")[0] not in ("torch", "contextlib"):
            break
        frame = frame.f_back
    return guard if _is_guard(frame) else "loop", frame


def _line(frame):
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"


class Activity(collections.Counter):
    """How often each line of the guard did what, by `(kind, line)`."""

    def count(self, kind):
        return sum(self.lines(kind).values())

    def lines(self, kind):
        return {line: times for (each, line), times in self.items() if each == kind}


class _TensorAttribute:
    """Chooses when it is looked up, and so adds no frame: the reference kernels look at their caller too."""

    def __init__(self, name, simulated):
        self._name, self._simulated = name, simulated
        self._real = next(vars(base)[name] for base in torch.Tensor.__mro__ if name in vars(base))

    def __get__(self, tensor, owner=None):
        caller = sys._getframe(1)
        if tensor is not None and _is_guard(caller):
            if type(tensor) in _PLAIN or isinstance(self._simulated, property):
                return self._simulated.__get__(tensor, owner)
        elif tensor is not None and self._name == "is_cuda":
            return _module(caller).startswith("transformer_engine.")
        return self._real.__get__(tensor, owner)


def _for_guard(owner, name, simulated):
    real = getattr(owner, name)

    def call(*args, **kwargs):
        return (simulated if _is_guard(sys._getframe(1)) else real)(*args, **kwargs)

    return mock.patch.object(owner, name, call)


class SimulatedDevice(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.pinned = []  # the size of each block of bytes. The small frames are not among them.
        self.free_bytes, self.peak_bytes = 2**36, 2**30
        self.generator = torch.Generator()
        self._activity, self._faults = Activity(), collections.Counter()
        self._in_flight = {}  # pinned storages that a queued copy uses, and whether it writes them
        self._passes = 0  # operations of backward passes
        self._patches = contextlib.ExitStack()

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # torch's wrapper would take longer than the operations

    def place(self, thing):
        """Put a tensor or a module on the device, and return it."""
        held = (*thing.parameters(), *thing.buffers()) if isinstance(thing, torch.nn.Module) else [thing]
        for tensor in held:
            _mark(tensor, on_device=True)
        return thing

    def holds(self, tensor):
        return on_device(tensor)

    def take(self):
        """What the guard has done since the last call."""
        activity, self._activity = self._activity, Activity()
        return activity

    def __enter__(self):
        if torch.cuda.is_available():
            pytest.skip("Transformer Engine would use the real GPU")
        fp8guard.hooks.samples.spread.cache_clear()  # or the counts would depend on earlier tests
        for patch in (*self._tensor_patches(), *self._torch_patches()):
            self._patches.enter_context(patch)
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._patches.close()
        # Only now, since the guard swallows the errors of its own measurements.
        if self._faults:
            pytest.fail("\n".join(["On a GPU this would go wrong:", *self._faults]), pytrace=False)

    def _count(self, kind):
        if kind == WAIT:
            self._synchronize()
        origin, frame = _origin()
        if origin in ("guard", "torch.nn"):
            self._activity[kind, _line(frame)] += 1

    def _refuse(self, what):
        self._faults[f"{_line(_origin()[1])} {what}"] += 1

    def _synchronize(self):
        self._in_flight = {}

    def _touch_on_host(self, tensor, *, writing=False):
        if (written := self._in_flight.get(_storage(tensor))) is not None and (written or writing):
            self._refuse("uses pinned memory before its copy has finished")

    def _copy(self, target, source, non_blocking):
        """As in CUDA, a copy to the host is asynchronous only if the memory is pinned."""
        down = on_device(source)
        host = target if down else source
        self._count(TO_HOST if down else TO_DEVICE)
        if not non_blocking or (down and not is_pinned(host)):
            self._count(WAIT)
        elif is_pinned(host):
            self._in_flight[_storage(host)] = down or self._in_flight.get(_storage(host), False)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind not in _PLAIN for kind in types):
            return NotImplemented  # the wrapper comes back with its plain parts
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if func.is_view and name not in _MAY_COPY:
            return func(*args, **kwargs)
        inputs = list(_tensors((*args, *kwargs.values())))
        origin, _ = _origin()
        self._passes += torch._C._current_graph_task_id() != -1
        there = any(map(on_device, inputs))
        # These ask for the device of their arguments, which to them is the CPU.
        there |= origin in ("kernels", "torch.nn") and (not inputs or name == "lift_fresh")
        there |= origin == "optimizer" and name == "zeros"  # a fused optimizer's step counts
        if kwargs.get("device") == DEVICE:
            there, kwargs = True, kwargs | {"device": HOST}
        if pin := kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        if origin not in ("kernels", "loop"):
            self._check(func, name, args, inputs, there)
        result = func(*args, **kwargs)
        old = [_storage(tensor) for tensor in inputs if name != "lift_fresh"]
        for tensor in _tensors([result]):
            if there and _storage(tensor) not in old:
                _mark(tensor, on_device=True)
        if pin:
            _mark(result, pinned=True)
            self.pinned += [result.nbytes] * (result.dtype is torch.uint8)
        return result

    def _check(self, func, name, args, inputs, there):
        writes = func._schema.is_mutable
        if not there:
            for at, tensor in enumerate(inputs if name not in _NO_KERNEL else ()):
                self._touch_on_host(tensor, writing=writes and at == 0)
            return
        if name == "copy_" and on_device(args[0]) != on_device(args[1]):
            self._copy(args[0], args[1], non_blocking=len(args) > 2 and args[2])
            return
        if name in _INDEXING and on_device(args[0]):
            indices = list(_tensors(args[1]))
            for index in indices:
                if not on_device(index):
                    self._count(TO_DEVICE)
                if not on_device(index) or index.dtype is torch.bool:
                    self._count(WAIT)
            inputs = [tensor for tensor in inputs if not any(tensor is index for index in indices)]
        elif _READS_VALUES.intersection(func.tags):
            self._count(TO_HOST)
            self._count(WAIT)
        for at, tensor in enumerate(inputs):
            if not on_device(tensor) and (tensor.dim() or name in _NO_SCALARS or (writes and at == 0)):
                self._refuse(f"mixes devices in {name}")
        if name not in _NO_KERNEL and name != "_local_scalar_dense":
            self._count(LAUNCH)

    def _to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        there = on_device(tensor) if device is None else device == DEVICE or device.type == "cuda"
        if args and isinstance(args[0], torch.Tensor):
            there = on_device(args[0])
        if there == on_device(tensor):
            return torch._C.TensorBase.to(tensor, dtype or tensor.dtype, copy=copy)
        with _disable_current_modes():
            moved = torch._C.TensorBase.to(tensor, dtype or tensor.dtype, copy=True)
        _mark(moved, on_device=there, pinned=non_blocking and not there)
        self._copy(moved, tensor, non_blocking)
        return moved

    def _tensor_patches(self):
        to, real_deepcopy = self._to, torch.Tensor.__deepcopy__

        def numpy(tensor):
            if on_device(tensor):
                self._refuse("calls numpy() on a device tensor")
            self._touch_on_host(tensor)
            with _disable_current_modes():
                return torch._C.TensorBase.numpy(tensor)

        def deepcopy(tensor, memo):
            with _disable_current_modes():
                return _mark(real_deepcopy(tensor, memo), on_device=on_device(tensor))

        simulated = {
            "device": property(lambda tensor: DEVICE if on_device(tensor) else HOST),
            "is_cuda": property(on_device),
            "is_cpu": property(lambda tensor: not on_device(tensor)),
            "to": lambda tensor, *args, **kwargs: to(tensor, *args, **kwargs),
            "cpu": lambda tensor: to(tensor, HOST),
            "cuda": lambda tensor: to(tensor, DEVICE),
            "numpy": numpy,
            "tolist": lambda tensor: numpy(to(tensor.detach(), HOST)).tolist(),
            "__array__": lambda tensor, *args, **kwargs: numpy(tensor).__array__(*args, **kwargs),
        }
        for name, attribute in simulated.items():
            yield mock.patch.object(torch.Tensor, name, _TensorAttribute(name, attribute))
        yield mock.patch.object(torch.Tensor, "__deepcopy__", deepcopy)

    def _torch_patches(self):
        def from_data(real):
            def make(data, *args, device=None, **kwargs):
                made = real(data, *args, **kwargs)
                return made if device is None else self._to(made, device)

            return make

        def record_event():
            """Waiting for copies that an earlier wait has seen finish takes no time."""
            queued, copies, passes = self._in_flight, list(self._in_flight), self._passes

            def synchronize():
                if queued is not self._in_flight:
                    return
                if passes == self._passes:
                    self._count(WAIT)
                    return
                self._count(WAIT_BEHIND)
                for storage in copies:
                    queued.pop(storage, None)

            return SimpleNamespace(synchronize=synchronize)

        def register(address, size, flags):
            _REGISTERED[address] = size
            self.pinned.append(size)
            return 0

        def stream(*_):
            return SimpleNamespace(record_event=record_event, wait_event=id, wait_stream=id)

        cuda = {
            "cudart": lambda: SimpleNamespace(cudaHostRegister=register),
            "set_device": id,
            "Stream": stream,
            "stream": contextlib.nullcontext,
            "get_allocator_backend": lambda: "native",
            "memory_stats": lambda _: {"reserved_bytes.all.freed": 0},
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "is_current_stream_capturing": lambda: False,
            "current_device": lambda: 0,
            "get_device_properties": lambda _: SimpleNamespace(uuid="simulated"),
            "current_stream": stream,
            "synchronize": lambda *_: self._count(WAIT),
            "get_rng_state": self.generator.get_state,
            "set_rng_state": self.generator.set_state,
            "mem_get_info": lambda *_: (self.free_bytes, 2**36),
            "memory_allocated": lambda: 0,
            "memory_reserved": lambda: 0,
            "max_memory_allocated": lambda: self.peak_bytes,
        }
        for name, simulated in cuda.items():
            yield _for_guard(torch.cuda, name, simulated)
        # Pinned memory may be released after the simulation has ended.
        yield mock.patch.object(pinned, "_unpin", lambda area, address, *_: _REGISTERED.pop(address))
        self._patches.callback(staging.staging_on.cache_clear)
        for name in ("tensor", "as_tensor"):
            yield _for_guard(torch, name, from_data(getattr(torch, name)))
        # The guard takes its samples outside all dispatch modes, where they would go uncounted.
        yield mock.patch.object(fp8guard.hooks.samples, "_disable_current_modes", contextlib.nullcontext)
