"""Recognise a hand-written FP8 layer by the names in its code."""

import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch

LIBRARIES = ("torch.nn.", "transformer_engine.", "torchao.", "torchtitan.", "transformers.pytorch_utils")
_FP8 = re.compile(r"fp8|float8|_scaled_mm", re.IGNORECASE)
_DEPTH = 3


def is_linear_shaped(module: torch.nn.Module) -> bool:
    """It holds one matrix, perhaps a bias, and nothing else that trains."""
    own = {key: each for key, each in module._parameters.items() if each is not None and key != "bias"}
    if len(own) != 1 or any(True for child in module.children() for _ in child.parameters()):
        return False
    (weight,) = own.values()
    return not torch.nn.parameter.is_lazy(weight) and weight.dim() == 2 and weight.is_floating_point()


def _names(code: Any) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


@functools.lru_cache(maxsize=1024)
def _fp8_names(function: Any, depth: int = _DEPTH) -> frozenset[str]:
    """Also of the functions and `autograd.Function`s that it calls."""
    function = inspect.unwrap(function)
    if not inspect.isfunction(function) or (function.__module__ or "").startswith((*LIBRARIES, "megatron.")):
        return frozenset()
    names = set(_names(function.__code__))
    found = set(filter(_FP8.search, names))
    for value in map(function.__globals__.get, names if depth else ()):
        is_autograd = isinstance(value, type) and issubclass(value, torch.autograd.Function)
        for called in (value.forward, value.backward) if is_autograd else (value,):  # type: ignore[union-attr]
            found |= _fp8_names(called, depth - 1) if inspect.isfunction(called) else set()
    return frozenset(found)


def looks_like_fp8(module: torch.nn.Module) -> bool:
    """A flag such as `use_fp8` that is off speaks against it."""
    forward = getattr(type(module), "forward", None)  # a TorchScript module's class has none
    if not is_linear_shaped(module) or not inspect.isfunction(forward):
        return False
    names = _fp8_names(forward)
    return bool(names) and not any(vars(module).get(name) is False for name in names)
