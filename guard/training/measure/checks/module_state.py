"""Keep an extra pass from changing what modules hold, beside their buffers."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_CONTAINERS = (dict, list, set, collections.deque, collections.defaultdict, collections.Counter)
_LARGEST_COUNTER = 2**16  # in elements. A larger tensor is taken for a table that no pass writes to.


def pre_hooks_from(module: torch.nn.Module, package: str) -> list[int]:
    hooks = ((key, getattr(hook, "func", hook)) for key, hook in module._forward_pre_hooks.items())
    return [key for key, hook in hooks if (getattr(hook, "__module__", None) or "").startswith(package)]


@contextlib.contextmanager
def evaluating(root: torch.nn.Module) -> Iterator[None]:
    """Afterwards the modules' attributes are as before, such as TE's notes on its last pass."""
    modules = list(root.modules())
    tables = [vars(module) for module in modules]
    with contextlib.ExitStack() as undo:
        for value in (*tables, *(value for table in tables for value in table.values())):
            if type(value) in _CONTAINERS:
                undo.callback(_refill, value, value.copy())
            elif isinstance(value, torch.Generator):
                undo.callback(value.set_state, value.get_state())
            elif type(value) is torch.Tensor and _may_be_a_counter(value):
                undo.callback(_rewrite, value, value._version, value.clone())
        for module, table in zip(modules, tables, strict=True):
            # Hugging Face recomputes activations only in training, and they may not fit otherwise.
            if not table.get("gradient_checkpointing"):
                table["training"] = False
            # These would gather the weights, and the next pass would then go without the update.
            if gathers := pre_hooks_from(module, "megatron.core.distributed."):
                others = (each for each in module._forward_pre_hooks.items() if each[0] not in gathers)
                module._forward_pre_hooks = collections.OrderedDict(others)
        yield


def _refill(container: Any, before: Any) -> None:
    is_dict = isinstance(container, dict)
    values = (container.values(), before.values()) if is_dict else (container, before)
    if len(container) != len(before) or any(a is not b for a, b in zip(*values, strict=True)):
        container.clear()
        (container.update if is_dict or isinstance(container, set) else container.extend)(before)


def _may_be_a_counter(tensor: torch.Tensor) -> bool:
    return not tensor.requires_grad and not tensor.is_inference() and tensor.numel() <= _LARGEST_COUNTER


def _rewrite(tensor: torch.Tensor, version: int, before: torch.Tensor) -> None:
    if tensor._version != version:
        tensor.copy_(before)


@contextlib.contextmanager
def gradients_aside(root: torch.nn.Module) -> Iterator[None]:
    """A hand-written backward pass may add to a weight's `grad` itself, whatever autograd was asked for."""
    with contextlib.ExitStack() as undo:
        for weight in root.parameters():
            grad = weight.grad
            # torch would refuse to take back one of another type, or from another device.
            if grad is None or (grad.dtype, grad.device) == (weight.dtype, weight.device):
                undo.callback(setattr, weight, "grad", grad)
                weight.grad = None
        yield
