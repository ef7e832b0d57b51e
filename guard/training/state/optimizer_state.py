"""All that optimizers remember, which is often more than `optimizer.state`.

Their own `state_dict` will not do: it may decode to FP32, which takes device memory and is not exact. So
state is found by its form, in every optimizer and in those that it holds:

- tables keyed by parameter, such as `state` itself and the scales of TE's FusedAdam;
- the groups, where fused optimizers count their steps;
- numbers that have changed since attach, and tensors of one element.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from fp8guard.hooks.storage import local, plain_parts, update_in_place
from fp8guard.training.optim.nesting import every_optimizer
from fp8guard.training.optim.optimizers import SCHEDULED, Optimization
from fp8guard.training.state.leaves import Leaf, lift, revive

_NOT_STATE = SCHEDULED | {"params", "param_names"}
_PLAIN = (torch.Tensor, type(None), int, float, str)


class _Row(NamedTuple):
    """A parameter's place in one table. It holds a dict, a tensor, or nothing yet."""

    table: dict[Any, Any]
    label: str  # empty for the `state` of the optimizer that updates the parameter
    parameter: torch.Tensor
    optimizer: Any

    @property
    def entries(self) -> dict[Any, Any]:
        held = self.table.get(self.parameter, {})
        return held if isinstance(held, dict) else {None: held}


def _tables(optimizer: Any) -> dict[str, dict[Any, Any]]:
    found = {name: value for name, value in vars(optimizer).items() if isinstance(value, dict)}
    return {n: t for n, t in found.items() if n == "state" or not t or torch.is_tensor(next(iter(t)))}


def _parameters(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]


def _numbers(optimizer: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(optimizer).items() if type(value) in (int, float)}


def _is_opaque(value: Any, parameter: torch.Tensor) -> bool:
    """Whether only the optimizer could make it, as with 8-bit moments or GaLore's projector."""
    if not isinstance(value, torch.Tensor):
        return not all(isinstance(leaf, _PLAIN) for leaf in pytree.tree_leaves(value))
    quantized = any(plain_parts(tensor).keys() != {""} for tensor in (value, parameter))
    return type(value) is not torch.Tensor and (quantized or value.shape != parameter.shape)


class OptimizerState:
    """`prefixes` gives, by `id`, the beginning of the names of each parameter's state."""

    def __init__(self, optimization: Optimization) -> None:
        self._optimization = optimization
        self._at_attach = [_numbers(optimizer) for optimizer in optimization.every_optimizer()]

    @property
    def exists(self) -> bool:
        return any(optimizer.state for optimizer in self._optimization.optimizers)

    def parameters(self) -> list[torch.Tensor]:
        """Also the copies that an offloading optimizer updates on the host."""
        optimizers = (*self._optimization.optimizers, *every_optimizer(self._optimization.optimizers))
        return list({id(p): p for optimizer in optimizers for p in _parameters(optimizer)}.values())

    def bytes_to_come(self) -> int:
        """An estimate of what the first update will add: two moments, unless the optimizer says more."""
        size = 0
        for optimizer in (each for each in self._optimization.optimizers if not each.state):
            types = dict(getattr(optimizer, "name_to_dtype_map", {}))  # TE's FusedAdam
            if not getattr(optimizer, "master_weights", False):
                types.pop("master_param", None)
            for parameter in (p for p in _parameters(optimizer) if p.requires_grad or types):
                each = sum(dtype.itemsize for dtype in types.values()) or 2 * parameter.dtype.itemsize
                size += each * local(parameter).numel()
        return size

    def _rows(self) -> Iterator[_Row]:
        """Outer optimizers often show the state of inner ones as their own. Each row comes once."""
        owners: dict[int, Any] = {}
        seen: set[object] = set()
        own = set(map(id, self.parameters()))  # a wrapper that shards the state lists other ranks' too
        for optimizer in self._optimization.every_optimizer():
            tables = _tables(optimizer)
            if any(optimizer is each for each in self._optimization.optimizers):
                tables["state"] = optimizer.state  # it may be a property
            for parameter in (each for each in _parameters(optimizer) if id(each) in own):
                is_owner = owners.setdefault(id(parameter), optimizer) is optimizer
                for name, table in tables.items():
                    held = table.get(parameter)
                    key = id(held) if isinstance(held, dict) else (id(table), id(parameter))
                    is_state = held is None or isinstance(held, dict | torch.Tensor)
                    if key in seen or not is_state or (held is not None and held is parameter.grad):
                        continue
                    seen.add(key)
                    label = name if is_owner else f"{type(optimizer).__name__}.{name}"
                    yield _Row(table, "" if label == "state" else label, parameter, optimizer)

    def _inner_groups(self) -> list[dict[str, Any]]:
        known = set(map(id, self._optimization.groups))
        groups = (
            g for each in self._optimization.every_optimizer() for g in vars(each).get("param_groups", ())
        )
        return list({id(group): group for group in groups if id(group) not in known}.values())

    def describe(self, prefixes: Mapping[int, str], tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        """Add the live tensors to `tensors`, and return a copy of the rest."""
        moments: dict[str, dict[Any, Leaf]] = {}
        for row in self._rows():
            prefix = prefixes[id(row.parameter)]
            for key, value in row.entries.items():
                if id(value) in prefixes:  # a weight, which is copied as such
                    continue
                name = f"{row.label}.{key}" if row.label else key
                leaf = moments.setdefault(prefix, {})[name] = lift(f"{prefix}{name}", value, tensors)
                if _is_opaque(value, row.parameter):
                    leaf["opaque"] = True
                if row.label:
                    leaf |= {"table": row.label, "key": key, "moment": hasattr(value, "to_local")}

        def kept(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
            return copy.deepcopy([{k: v for k, v in g.items() if k not in _NOT_STATE} for g in groups])

        return {
            "optimizer": moments,
            "optimizers": [type(optimizer).__name__ for optimizer in self._optimization.optimizers],
            "groups": kept(self._optimization.groups),
            "inner_groups": kept(self._inner_groups()),
            "counters": [
                self._counters(optimizer, first, prefixes) for optimizer, first in self._since_attach()
            ],
        }

    def _since_attach(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        return zip(self._optimization.every_optimizer(), self._at_attach, strict=False)

    def _counters(self, optimizer: Any, first: Mapping[str, Any], weights: Mapping[int, str]) -> Any:
        """A number that has never changed is a setting, which a resumed script may choose anew."""
        changed = {name: value for name, value in _numbers(optimizer).items() if value != first.get(name)}
        for name, value in vars(optimizer).items():
            if type(value) is torch.Tensor and value.numel() == 1 and id(value) not in weights:
                changed[name] = value.detach().clone()
        shared = {key: value for key, value in vars(optimizer).get("state", {}).items() if type(key) is str}
        return {"attributes": changed, "state": copy.deepcopy(shared)}

    def lacks_scales(self, values: Mapping[str, Any]) -> bool:
        """Whether these are from fp8guard 0.1, which saved nothing but `state`, and FusedAdam needs more."""
        return "counters" not in values and any(
            dtype is not torch.float32
            for optimizer in self._optimization.optimizers
            for dtype in getattr(optimizer, "name_to_dtype_map", {}).values()
        )

    def create(self, prefixes: Mapping[int, str], values: Mapping[str, Any]) -> bool:
        """Have optimizers make the state that only they can, by an update that a restore must then undo."""
        all_of_it, wanted = self.lacks_scales(values), dict[Any, list[torch.Tensor]]()
        for row in (row for row in self._rows() if not row.label and not row.entries):
            leaves = values["optimizer"].get(prefixes[id(row.parameter)], {}).values()
            if any(all_of_it or leaf.get("opaque") for leaf in leaves):
                wanted.setdefault(row.optimizer, []).append(row.parameter)
        for optimizer, parameters in wanted.items():
            grads = {parameter: parameter.grad for parameter in _parameters(optimizer)}
            for parameter in grads:
                parameter.grad = None
            for parameter in parameters:
                parameter.grad = torch.zeros_like(parameter)
            optimizer.step()
            for parameter, grad in grads.items():
                parameter.grad = grad
        return bool(wanted)

    def restore(
        self, prefixes: Mapping[int, str], saved: Mapping[str, torch.Tensor], values: Mapping[str, Any]
    ) -> None:
        """In place wherever it can be, since others may hold the same dicts and tensors."""
        for row in list(self._rows()):
            if row.label and "counters" not in values:
                continue
            leaves = values["optimizer"].get(prefixes[id(row.parameter)], {})
            own = {
                leaf.get("key", k): leaf for k, leaf in leaves.items() if leaf.get("table", "") == row.label
            }
            _restore_row(row, own, saved, prefixes)
        _restore_groups(self._optimization.groups, values["groups"])
        _restore_groups(self._inner_groups(), values.get("inner_groups", ()))
        for (optimizer, first), kept in zip(self._since_attach(), values.get("counters", ()), strict=False):
            kept = copy.deepcopy(kept)
            update_in_place(vars(optimizer), first | kept["attributes"])
            state = vars(optimizer).get("state", {})
            for key in [key for key in state if type(key) is str and key not in kept["state"]]:
                del state[key]
            update_in_place(state, kept["state"])


def _restore_row(
    row: _Row, leaves: Mapping[Any, Leaf], saved: Mapping[str, torch.Tensor], weights: Mapping[int, str]
) -> None:
    before = dict(row.entries)
    after = {key: value for key, value in before.items() if id(value) in weights and (leaves or key is None)}
    for key, leaf in leaves.items():
        value = revive(leaf, saved, before.get(key), row.parameter, moment=leaf.get("moment", True))
        # An object that no checkpoint can hold stays as the optimizer has just made it.
        after[key] = before.get(key) if value is None and leaf.get("opaque") else value
    entries = row.entries
    entries.clear()
    entries.update(after)
    if after:
        row.table[row.parameter] = after.get(None, entries)
    else:
        row.table.pop(row.parameter, None)


def _restore_groups(groups: list[dict[str, Any]], saved: Any) -> None:
    for group, kept in zip(groups, saved, strict=False):
        if "step" not in kept:  # the optimizer first ran after this was saved
            group.pop("step", None)
        update_in_place(group, copy.deepcopy(kept))
