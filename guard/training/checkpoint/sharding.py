"""Where each rank's tensors lie in the whole, and which of them are copies of one another.

torch.distributed.checkpoint takes plain tensors of one name for replicas and keeps one. Tensor-parallel
shards, local experts and colliding stage names are not, so here only equal content counts as a replica.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from fp8guard.hooks.storage import plain_parts

_VARIANT = re.compile(r"@rank\d+$")
DIGEST_BYTES = 16


class Place(NamedTuple):
    whole: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    mesh: bytes = b""  # a digest of the ranks that hold the other shards

    @classmethod
    def entire(cls, shape: Sequence[int]) -> "Place":
        return cls(tuple(shape), (0,) * len(shape), tuple(shape))

    @property
    def is_written(self) -> bool:
        """An empty shard is not, since it would hide its neighbour's offset."""
        return 0 not in self.sizes or 0 in self.whole


class Piece(NamedTuple):
    place: Place
    dtype: torch.dtype
    digest: bytes


def shard_places(tensors: Mapping[str, torch.Tensor]) -> dict[str, Place]:
    """The place of each plain part that is a shard of a DTensor."""
    found, meshes = {}, dict[int, bytes]()
    for name, tensor in tensors.items():
        if hasattr(tensor, "__create_chunk_list__") and hasattr(tensor, "device_mesh"):
            (chunk,) = tensor.__create_chunk_list__()
            if (mesh := meshes.get(id(tensor.device_mesh))) is None:
                mesh = meshes[id(tensor.device_mesh)] = digest(tensor.device_mesh.mesh)
            place = Place(tuple(tensor.shape), tuple(chunk.offsets), tuple(chunk.sizes), mesh)
            for suffix, part in plain_parts(tensor).items():
                if part.shape == place.sizes or not (suffix or part.numel()):
                    found[name + suffix] = place
    return found


def digest(tensor: torch.Tensor) -> bytes:
    if not tensor.numel():
        return bytes(DIGEST_BYTES)
    content = tensor.cpu().contiguous().as_strided([tensor.numel()], [1])
    return hashlib.sha256(content.view(torch.uint8).numpy().data).digest()[:DIGEST_BYTES]


def name_of(key: str) -> str:
    return _VARIANT.sub("", key)


def keys(inventories: Sequence[Mapping[str, Piece]]) -> list[dict[str, str]]:
    """Each rank's key in the checkpoint for each name. Ranks share one only if they hold the same whole."""
    holders: dict[str, dict[int, Piece]] = {}
    for rank, inventory in enumerate(inventories):
        for name, piece in inventory.items():
            holders.setdefault(name, {})[rank] = piece
    found: list[dict[str, str]] = [{} for _ in inventories]
    for name, pieces in holders.items():
        variants = _variants(pieces)
        for ranks in variants:
            key = name if len(variants) == 1 else f"{name}@rank{min(ranks)}"
            for rank in ranks:
                found[rank][name] = key
    return found


def _variants(pieces: Mapping[int, Piece]) -> list[list[int]]:
    """Group the ranks by the whole tensor that each holds, or holds a shard of."""
    meshes: dict[object, list[int]] = {}
    for rank, piece in pieces.items():
        meshes.setdefault(piece.place.mesh or rank, []).append(rank)
    variants: dict[object, list[int]] = {}

    def content(ranks: Sequence[int]) -> frozenset[tuple[object, ...]]:
        return frozenset((pieces[r].place[:3], pieces[r].dtype, pieces[r].digest) for r in ranks)

    for ranks in meshes.values():
        chunks = content(ranks)
        consistent = len(chunks) == len({chunk[0] for chunk in chunks})  # not so for partial sums
        for group in [ranks] if consistent else [[rank] for rank in ranks]:
            variants.setdefault(content(group), []).extend(group)
    return list(variants.values())
