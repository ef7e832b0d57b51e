"""Decide which rank writes what. The first rank does so, with torch's planner, and keeps its plan.

A plan holds for as long as the tensors keep their shapes, and the same ones are equal between ranks. So after
the first save a rank sends only a digest of each tensor.
"""

import dataclasses
import pickle
from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch.distributed.checkpoint.default_planner import (  # type: ignore[attr-defined]
    create_default_global_save_plan,
    dedup_save_plans,
)
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from fp8guard.training.checkpoint import sharding
from fp8guard.training.checkpoint.job import Messages
from fp8guard.training.checkpoint.sharding import Piece, Place

Layout = dict[str, tuple[Place, torch.dtype]]


class Share(NamedTuple):
    """One rank's part in a save."""

    renamed: dict[str, str]  # the key in the checkpoint of each tensor that differs between ranks
    writes: bytes  # whether it writes each of its tensors, in order


def write_item(key: str, place: Place, dtype: torch.dtype) -> WriteItem:
    whole, offsets, sizes = map(torch.Size, place[:3])
    data = TensorWriteData(ChunkStorageMetadata(offsets, sizes), TensorProperties(dtype), whole)
    return WriteItem(MetadataIndex(key, offsets), WriteItemType.SHARD, tensor_data=data)


class WritePlanner:
    """One on each rank, for all the saves of a job."""

    def __init__(self) -> None:
        self._sent: Layout | None = None  # which the first rank is known to have
        self._whole = _WholePlan()

    def plan(self, layout: Layout, digests: list[bytes], rank: int) -> Generator[Messages, Messages, Share]:
        known, self._sent = list(layout.items()) == list((self._sent or {}).items()) and bool(layout), None
        letters = yield {0: pickle.dumps((None if known else pickle.dumps(layout), b"".join(digests)))}
        answers = self._whole.update([pickle.loads(each) for each in letters.values()]) if rank == 0 else []
        share: Share = pickle.loads((yield dict(enumerate(answers)))[0])
        self._sent = layout
        return share

    def index(self, more: list[WriteItem]) -> Metadata:
        """On the first rank: torch's index of the planned tensors, and of these."""
        added = create_default_global_save_plan([SavePlan(more)])[1]
        planned = self._whole.index.state_dict_metadata
        return dataclasses.replace(added, state_dict_metadata=planned | added.state_dict_metadata)


class _WholePlan:
    def __init__(self) -> None:
        self._layouts: dict[int, bytes] = {}  # pickled, which takes a tenth of the memory
        self._cells: npt.NDArray[np.int64] | None = None  # equal for pieces of one name and place
        self._copies: npt.NDArray[np.intp] | None = None  # for each piece, the first that it equals
        self._shares: list[bytes] = []
        self.index = Metadata({})

    def update(self, letters: Sequence[tuple[bytes | None, bytes]]) -> list[bytes]:
        """From each rank's layout, if new, and its digests. Returns their pickled shares."""
        for rank, (layout, _) in enumerate(letters):
            if layout is not None:
                self._layouts[rank], self._cells, self._copies = layout, None, None
        if self._cells is None:
            cells: dict[object, int] = {}
            pieces = (each for rank in range(len(letters)) for each in self._layout(rank).items())
            numbers = [cells.setdefault((name, place[:3]), len(cells)) for name, (place, _) in pieces]
            self._cells = np.array(numbers, np.int64)
        digests = np.frombuffer(b"".join(digests for _, digests in letters), np.int64).reshape(-1, 2)
        rows = np.column_stack([self._cells, digests]).view("V24").ravel()
        _, first, kinds = np.unique(rows, return_index=True, return_inverse=True)
        if self._copies is None or not np.array_equal(first[kinds], self._copies):
            self._divide([digests for _, digests in letters])
            self._copies = first[kinds]
        return self._shares

    def _layout(self, rank: int) -> Layout:
        layout: Layout = pickle.loads(self._layouts[rank])
        return layout

    def _divide(self, digests: Sequence[bytes]) -> None:
        size = sharding.DIGEST_BYTES
        inventories = [
            {n: Piece(*form, own[size * i : size * (i + 1)]) for i, (n, form) in enumerate(layout.items())}
            for layout, own in zip(map(self._layout, range(len(digests))), digests, strict=True)
        ]
        keys = sharding.keys(inventories)
        offered = [
            [write_item(own[n], p.place, p.dtype) for n, p in pieces.items() if p.place.is_written]
            for pieces, own in zip(inventories, keys, strict=True)
        ]
        for items in offered:  # torch hands out replicas in order, and ends up even if the largest come first
            items.sort(key=lambda item: -(item.tensor_storage_size() or 0))
        plans = dedup_save_plans([SavePlan(items) for items in offered])
        self.index = create_default_global_save_plan(plans, rewrite_index_hints=False)[1]
        self._shares = []
        for pieces, own, plan in zip(inventories, keys, plans, strict=True):
            written = {item.index.fqn for item in plan.items}
            renamed = {name: key for name, key in own.items() if key != name}
            self._shares.append(pickle.dumps(Share(renamed, bytes(own[name] in written for name in pieces))))
