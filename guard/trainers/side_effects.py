"""Keep a rerun of a trainer's own step from changing its batches, its metrics and its counts."""

import collections
import contextlib
import copy
import dataclasses
import functools
import numbers
import re
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import numpy as np
import torch

from fp8guard.errors import GuardError
from fp8guard.trainers.patches import Patches

_CONTAINERS = (dict, list, set, collections.deque)
_PLAIN = (numbers.Number, str, bool, type(None), torch.Tensor, np.ndarray, tuple, *_CONTAINERS)
# Metrics are small. What is larger is data or weights, and copying it would cost more than the rerun.
_MOST_ITEMS, _MOST_ELEMENTS, _DEEPEST = 1024, 1 << 20, 5
_STEPS = ("training_step", "compute_loss")
_GENERATES = re.compile(r"(^|_)(generat(e|ion)|rollout)(?!.*(mask|noise))")


def fresh(batch: Any, copies: dict[int, Any] | None = None) -> Any:
    """A copy of a batch. Training steps pop its labels, mask it in place, and shard it in place."""
    copies = {} if copies is None else copies
    if isinstance(batch, torch.Tensor) and not isinstance(batch, torch.nn.Parameter):
        if id(batch) not in copies:
            copies[id(batch)] = batch.detach().clone().requires_grad_(batch.requires_grad)
        return copies[id(batch)]
    if isinstance(batch, np.ndarray):
        return batch.copy()
    if isinstance(batch, MutableMapping | list):
        made: Any = copy.copy(batch)
        for key in range(len(batch)) if isinstance(batch, list) else list(batch):
            made[key] = fresh(batch[key], copies)
        return made
    if type(batch) is tuple or (isinstance(batch, tuple) and hasattr(batch, "_make")):
        return getattr(batch, "_make", tuple)(fresh(each, copies) for each in batch)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        made = copy.copy(batch)
        for name in (field.name for field in dataclasses.fields(batch) if hasattr(batch, field.name)):
            object.__setattr__(made, name, fresh(getattr(batch, name), copies))
        return made
    return batch


def _is_record(value: Any) -> bool:
    """A meter or a set of counts, as opposed to a model, a logger or anything that a thread may write."""
    if hasattr(type(value), "metric_state") or isinstance(value, torch.nn.ModuleDict | torch.nn.ModuleList):
        return True  # torchmetrics, and what holds them
    if callable(value) or not (attributes := getattr(value, "__dict__", None)):
        return False
    return all(isinstance(each, _PLAIN) for each in attributes.values())


def _refill(container: Any, before: Any) -> None:
    """Most are left alone, since another thread may be reading them."""
    if isinstance(container, dict):
        for key in container.keys() - before.keys():
            del container[key]
        for key, value in before.items():
            if key not in container or container[key] is not value:
                container[key] = value
    elif list(map(id, container)) != list(map(id, before)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(before)


def _rewrite(tensor: torch.Tensor, version: int, before: torch.Tensor) -> None:
    if tensor._version != version and tensor.shape == before.shape:
        tensor.detach().copy_(before)


def _remember(value: Any, undo: contextlib.ExitStack, seen: set[int], depth: int) -> None:
    if id(value) in seen or depth > _DEEPEST:
        return
    seen.add(id(value))
    inside: Iterable[Any] = ()
    if isinstance(value, _CONTAINERS):
        undo.callback(_refill, value, dict(value) if isinstance(value, dict) else list(value))
        if len(value) <= _MOST_ITEMS:
            inside = value.values() if isinstance(value, dict) else value
    elif type(value) is torch.Tensor and not value.is_inference() and value.numel() <= _MOST_ELEMENTS:
        undo.callback(_rewrite, value, value._version, value.detach().clone())
    elif isinstance(value, np.ndarray) and value.flags.writeable and value.size <= _MOST_ELEMENTS:
        undo.callback(np.copyto, value, value.copy())
    elif not depth or _is_record(value):
        undo.callback(_refill, vars(value), dict(vars(value)))
        torchs = (
            torch.nn.Module().__dict__.keys() - {"_modules"} if isinstance(value, torch.nn.Module) else ()
        )
        inside = [each for name, each in vars(value).items() if name not in torchs]
    for each in list(inside):
        _remember(each, undo, seen, depth + 1)


@contextlib.contextmanager
def undone(trainer: Any, model: torch.nn.Module | None = None) -> Iterator[None]:
    """Put back the attributes of `trainer`, the containers and meters among them, and the model's metrics."""
    metrics = [each for each in model.modules() if hasattr(type(each), "metric_state")] if model else []
    with contextlib.ExitStack() as undo:
        seen: set[int] = set()
        for owner in (trainer, *metrics):
            _remember(owner, undo, seen, 0)
        yield


class Generation:
    """Notices a training step that generates text. A rerun of it would train on other data."""

    def __init__(self, trainer: Any, models: Iterable[torch.nn.Module]) -> None:
        steps = (vars(kind).get(name) for kind in type(trainer).__mro__ for name in _STEPS)
        codes = (getattr(getattr(step, "__wrapped__", step), "__code__", None) for step in steps)
        self.seen = any(_GENERATES.search(name) for code in codes if code for name in code.co_names)
        modules = {module: None for model in models for module in model.modules()}
        self._generators = [module for module in modules if callable(getattr(type(module), "generate", None))]

    @contextlib.contextmanager
    def watched(self, *, rerun: bool = False) -> Iterator[None]:
        """The patches last for one call, since a deep copy of a model would take them along."""
        patches = Patches()
        for module in () if self.seen else self._generators:
            patches.wrap(module, "generate", functools.partial(self._generate, rerun))
        try:
            yield
        finally:
            patches.undo()

    def _generate(self, rerun: bool, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.seen = True
        if rerun:
            raise GuardError("the training step generates its data, so it cannot be run again")
        return original(*args, **kwargs)
