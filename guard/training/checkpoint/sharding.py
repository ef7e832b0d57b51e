"""Where each rank's tensors lie in the whole, and which rank writes each.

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
_RECORD_BYTES = 1500  # that torch.save adds to each tensor


class Place(NamedTuple):
    whole: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    mesh: tuple[int, ...] = ()  # the ranks that hold the other shards

    @classmethod
    def entire(cls, shape: Sequence[int]) -> "Place":
        return cls(tuple(shape), (0,) * len(shape), tuple(shape))


class Piece(NamedTuple):
    place: Place
    dtype: torch.dtype
    digest: bytes


class Share(NamedTuple):
    """One rank's part in a save."""

    keys: dict[str, str]  # the key in the checkpoint of each of its tensors
    writes: list[str]


def shard_places(tensors: Mapping[str, torch.Tensor]) -> dict[str, Place]:
    """The place of each plain part that is a shard of a DTensor."""
    found = {}
    for name, tensor in tensors.items():
        if hasattr(tensor, "__create_chunk_list__") and hasattr(tensor, "device_mesh"):
            (chunk,) = tensor.__create_chunk_list__()
            mesh = tuple(tensor.device_mesh.mesh.flatten().tolist())
            place = Place(tuple(tensor.shape), tuple(chunk.offsets), tuple(chunk.sizes), mesh)
            for suffix, part in plain_parts(tensor).items():
                if part.shape == place.sizes or not (suffix or part.numel()):
                    found[name + suffix] = place
    return found


def describe(tensor: torch.Tensor, place: Place | None, *, compared: bool) -> Piece:
    digest = b""
    if compared and tensor.numel():
        content = tensor.cpu().contiguous().as_strided([tensor.numel()], [1])
        digest = hashlib.sha256(content.view(torch.uint8).numpy().data).digest()[:16]
    return Piece(place or Place.entire(tensor.shape), tensor.dtype, digest)


def name_of(key: str) -> str:
    return _VARIANT.sub("", key)


def divide(inventories: Sequence[Mapping[str, Piece]]) -> list[Share]:
    """Give each distinct piece one key and one writer, and spread replicas' writes over their holders."""
    holders: dict[str, dict[int, Piece]] = {}
    for rank, inventory in enumerate(inventories):
        for name, piece in inventory.items():
            holders.setdefault(name, {})[rank] = piece
    shares = [Share({}, []) for _ in inventories]
    loads = [0] * len(inventories)
    for name, pieces in holders.items():
        variants = _variants(pieces)
        for ranks in variants:
            key = name if len(variants) == 1 else f"{name}@rank{min(ranks)}"
            by_chunk: dict[tuple[tuple[int, ...], ...], list[int]] = {}
            for rank in ranks:
                shares[rank].keys[name] = key
                by_chunk.setdefault(pieces[rank].place[:3], []).append(rank)
            for (whole, _, sizes), candidates in by_chunk.items():
                if 0 not in sizes or 0 in whole:  # an empty shard would hide its neighbour's offset
                    writer = min(candidates, key=loads.__getitem__)
                    shares[writer].writes.append(name)
                    loads[writer] += _RECORD_BYTES + torch.Size(sizes).numel() * pieces[writer].dtype.itemsize
    return shares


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
