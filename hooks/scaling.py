"""Recipes that derive each scale from the tensor being cast: which elements share one, and its value."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from fp8guard.hooks.formats import E2M1, E4M3, Format
from fp8guard.hooks.protocol import Array

Tile = tuple[int, int]
"""The rows and columns that share a scale. 0 stands for all of them."""
TENSOR, ROW, COLUMN = (0, 0), (1, 0), (0, 1)
_FP32 = np.finfo(np.float32)


@dataclass(frozen=True)
class Scaling:
    format: Format
    tile: Tile = TENSOR
    power_of_two: bool = False
    floor: float = 0.0  # the least amax that a scale is made for
    finite: bool = True  # whether a zero or infinite amax gets a usable scale, as in TE
    stochastic: bool = False
    reach: float | None = None  # the most that a block's peak is scaled to, if not the format's largest value

    def scales(self, peaks: Array, amax: float) -> Array:
        """The factor for blocks with these greatest magnitudes, in a tensor whose greatest is `amax`."""
        if self.format is not E2M1:
            return self._fit(peaks, self.reach or self.format.largest)
        # NVFP4 stores its block scales in E4M3, relative to one scale for the tensor.
        overall = self._fit(np.array([amax], np.float32), E2M1.largest * E4M3.largest)
        stored = E4M3.round(peaks * (overall * np.float32(1 / E2M1.largest)))
        # A block whose stored scale is zero is lost whole, as if it had been scaled down to nothing.
        return np.where(stored > 0, 1 / (stored * (1 / overall)), _FP32.tiny)

    def breaks(self, least: float, amax: float) -> bool:
        """Whether a scale or its inverse is not finite, when the blocks' peaks span `least` to `amax`."""
        if self.finite:
            return self.format is E2M1 and amax == np.inf  # NVFP4 stores the amax itself
        scales = self.scales(np.array([least, amax], np.float32), amax)
        return not (np.isfinite(scales) & (scales > 0)).all()

    def _fit(self, peaks: Array, largest: float) -> Array:
        peaks = np.maximum(peaks, np.float32(self.floor))
        scales: Array = np.float32(largest) / peaks
        if self.finite:
            scales = np.where((peaks == 0) | np.isinf(peaks), np.float32(1), np.minimum(scales, _FP32.max))
        if self.power_of_two:
            binades = (scales.view(np.int32) & 0x7F800000).view(np.float32)
            scales = np.where(np.isnan(scales), scales, binades)
        return scales


MXFP8 = Scaling(E4M3, (1, 32), power_of_two=True)
NVFP4 = (Scaling(E2M1, (1, 16)), Scaling(E2M1, (16, 16)), Scaling(E2M1, (1, 16), stochastic=True))
"""Of the input, the weight and the gradient."""


def fitted(tile: Tile, shape: torch.Size) -> Tile:
    """The tile's real size in a tensor of this shape, whose leading dimensions count as rows."""
    rows, columns = shape[:-1].numel(), shape[-1]
    return min(tile[0] or rows, rows), min(tile[1] or columns, columns)


def tile_peaks(tensor: torch.Tensor, tile: Tile) -> torch.Tensor:
    """The greatest magnitude in each of the `fitted` tiles."""
    (height, width), matrix = tile, tensor.reshape(-1, tensor.shape[-1])
    spare = (0, -matrix.shape[1] % width, 0, -matrix.shape[0] % height)
    if any(spare):
        matrix = F.pad(matrix, spare)
    tiles = matrix.reshape(-1, height, matrix.shape[1] // width, width)
    return torch.maximum(tiles.amax((1, 3)), tiles.amin((1, 3)).neg_())  # abs() would copy the tensor


@functools.lru_cache(maxsize=256)
def tiles_of(elements: torch.Tensor, columns: int, tile: Tile) -> torch.Tensor:
    """The index into `tile_peaks` for each of these flat indices, which must be a cached tensor."""
    height, width = tile
    return elements // (columns * height) * -(-columns // width) + elements % columns // width
