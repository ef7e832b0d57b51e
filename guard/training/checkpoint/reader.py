"""Read a checkpoint tensor by tensor, so that loading needs no room for a second copy of the state."""

import enum
import io
import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from fp8guard.errors import GuardError
from fp8guard.training.checkpoint import folder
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
        metadata = _IndexUnpickler(io.BytesIO((path / ".metadata").read_bytes())).load()
        self._index = metadata.state_dict_metadata
        self._storage = FileSystemReader(path)
        self._storage.set_up_storage_reader(metadata, is_coordinator=False)
        self.variants: dict[str, list[str]] = {}
        """The keys of each name: several where the ranks held different tensors under it."""
        for key in self._index:
            self.variants.setdefault(name_of(key), []).append(key)
        del self.variants[name_of(VALUES.format(0))]

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self._index[key].size)

    def dtype(self, key: str) -> Any:
        return self._index[key].properties.dtype

    def _reads(self, key: str, place: Place) -> list[Any]:
        chunk = ChunkStorageMetadata(torch.Size(place.offsets), torch.Size(place.sizes))
        return [] if 0 in place.sizes else create_read_items_for_chunk_list(key, self._index[key], [chunk])

    def covers(self, key: str, place: Place) -> bool:
        return bool(
            sum(r.lengths.numel() for r in self._reads(key, place)) == torch.Size(place.sizes).numel()
        )

    def read(self, key: str, place: Place | None = None) -> torch.Tensor:
        place = place or Place.entire(self.shape(key))
        tensor = torch.empty(place.sizes, dtype=self.dtype(key), device="cpu")
        try:
            self._storage.read_data(LoadPlan(self._reads(key, place)), _Into(tensor)).wait()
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
