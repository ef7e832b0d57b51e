"""Turn state into data that `torch.load(weights_only=True)` accepts, and back."""

import collections
import enum
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

_TAG = "__fp8guard__"
_AS_IS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)
_MAPPINGS = {"counter": collections.Counter, "ordered": collections.OrderedDict}
_COLLECTIONS: dict[str, Any] = {"set": set, "frozenset": frozenset, "bytes": bytes, "bytearray": bytearray}


def encode(value: Any, left_out: Callable[[str], None], path: str = "") -> Any:
    """What only pickle could hold is reported to `left_out`, and `decode` takes it from the live object."""

    def inner(item: Any, key: Any) -> Any:
        return encode(item, left_out, f"{path}[{key!r}]" if path else str(key))

    if type(value) in _AS_IS:
        return value
    if isinstance(value, torch.Tensor):
        copied = value.detach().to("cpu", copy=True)
        return _tagged("cuda", copied) if value.is_cuda else copied
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        return _tagged("numpy", value.tolist(), value.dtype.str, value.shape, isinstance(value, np.generic))
    if isinstance(value, Mapping) and all(_is_key(key) for key in value):
        items = {_key(key): inner(item, key) for key, item in value.items()}
        kind = next((name for name, kind in _MAPPINGS.items() if isinstance(value, kind)), None)
        return items if kind is None else _tagged(kind, items)
    if type(value) in (list, tuple):
        if all(type(item) in _AS_IS for item in value):
            return value[:]
        return type(value)(inner(item, index) for index, item in enumerate(value))
    if isinstance(value, tuple):
        return _tagged("namedtuple", inner(list(value), "fields"))
    if isinstance(value, collections.deque):
        return _tagged("deque", inner(list(value), "items"), value.maxlen)
    if type(value) in _COLLECTIONS.values():
        return _tagged(type(value).__name__, inner(list(value), "items"))
    if isinstance(value, enum.Enum):
        return _tagged("enum", value.name)
    if not callable(value):  # code comes from the script, not from a checkpoint
        left_out(f"{path}, a {type(value).__name__}")
    return _tagged("left_out")


def _tagged(*parts: Any) -> dict[str, Any]:
    return {_TAG: parts}


def _key(key: Any) -> Any:
    return key.item() if isinstance(key, np.generic) else key


def _is_key(key: Any) -> bool:
    return all(map(_is_key, key)) if type(key) is tuple else type(_key(key)) in _AS_IS


def decode(data: Any, live: Any = None) -> Any:
    """`live` is the same structure as the running process has it."""
    if type(data) in (list, tuple):
        return type(data)(decode(item, _child(live, index)) for index, item in enumerate(data))
    if isinstance(data, torch.Tensor) and isinstance(live, torch.Tensor):
        return data.to(live.device)
    if not isinstance(data, Mapping):
        return data
    if _TAG not in data:
        return {key: decode(item, _child(live, key)) for key, item in data.items()}
    kind, *parts = data[_TAG]
    if kind == "left_out":
        return live
    content = decode(parts[0], live)
    if kind == "cuda":
        return content.cuda() if live is None and torch.cuda.is_initialized() else content
    if kind == "numpy":
        array = np.array(content, parts[1]).reshape(parts[2])
        return array[()] if parts[3] else array
    if kind == "namedtuple":
        return live._make(content) if hasattr(live, "_make") else tuple(content)
    if kind == "deque":
        return collections.deque(content, parts[1])
    if kind == "enum":
        return type(live)[content] if isinstance(live, enum.Enum) else content
    return (_MAPPINGS | _COLLECTIONS)[kind](content)


def _child(live: Any, key: Any) -> Any:
    if isinstance(live, Mapping):
        return live.get(key)
    return live[key] if isinstance(live, list | tuple) and isinstance(key, int) and key < len(live) else None
