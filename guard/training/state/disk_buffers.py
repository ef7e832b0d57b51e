"""Copies of tensors in a file that has no name, for when host memory has no room for them."""

import mmap
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch

from fp8guard.training.state.host_buffers import HostBuffers


class DiskBuffers(HostBuffers):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._mapped: dict[str, torch.Tensor] = {}

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return self._mapped

    def fill(self, sources: Mapping[str, torch.Tensor], *, staged: bool = False) -> None:
        """Raises OSError if the disk has no room either."""
        if _forms(sources) != _forms(self._mapped):
            self._mapped = self._map(sources)
        for name, source in sources.items():
            self._mapped[name].copy_(source.detach())

    def _map(self, sources: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        offsets, size = {}, 0
        for name, source in sources.items():
            offsets[name], size = size, size + (source.nbytes // 64 + 1) * 64
        with tempfile.TemporaryFile(dir=self._folder) as file, torch.inference_mode(False):
            # A write to a mapped file that outgrows its disk would end the process.
            os.posix_fallocate(file.fileno(), 0, size)
            block = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
            return {
                name: block[offsets[name] :][: source.nbytes].view(source.dtype).view(source.shape)
                for name, source in sources.items()
            }


def _forms(tensors: Mapping[str, torch.Tensor]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
