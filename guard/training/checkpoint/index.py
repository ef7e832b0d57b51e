"""Where each chunk of each tensor lies, in a form that a rank can read without the other ranks' chunks.

torch's own index has several Python objects for every chunk, which under FSDP2 on a thousand ranks comes to
gigabytes. Here the chunks of a tensor are one compressed table, unpacked only while that tensor is read.
"""

import base64
import json
import os
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fp8guard.training.checkpoint.sharding import Place

NAME = "chunks.json"


class Chunk(NamedTuple):
    offsets: torch.Size
    sizes: torch.Size
    file: str
    start: int  # in the file
    length: int


class _Tensor(NamedTuple):
    shape: list[int]
    dtype: str
    chunks: str  # a column for each, less the one before, so that even shards compress to almost nothing


@dataclass(frozen=True)
class Index:
    files: list[str]
    tensors: dict[str, _Tensor]

    @classmethod
    def from_torch(cls, tensors: Mapping[str, Any], storage: Iterable[tuple[Any, Any]]) -> "Index":
        """From torch's record of each tensor, and of where each chunk is stored."""
        places = {(at.fqn, at.offset): place for at, place in storage}
        files: dict[str, int] = {}
        packed = {}
        for key, tensor in tensors.items():
            rows = []
            for chunk in tensor.chunks:
                place = places[key, chunk.offsets]
                file = files.setdefault(place.relative_path, len(files))
                rows.append((*chunk.offsets, *chunk.sizes, file, place.offset, place.length))
            steps = np.diff(np.array(rows, "<i8").T, prepend=0).astype("<i8")
            chunks = base64.b64encode(zlib.compress(steps.tobytes())).decode()
            packed[key] = _Tensor(
                list(tensor.size), str(tensor.properties.dtype).removeprefix("torch."), chunks
            )
        return cls(list(files), packed)

    @classmethod
    def read(cls, checkpoint: Path) -> "Index":
        content = json.loads((checkpoint / NAME).read_bytes())
        return cls(content["files"], {key: _Tensor(*each) for key, each in content["tensors"].items()})

    def write(self, checkpoint: Path) -> None:
        with (checkpoint / NAME).open("w") as file:
            json.dump({"files": self.files, "tensors": self.tensors}, file)
            file.flush()
            os.fsync(file.fileno())

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self.tensors[key].shape)

    def dtype(self, key: str) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.tensors[key].dtype)
        return dtype

    def chunks(self, key: str, place: Place) -> list[Chunk]:
        """Those that overlap the place."""
        dims = len(place.sizes)
        steps = np.frombuffer(zlib.decompress(base64.b64decode(self.tensors[key].chunks)), "<i8")
        rows = steps.reshape(2 * dims + 3, -1).cumsum(1).T
        starts, ends = rows[:, :dims], rows[:, :dims] + rows[:, dims:-3]
        overlap = (starts < np.add(place.offsets, place.sizes)) & (ends > np.array(place.offsets))
        return [
            Chunk(torch.Size(row[:dims]), torch.Size(row[dims:-3]), self.files[row[-3]], *row[-2:])
            for row in rows[overlap.all(1)].tolist()
        ]
