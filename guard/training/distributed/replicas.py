"""Which ranks hold copies of the same weights. Worked out once, at attach.

No framework says this in one way for data, tensor, pipeline and expert parallelism. But copies have the
same name, the same place in a sharded tensor and the same values, and nothing else has.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from fp8guard.hooks.names import named_modules
from fp8guard.hooks.storage import plain_parts
from fp8guard.training.distributed.comm import Ranks

Keys = npt.NDArray[np.int64]
_SAMPLE = 256


def digest(value: object) -> int:
    """The same on every rank, and exact in a float64."""
    data = value if isinstance(value, bytes) else repr(value).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=6).digest(), "big")


def sampled_digest(parameter: torch.Tensor) -> int | None:
    """None for a constant, such as a fresh bias, which would be equal on any two ranks."""
    part = next(iter(plain_parts(parameter).values()))
    if part.is_meta or not part.numel():
        return None
    # A copy, since FSDP could not free memory that NumPy has seen.
    sample = (
        part.reshape(-1)[:: max(1, part.numel() // _SAMPLE - 1)].to("cpu", torch.float32, copy=True).numpy()
    )
    return None if (sample == sample[0]).all() else digest(sample.tobytes())


def _tensor_parallel_group(module: Any) -> Any:
    group = getattr(module, "tp_group", None)
    split = isinstance(group, dist.ProcessGroup) and getattr(module, "parallel_mode", "") is not None
    return group if split and dist.get_world_size(group) > 1 else None


def _place(module: torch.nn.Module, parameter: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Which shard of a tensor this is, and the ranks that hold the whole."""
    if (mesh := getattr(parameter, "device_mesh", None)) is not None:
        ways = zip(mesh.get_coordinate() or (), parameter.placements, strict=False)
        return tuple(at for at, way in ways if not way.is_replicate()), tuple(mesh.mesh.flatten().tolist())
    if getattr(parameter, "tensor_model_parallel", False) and (group := _tensor_parallel_group(module)):
        return (dist.get_rank(group),), tuple(dist.get_process_group_ranks(group))
    return (), ()


@dataclass(frozen=True)
class _Holding:
    """One rank's weights."""

    keys: Keys  # equal for copies
    links: Keys  # what only ranks that run the same part of the model have in common
    sharded: bool
    one_mesh: bool  # all that trains is a DTensor, on one mesh of all the ranks


def _owners(
    model: torch.nn.Module, parameters: Sequence[torch.Tensor]
) -> Iterator[tuple[torch.nn.Module, dict[str, torch.Tensor]]]:
    left = {id(parameter): parameter for parameter in parameters}
    for name, module in named_modules(model):
        own = module.named_parameters(name, recurse=False)
        yield module, {key: left.pop(id(parameter)) for key, parameter in own if id(parameter) in left}
    for index, parameter in enumerate(left.values()):  # only an optimizer holds these
        yield model, {f"#{index}": parameter}


def _describe(
    model: torch.nn.Module, parameters: Sequence[torch.Tensor], ranks: int
) -> tuple[_Holding, dict[int, bool]]:
    """Also, by id and in the order of the keys, whether a parameter's key rests on its values."""
    keys, links, telling, sharded = [], set(), {}, False
    for module, own in _owners(model, parameters):
        found = {
            name: (*_place(module, parameter), sampled_digest(parameter)) for name, parameter in own.items()
        }
        for name, (shard, holders, values) in found.items():
            # A constant bias belongs to whoever holds the weight beside it.
            beside = [v for s, _, v in found.values() if s == shard and v is not None]
            keys.append(digest((name, shard, values or beside)))
            telling[id(own[name])] = bool(beside)
            if values is not None:
                links.add(keys[-1])
            if holders:
                links.add(digest(holders))
            sharded |= bool(shard)
    meshes = {getattr(parameter, "device_mesh", None) for parameter in parameters if parameter.requires_grad}
    one_mesh = len(meshes) == 1 and all(mesh is not None and mesh.size() >= ranks for mesh in meshes)
    return _Holding(np.array(keys, np.int64), np.array(list(links), np.int64), sharded, one_mesh), telling


def _stage(holdings: Sequence[_Holding], rank: int) -> list[int]:
    """The ranks that share a weight or a mesh with `rank`, directly or through others."""
    stage = [rank]
    while True:
        known = np.unique(np.concatenate([holdings[member].links for member in stage]))
        linked = [r for r, each in enumerate(holdings) if r == rank or _among(each.links, known).any()]
        if linked == stage:
            return stage
        stage = linked


def _among(keys: Keys, ordered: Keys) -> npt.NDArray[np.bool_]:
    return np.asarray(np.searchsorted(ordered, keys, "left") < np.searchsorted(ordered, keys, "right"))


class Replicas:
    def __init__(self, model: torch.nn.Module, parameters: Sequence[torch.Tensor], ranks: Ranks) -> None:
        own, telling = _describe(model, parameters, ranks.size)
        holdings = ranks.all_gather_object(own)
        stage = _stage(holdings, ranks.rank)
        self.size = ranks.size
        self.stage = stage[0]  # orders the stages of a pipeline
        self.place = stage.index(ranks.rank) / len(stage)  # among the ranks that run the same layers
        self.kind = digest(own.keys.tobytes())  # equal on ranks that hold all the same weights
        self.sharded = any(each.sharded for each in holdings)
        self.one_mesh = all(each.one_mesh for each in holdings)
        self.replicated = not self.sharded and all(np.array_equal(e.keys, own.keys) for e in holdings)
        held = np.array([_among(own.keys, np.sort(each.keys)) for each in holdings])
        copies = np.where(list(telling.values()), held.sum(0), held[stage].sum(0))
        self._copies = dict(zip(telling, copies.tolist(), strict=True))

    def copies(self, parameter: torch.Tensor) -> int:
        """How many ranks hold this parameter, or this shard of it."""
        return int(self._copies.get(id(parameter), 1))
