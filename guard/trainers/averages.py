"""Averages of the weights that a trainer keeps outside the model, as state that a rollback restores."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from fp8guard.hooks.storage import local

# Names decide, since a callback that keeps the best weights so far looks the same and must not go back.
_AVERAGE = re.compile(r"(?<![A-Za-z])(ema|swa)(?![a-z])|EMA|Ema(?![a-z])|SWA|(?i:averag|polyak|shadow)")
_TEACHER = re.compile(r"(?i:teacher|ref_?model)")
_COUNT = "n_averaged"
_FLAT_WEIGHTS = 4096  # a vector of this length is no running statistic


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_stateful(value: Any) -> bool:
    """Loaders, optimizers and schedules have a state too, which follows the data or is restored anyway."""
    other = isinstance(value, Iterable | torch.nn.Module | type) or hasattr(value, "param_groups")
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not other


def _contents(average: Any, weights: set[int]) -> Any:
    """Its live tensors and counts. `weights` are the model's own, which an average may refer to."""
    if _is_stateful(average):
        return average.state_dict()
    if isinstance(average, torch.nn.Module):
        for module in average.modules():  # after a pass FSDP2 may show gathered stand-ins
            if callable(reshard := getattr(module, "reshard", None)):
                reshard()
        named = [*average.named_parameters(), *average.named_buffers()]
    else:
        named = [(pytree.keystr(at), leaf) for at, leaf in pytree.tree_flatten_with_path(average)[0]]
    return {n: t for n, t in named if isinstance(t, torch.Tensor) and id(t) not in weights and not t.is_meta}


def _weights(models: Iterable[torch.nn.Module]) -> set[int]:
    return {id(tensor) for model in models for tensor in (*model.parameters(), *model.buffers())}


def _orders(model: torch.nn.Module) -> Iterator[Sequence[Any]]:
    """The ways in which averages list a model's tensors, the longest first."""
    parameters = list(model.parameters())
    yield [*parameters, *model.buffers()]
    yield [
        tensor
        for module in model.modules()
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and name not in module._non_persistent_buffers_set
    ]
    yield parameters
    yield [parameter for parameter in parameters if parameter.requires_grad]


def _pairs(average: Any, models: Sequence[torch.nn.Module]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """This rank's part of each tensor of the average, with that of the weight which it follows."""
    weights = _weights(models)
    copies = [local(t) for t in _tensors(_contents(average, weights)) if t.dim() and id(t) not in weights]
    shapes = [copy.shape for copy in copies]
    for order in (order for model in models for order in _orders(model)):
        sources = [local(tensor) for tensor in order if tensor.dim()]
        wanted = [source.shape for source in sources]
        for start in range(len(copies) - len(sources) + 1) if sources else ():
            if shapes[start : start + len(sources)] == wanted:
                return list(zip(copies[start:], sources, strict=False))
    return []


@torch.no_grad()
def distance(average: Any, models: Sequence[torch.nn.Module]) -> float:
    """How far an object's copy of the weights is from them. Infinite if it holds none."""
    if not (isinstance(average, torch.nn.Module) or _is_stateful(average)):
        return math.inf
    gaps = [
        (copy.float() - weight.to(copy).float()).nan_to_num(0, 0, 0).abs().sum(dtype=torch.float64).item()
        for copy, weight in _pairs(average, models)
    ]
    return min(sum(gaps), 1e300) if gaps else math.inf


def _is_holder(value: Any) -> bool:
    return isinstance(value, torch.nn.Module) or (_is_stateful(value) and not hasattr(value, "optimizer"))


def _may_hold_weights(value: Any) -> bool:
    if hasattr(type(value), "metric_state"):  # torchmetrics
        return False
    return _is_holder(value) or any(t.dim() > 1 or t.numel() >= _FLAT_WEIGHTS for t in _tensors(value))


def in_callbacks(callbacks: Iterable[Any]) -> dict[str, Any]:
    """What callbacks keep under the name of an average or a teacher: the class's, or the attribute's."""
    found: dict[str, Any] = {}
    for index, callback in enumerate(callbacks):
        classes, own = [kind.__name__ for kind in type(callback).__mro__], {}
        for attribute, value in getattr(callback, "__dict__", {}).items():
            names = " ".join((*classes, attribute))
            if not (_AVERAGE.search(names) or _TEACHER.search(names)) or "best" in attribute:
                continue
            if _is_holder(value) or _tensors(value):
                own[f"{index}.{classes[0]}.{attribute}"] = value
        if any(map(_may_hold_weights, own.values())):  # or it averages losses, which must not go back
            found |= own
    return found


class InPlace:
    """For `state=`: an object whose tensors are all its own, so that a restore may write into them."""

    restored_in_place = True

    def __init__(self, owner: Any) -> None:
        self.state_dict, self.load_state_dict = owner.state_dict, owner.load_state_dict


class Averages:
    """For `state=`. `find` is asked anew each time, since an average may be made long after the guard."""

    restored_in_place = True

    def __init__(
        self,
        models: Sequence[torch.nn.Module],
        find: Callable[[], Mapping[str, Any]],
        elsewhere: Iterable[torch.nn.Module] = (),
    ) -> None:
        """The guard restores `models` and `elsewhere` itself."""
        self._models, self._find, self._restored = models, find, [*models, *elsewhere]

    def state_dict(self) -> dict[str, Any]:
        found = self._find()
        weights = _weights(self._restored) if found else set()
        return {name: _contents(average, weights) for name, average in found.items()}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The tensors in `state` are the live ones, and hold the restored values already."""
        found = self._find()
        unbegun = {name for name in found if name not in state and not _TEACHER.search(name)}
        for name, average in found.items():
            if name in state and _is_stateful(average):
                average.load_state_dict(state[name])
            if name.endswith(_COUNT) and (name in unbegun or not average):
                average.zero_()
                unbegun |= {other for other in found if other.startswith(name.removesuffix(_COUNT))}
            elif torch.is_tensor(count := getattr(average, _COUNT, None)) and (name in unbegun or not count):
                count.zero_()
                unbegun.add(name)
        # These would keep undone weights, or the untrained ones, which Lightning would deliver at the end.
        for name in unbegun:
            for copy, weight in _pairs(found[name], self._models):
                copy.copy_(weight)


def with_averages(options: Mapping[str, Any], **more: Any) -> dict[str, Any]:
    """What the user has put in `state=` under the same name counts first."""
    return {**options, "state": {**more, **options.get("state", {})}}
