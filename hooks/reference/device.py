"""The `torch` that Transformer Engine sees: it reports an FP8 GPU, whatever the machine has.

Everything else in the process keeps the real `torch`. Without a GPU, four attributes of `torch.Tensor`
also have to change, and they act differently only when Transformer Engine is the caller.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

HOPPER = (9, 0)

_FACTORIES = (
    *("empty", "zeros", "ones", "full", "rand", "randn"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    *("arange", "as_tensor", "empty_strided", "eye", "linspace", "randint", "tensor"),
)


class _View(ModuleType):
    """A module with some of its names replaced."""

    def __init__(self, real: ModuleType, **replaced: Any) -> None:
        super().__init__(real.__name__)
        vars(self).update(replaced, __getattr__=functools.partial(getattr, real))


def torch_for_te() -> ModuleType:
    # The architecture only decides which layouts TE asks for, so a real GPU is reported as Hopper too.
    gpu = SimpleNamespace(name="reference", major=HOPPER[0], minor=HOPPER[1], multi_processor_count=132)
    cuda = {"get_device_properties": _always(gpu), "get_device_capability": _always(HOPPER)}
    version = _View(torch.version, cuda="12.9")
    if torch.cuda.is_available():
        return _View(torch, cuda=_View(torch.cuda, **cuda), version=version)
    _patch_tensor()
    return _View(
        torch,
        cuda=_View(torch.cuda, **cuda, **_cuda_on_cpu()),
        version=version,
        # TE asks about CUDA autocast; the answer is the state of CPU autocast.
        is_autocast_enabled=lambda *_: torch.is_autocast_enabled("cpu"),
        get_autocast_dtype=lambda *_: torch.get_autocast_dtype("cpu"),
        get_autocast_gpu_dtype=lambda: torch.get_autocast_dtype("cpu"),
        **{name: _on_cpu(getattr(torch, name)) for name in _FACTORIES},
    )


def adapt(module: ModuleType) -> None:
    """Settle what one of TE's modules, just imported, cannot learn from `torch`."""
    names = vars(module)
    # One process should run every recipe: allow Blackwell's too, and keep Hopper's default.
    if getattr(names.get("get_default_fp8_recipe"), "__module__", None) == module.__name__:
        names["check_mxfp8_support"] = names["check_nvfp4_support"] = _always((True, ""))
        names["get_default_fp8_recipe"] = lambda: names["DelayedScaling"]()
    # To dequantize on a CPU, TE first moves the tensor with a method that its bare storage classes lack.
    if module.__name__.endswith((".mxfp8_tensor_storage", ".nvfp4_tensor_storage")):
        (names.get("MXFP8TensorStorage") or names["NVFP4TensorStorage"]).__getattr__ = _stay_put


def _stay_put(storage: object, name: str) -> Callable[..., Any]:
    if name != "to":
        raise AttributeError(f"{type(storage).__name__!r} object has no attribute {name!r}")
    return _always(storage)


def _always(answer: object) -> Callable[..., Any]:
    return lambda *_, **__: answer


def _cuda_on_cpu() -> dict[str, Any]:
    nothing, no_context = _always(None), _always(contextlib.nullcontext())
    return {
        "is_available": _always(True),
        "is_bf16_supported": _always(True),
        "is_current_stream_capturing": _always(False),
        "current_device": _always(0),
        "device": no_context,
        "synchronize": nothing,
        "nvtx": SimpleNamespace(range_push=nothing, range_pop=nothing, range=no_context),
        # te.checkpoint saves and restores the "CUDA" generator.
        "default_generators": (torch.default_generator,),
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
        "set_rng_state": lambda state, *_, **__: torch.set_rng_state(state),
        "manual_seed": torch.manual_seed,
        "_lazy_init": nothing,
        "_lazy_call": lambda callback, **_: callback(),
    }


def _is_cuda(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return isinstance(device, str) and device.startswith("cuda")


def _on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if _is_cuda(device) or isinstance(device, int):
            kwargs["device"] = "cpu"
        return function(*["cpu" if _is_cuda(arg) else arg for arg in args], **kwargs)

    return call


def _called_by_te() -> bool:
    if torch.compiler.is_dynamo_compiling():  # looking at frames would break the graph
        return False
    return bool(sys._getframe(2).f_globals.get("__name__", "").startswith("transformer_engine."))


def _for_te(name: str, replacement: Callable[..., Any] | None = None) -> Callable[..., Any]:
    real = getattr(torch.Tensor, name)
    for_te = replacement or _on_cpu(real)

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and isinstance(args[0], torch.Tensor):
            return getattr(args[0], name)(*args[1:], **kwargs)  # it traces the method, but not `real`
        return (for_te if _called_by_te() else real)(*args, **kwargs)

    call.__name__, call.__qualname__, call.__doc__ = name, f"Tensor.{name}", real.__doc__
    return call


def _patch_tensor() -> None:
    frames = importlib.import_module("torch._dynamo.eval_frame")  # on import it records torch's originals
    tensor: Any = torch.Tensor
    move = _on_cpu(tensor.to)

    def to(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # A quantized tensor that is asked to move would dequantize itself, which asks it to move.
        if not args and list(kwargs) == ["device"] and _is_cuda(kwargs["device"]) and self.is_cpu:
            return self
        return move(self, *args, **kwargs)

    def is_cuda(self: torch.Tensor) -> bool:
        return _called_by_te() or self.device.type == "cuda"

    tensor.to = _for_te("to", to)
    tensor.cuda = _for_te("cuda", lambda self, *_, **__: self)
    tensor._make_wrapper_subclass = staticmethod(_for_te("_make_wrapper_subclass"))
    tensor.is_cuda = property(is_cuda)
    for function in (_called_by_te, is_cuda, tensor.to):  # after a graph break these must see real frames
        frames.skip_code(function.__code__)
