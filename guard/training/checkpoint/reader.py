"""Read a checkpoint tensor by tensor, so that loading needs no room for a second copy of the state."""

import enum
import io
import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from fp8guard.errors import GuardError
from fp8guard.training.checkpoint import folder, index
from fp8guard.training.checkpoint.job import describe_failure
from fp8guard.training.checkpoint.sharding import Place, name_of
from fp8guard.training.checkpoint.writer import VALUES


def _enum_member(kind: Any, name: str) -> enum.Enum:
    if not isinstance(kind, enum.EnumMeta) or name not in kind.__members__:
        raise folder.Damaged(f".metadata asks for the attribute {name!r}, which no checkpoint index holds")
    return kind.__members__[name]


class _IndexUnpickler(pickle.Unpickler):
    """torch keeps its index of a checkpoint as a pickle. Accept only the records that belong there."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):  # how early Python 3.11 pickles a member of an enum
            return _enum_member
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return getattr(torch, name)
        if module == "torch.distributed.checkpoint.metadata" and name.isidentifier():
            found = super().find_class(module, name)
            if isinstance(found, type) and found.__module__ == module:
                return found
        elif f"{module}.{name}" in (
            "torch.distributed.checkpoint.filesystem._StorageInfo",
            "torch.serialization._get_layout",
        ):
            return super().find_class(module, name)
        raise folder.Damaged(f".metadata refers to {module}.{name}, which no checkpoint index holds")


class Stored:
    """One checkpoint whose files have been verified."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = folder.read_manifest(path)
        self.world_size: int = self.manifest["world_size"]
        if index.NAME in self.manifest["files"]:
            self._index = index.Index.read(path)
        else:  # saved by an earlier release
            metadata = _IndexUnpickler(io.BytesIO((path / ".metadata").read_bytes())).load()
            self._index = index.Index.from_torch(metadata.state_dict_metadata, metadata.storage_data.items())
        self._storage = FileSystemReader(path)
        self.variants: dict[str, list[str]] = {}
        """The keys of each name: several where the ranks held different tensors under it."""
        for key in self._index.tensors:
            self.variants.setdefault(name_of(key), []).append(key)
        del self.variants[name_of(VALUES.format(0))]

    def shape(self, key: str) -> tuple[int, ...]:
        return self._index.shape(key)

    def dtype(self, key: str) -> torch.dtype:
        return self._index.dtype(key)

    def _reads(self, key: str, place: Place) -> tuple[list[Any], Metadata]:
        """Also torch's index of the chunks that they need."""
        chunks = [] if 0 in place.sizes else self._index.chunks(key, place)
        saved = [ChunkStorageMetadata(each.offsets, each.sizes) for each in chunks]
        tensor = TensorStorageMetadata(TensorProperties(self.dtype(key)), torch.Size(place.whole), saved)
        wanted = ChunkStorageMetadata(torch.Size(place.offsets), torch.Size(place.sizes))
        storage = {MetadataIndex(key, c.offsets): _StorageInfo(c.file, c.start, c.length) for c in chunks}
        reads = create_read_items_for_chunk_list(key, tensor, [wanted])
        return reads, Metadata({key: tensor}, storage_data=storage)

    def covers(self, key: str, place: Place) -> bool:
        found = sum(each.lengths.numel() for each in self._reads(key, place)[0])
        return bool(found == torch.Size(place.sizes).numel())

    def read(self, key: str, place: Place | None = None) -> torch.Tensor:
        place = place or Place.entire(self.shape(key))
        tensor = torch.empty(place.sizes, dtype=self.dtype(key), device="cpu")
        reads, metadata = self._reads(key, place)
        self._storage.set_up_storage_reader(metadata, is_coordinator=False)
        try:
            self._storage.read_data(LoadPlan(reads), _Into(tensor)).wait()
        except (OSError, RuntimeError) as error:
            raise GuardError(f"Cannot read {key} from {self.path}: {describe_failure(error)}.") from error
        return tensor

    def values(self, rank: int) -> dict[str, Any]:
        """All that is no tensor, as this rank saved it."""
        data = io.BytesIO(self.read(VALUES.format(rank)).numpy().tobytes())
        values: dict[str, Any] = torch.load(data, map_location="cpu", weights_only=True)
        return values


class _Into(DefaultLoadPlanner):
    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__()
        self._tensor = tensor

    def lookup_tensor(self, index: Any) -> torch.Tensor:
        return self._tensor
