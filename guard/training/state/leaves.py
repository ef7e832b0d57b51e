"""One value of a nested state: how it is set apart for copying, and how it is put back."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from fp8guard.hooks.storage import flat, plain_parts

Leaf = dict[str, Any]


def lift(name: str, value: Any, tensors: dict[str, torch.Tensor]) -> Leaf:
    """A tensor goes into `tensors`, and leaves its name behind. Anything else is copied."""
    if not isinstance(value, torch.Tensor):
        return {"value": copy.deepcopy(value)}
    tensors[name] = value
    return {"tensor": name, "on_host": value.is_cpu}


def is_lifted(node: Any) -> bool:
    if not isinstance(node, dict):
        return False
    if node.keys() == {"value"}:
        return pytree.tree_structure(node["value"]).is_leaf()  # tree_is_leaf needs torch 2.8
    return node.keys() == {"tensor", "on_host"} and isinstance(node["tensor"], str)


def overwrite(tensor: torch.Tensor, name: str, saved: Mapping[str, torch.Tensor]) -> bool:
    """False, with nothing written, if what was saved has another shape or type."""
    parts = flat({name: tensor})
    if any(
        n not in saved or (saved[n].shape, saved[n].dtype) != (p.shape, p.dtype) for n, p in parts.items()
    ):
        return False
    for part_name, part in parts.items():
        # An expanded view cannot be written, and holds nothing that training could have changed.
        if part.is_contiguous() or 0 not in part.stride():
            part.copy_(saved[part_name])
    return True


def revive(
    leaf: Leaf, saved: Mapping[str, torch.Tensor], current: Any, like: torch.Tensor, *, moment: bool = False
) -> Any:
    """Fill `current` if it fits, or else make a tensor on the device of `like`.

    A `moment` is made as an optimizer would make it: sharded and strided like its parameter.
    """
    if "value" in leaf:
        return copy.deepcopy(leaf["value"])
    name = leaf["tensor"]
    if isinstance(current, torch.Tensor) and overwrite(current, name, saved):
        return current
    if moment and saved[name].dim() and plain_parts(like).keys() == {""}:
        made = torch.zeros_like(like, dtype=saved[name].dtype)
        on_device = made.is_cpu == leaf["on_host"] or hasattr(like, "to_local")
        if on_device and overwrite(made, name, saved):
            return made
    return saved[name].to("cpu" if leaf["on_host"] else like.device, copy=True)
