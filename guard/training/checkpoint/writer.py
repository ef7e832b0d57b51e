"""Write one checkpoint through torch.distributed.checkpoint's planner and file writer."""

import io
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.planner import SavePlan, WriteItem

from fp8guard.errors import GuardError
from fp8guard.training.checkpoint import folder, index, sharding
from fp8guard.training.checkpoint.job import Stages
from fp8guard.training.checkpoint.planning import WritePlanner, write_item
from fp8guard.training.checkpoint.sharding import Place

VALUES = "values@rank{}"
# The file writer holds a host copy of all that goes into one file.
_FILE_BYTES = 1 << 30

Item = tuple[WriteItem, torch.Tensor]


@dataclass
class Contents:
    """What one rank puts into a checkpoint."""

    tensors: Mapping[str, torch.Tensor]  # plain ones
    places: Mapping[str, Place]  # of those that are shards
    values: dict[str, Any]  # plain data
    facts: dict[str, Any]  # for the manifest


class _Writer(FileSystemWriter):
    def storage_meta(self) -> None:
        """It would record the draft's absolute path."""


class _Source(DefaultSavePlanner):
    def __init__(self, items: list[Item]) -> None:
        super().__init__()
        self._tensors = {item.index: tensor for item, tensor in items}

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        return self._tensors[write_item.index]


def _files(items: list[Item]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    size = 0
    for item in items:
        if batch and size + item[1].nbytes > _FILE_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += item[1].nbytes
    yield batch


def write(draft: Path, contents: Contents, planner: WritePlanner, rank: int, size: int) -> Stages:
    """Fill `draft`. Each `yield` posts messages to other ranks, and receives those for this one.

    So the caller alone communicates, and can do so from another thread than the one that writes.
    """
    tensors, places = contents.tensors, contents.places
    layout = {n: (places.get(n) or Place.entire(t.shape), t.dtype) for n, t in tensors.items()}
    digests = [sharding.digest(t) if size > 1 else bytes(sharding.DIGEST_BYTES) for t in tensors.values()]
    share = yield from planner.plan(layout, digests, rank)

    buffer = io.BytesIO()
    torch.save({**contents.values, "keys": share.renamed}, buffer)
    values = torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)
    own = (name for name, writes in zip(layout, share.writes, strict=True) if writes)
    items = [(write_item(share.renamed.get(name, name), *layout[name]), tensors[name]) for name in own]
    items.append((write_item(VALUES.format(rank), Place.entire(values.shape), values.dtype), values))
    # With no copying ahead, this thread makes no CUDA stream of its own.
    storage = _Writer(draft, per_thread_copy_ahead=0)
    draft.mkdir(parents=True, exist_ok=True)
    results = []
    for number, batch in enumerate(_files(items)):
        before = [SavePlan([])] * (number * size + rank)  # the writer names files by their plan's position
        plan = storage.prepare_global_plan([*before, SavePlan([item for item, _ in batch])])[-1]
        results += storage.write_data(plan, _Source(batch)).wait()
    files = {
        name: folder.fingerprint(draft / name) for name in {r.storage_data.relative_path for r in results}
    }
    reports = yield {0: pickle.dumps((items[-1][0], results, files))}

    if rank == 0:
        _complete(draft, storage, planner, [pickle.loads(each) for each in reports.values()], contents.facts)


def _complete(
    draft: Path, storage: _Writer, planner: WritePlanner, reports: list[Any], facts: Mapping[str, Any]
) -> None:
    values, results, files_by_rank = map(list, zip(*reports, strict=True))
    files = {name: mark for each in files_by_rank for name, mark in each.items()}
    if not all((draft / name).exists() for name in files):
        raise GuardError("rank 0 cannot see the other ranks' files. Put run_dir on a shared file system")
    metadata = planner.index(values)
    storage.finish(metadata, results)
    places = ((each.index, each.storage_data) for own in results for each in own)
    index.Index.from_torch(metadata.state_dict_metadata, places).write(draft)
    files |= {name: folder.fingerprint(draft / name) for name in (".metadata", index.NAME)}
    folder.write_manifest(draft, {**facts, "world_size": len(reports), "files": dict(sorted(files.items()))})
