"""The plain tensors behind a tensor subclass, which are what a bit-exact copy must read and write."""

from collections.abc import Mapping
from typing import Any

import torch

_TE_FORMATS = {"kFloat8E4M3": torch.float8_e4m3fn, "kFloat8E5M2": torch.float8_e5m2}


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, and any other tensor itself."""
    shard: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard


def dequantized(value: Any) -> Any:
    """The values of a quantized tensor, such as TE's, and anything else itself."""
    own = getattr(type(value), "dequantize", torch.Tensor.dequantize) is not torch.Tensor.dequantize
    return value.dequantize() if own else value


def plain_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """Map a suffix to each plain tensor inside: a DTensor's local shard, an FP8 weight's bytes and scale."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return {"": tensor.data}
    if hasattr(tensor, "to_local"):
        with torch.no_grad():
            return plain_parts(tensor.to_local())
    if "_precomputed_scale" in vars(
        tensor
    ):  # torchao's; the scale follows from the weight, and comes and goes
        return plain_parts(vars(tensor)["_tensor"])
    if hasattr(tensor, "dequantize") and type(tensor).dequantize is not torch.Tensor.dequantize:
        names = [name for name, value in vars(tensor).items() if isinstance(value, torch.Tensor)]
        names = [name for name in names if name.startswith("_") and name != "_high_precision_init_val"]
        if "_data" in names and "_transpose" in names:
            names.remove("_transpose")  # a cache, which may be stale, and comes and goes
        if names:
            return {f".{name}": getattr(tensor, name).data for name in names}
    if hasattr(tensor, "__tensor_flatten__"):
        inner = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
        return {
            f".{name}{suffix}": part
            for name, value in inner.items()
            for suffix, part in plain_parts(value).items()
        }
    return {"": tensor.data}


def refresh_caches(tensor: torch.Tensor) -> None:
    """Call after writing to the plain parts. TE keeps a transposed copy of a weight that is stored in FP8."""
    shard: Any = local(tensor)
    if getattr(shard, "_transpose", None) is not None:
        shard._create_transpose()


def assigned(current: Any, value: Any) -> Any:
    """`value`, written into `current` where that is a tensor which it fits, since a graph may hold that."""
    if isinstance(current, tuple) and isinstance(value, tuple) and len(current) == len(value):
        return tuple(map(assigned, current, value)) if any(map(torch.is_tensor, current)) else value
    if isinstance(current, torch.Tensor) and isinstance(value, torch.Tensor) and current.shape == value.shape:
        current.detach().copy_(value)
        return current
    return value


def update_in_place(target: dict[Any, Any], values: Mapping[Any, Any]) -> None:
    target.update({key: assigned(target.get(key), value) for key, value in values.items()})


def flat(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name + suffix: part for name, t in tensors.items() for suffix, part in plain_parts(t).items()}


def elements(tensor: torch.Tensor, at: torch.Tensor) -> torch.Tensor | None:
    """The FP32 values at these flat indices of the local shard. None for a format that is not known here."""
    shard: Any = local(tensor)
    parts = plain_parts(shard)
    if "" in parts:
        return _take(parts[""], at).float()
    if "._data" in parts and "._scale_inv" in parts:  # TE's, with one scale
        format = _TE_FORMATS[shard._fp8_dtype.name]
        return _take(parts["._data"], at).view(format).float() * parts["._scale_inv"]
    if ".codes" not in parts:
        return None
    # torchao's optimizer state, with one scale for each block.
    if parts[".codes"].numel() == shard.numel():
        codes = _take(parts[".codes"], at)
    else:
        pairs = _take(parts[".codes"], at // 2)
        codes = torch.where(at % 2 == 0, pairs >> 4, pairs & 15)
    values = parts[".qmap"][codes.long()] if ".qmap" in parts else codes.float()
    scaled: torch.Tensor = values * parts[".scale"][at // shard.block_size]
    return scaled


def _take(tensor: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
    if tensor.element_size() == 1:  # `take` has no kernel for FP8 types
        return torch.take(tensor.view(torch.uint8), at).view(tensor.dtype)
    return torch.take(tensor, at)
