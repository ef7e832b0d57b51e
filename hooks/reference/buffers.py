"""Build TE's quantized tensors, and fill their buffers."""

import functools
import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

Tile = tuple[int, int]


def construct(
    quantizer: Any, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device, **parts: Any
) -> Any:
    """An instance of TE's class `name`, or of its bare storage class if the quantizer is internal."""
    family: type = type(quantizer)
    kind, accepted = _class(family, name, bool(quantizer.internal))
    parts.update(quantizer=quantizer, with_gemm_swizzled_scales=False, fake_dtype=dtype)
    if not quantizer.internal:
        parts.update(shape=tuple(shape), dtype=dtype, device=device)
    return kind(**{key: value for key, value in parts.items() if key in accepted})


@functools.cache
def _class(quantizer: type, name: str, internal: bool) -> tuple[Any, frozenset[str]]:
    """The class, and the arguments that it takes in this release."""
    modules = (sys.modules.get(base.__module__) for base in quantizer.__mro__)
    kind = next(getattr(module, name) for module in modules if hasattr(module, name))
    if internal:
        kind = kind.__bases__[0]
    constructors = [vars(base)["__new__"] for base in kind.__mro__ if "__new__" in vars(base)]
    written = [new.__func__ for new in constructors if isinstance(new, staticmethod)]
    return kind, frozenset(key for new in written for key in inspect.signature(new).parameters)


def zeros(
    wanted: bool, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor | None:
    return torch.zeros(tuple(shape), dtype=dtype, device=device) if wanted else None


def store(tensor: Any, name: str, new: torch.Tensor | None) -> None:
    """Write one buffer in place, unseen by autograd's version counter."""
    old = getattr(tensor, name)
    if new is None or old is None:
        setattr(tensor, name, None if new is None else new.clone(memory_format=torch.contiguous_format))
    else:
        old.data.copy_(new.reshape(old.shape))


def require(data: torch.Tensor | None, columnwise: bool) -> torch.Tensor:
    if data is None:
        raise RuntimeError(f"the quantized tensor lacks its {'column' if columnwise else 'row'}-wise data")
    return data


def side(columnwise: bool) -> str:
    return "columnwise" if columnwise else "rowwise"


def store_side(tensor: Any, columnwise: bool, data: torch.Tensor | None, scales: torch.Tensor | None) -> None:
    store(tensor, f"_{side(columnwise)}_data", data)
    store(tensor, f"_{side(columnwise)}_scale_inv", scales)


def read_side(tensor: Any, columnwise: bool | None) -> tuple[bool, torch.Tensor, torch.Tensor]:
    """Which copy of a block-scaled tensor is read, its data and its scales."""
    if columnwise is None:
        columnwise = tensor._rowwise_data is None
    data = require(getattr(tensor, f"_{side(columnwise)}_data"), columnwise)
    return columnwise, data, getattr(tensor, f"_{side(columnwise)}_scale_inv")


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def padded(matrix: torch.Tensor, multiples: Tile) -> torch.Tensor:
    return F.pad(matrix, (0, -matrix.shape[1] % multiples[1], 0, -matrix.shape[0] % multiples[0]))


def tile_max(magnitudes: torch.Tensor, tile: Tile) -> torch.Tensor:
    """One value for each tile. Tiles at the edges may be partial."""
    whole = padded(magnitudes, tile)
    return whole.reshape(whole.shape[0] // tile[0], tile[0], whole.shape[1] // tile[1], tile[1]).amax((1, 3))


def spread(grid: torch.Tensor, tile: Tile, like: torch.Tensor) -> torch.Tensor:
    """One value for each element of the matrix `like`, from one for each tile. Padding is dropped."""
    height, width = like.shape
    grid = grid[: -(-height // tile[0]), : -(-width // tile[1])]
    whole = grid[:, None, :, None].expand(-1, tile[0], -1, tile[1]).flatten(2).flatten(0, 1)
    return whole[:height, :width]
