"""The guard's own state, as data that `torch.load(weights_only=True)` accepts."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from fp8guard.errors import GuardError
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.training.checkpoint.store import CheckpointStore
from fp8guard.training.progress import Position, Progress
from fp8guard.training.state import serialization
from fp8guard.training.state.data_loader import DataCursor

VERSION = 2
_KEYS = frozenset(
    {"world_size", "lineage", "progress", "rotation", "sampled", "amax", "data"}
    | {"engine", "probation", "lr", "baseline"}
)
_LASTING = ("lasting_lr", "divergences", "returns", "counts", "attention_clip")


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


def check(state: Any) -> None:
    version = state.get("version") if isinstance(state, Mapping) else None
    if not isinstance(version, int):
        raise GuardError("This is not a guard's state. Pass what guard.state_dict() returned.")
    if version > VERSION:
        raise GuardError(
            f"This guard state has version {version}, from a newer fp8guard. Upgrade to load it."
        )
    if missing := sorted(_KEYS - state.keys()):
        raise GuardError(f"This guard state lacks {missing[0]!r}. Pass all that guard.state_dict() returned.")


class GuardState:
    def __init__(
        self,
        owners: Mapping[str, Stateful],
        progress: Progress,
        cursor: DataCursor,
        fp8: Fp8Layers,
        store: CheckpointStore,
        world_size: int,
        warn: Callable[[str], None],
    ) -> None:
        """`owners` load in their order. One whose key an earlier release did not write is given None."""
        self._owners, self._progress, self._cursor, self._fp8 = owners, progress, cursor, fp8
        self._store, self._world_size, self._warn = store, world_size, warn

    def save(self, position: Position) -> dict[str, Any]:
        fp8 = self._fp8
        return {
            "version": VERSION,
            "world_size": self._world_size,
            "lineage": self._store.lineage,
            "progress": dataclasses.asdict(position),
            **{key: owner.state_dict() for key, owner in self._owners.items()},
            "rotation": fp8.rotation.position,
            "sampled": sorted(fp8.sampled),
            "amax": dict(zip(map("/".join, fp8.tensors), fp8.last_amax.tolist(), strict=True)),
            "data": serialization.encode(self._cursor.state_dict(), self._left_out),
        }

    def save_with_scales(self, position: Position) -> dict[str, Any]:
        scales = {name: tensor.to("cpu", copy=True) for name, tensor in self._fp8.state().items()}
        return {**self.save(position), "fp8": scales}

    def _left_out(self, what: str) -> None:
        self._warn(f"the loader's saved state leaves out {what}, since only pickle could hold it")

    def amended(self, older: Mapping[str, Any]) -> dict[str, Any]:
        """An older state, with what must outlast it: the batches left out since, and a cut for good."""
        data = {**older["data"], "left_out": list(self._cursor.left_out)}
        return {**older, "data": data, **{key: self._owners[key].state_dict() for key in _LASTING}}

    def load(self, state: Mapping[str, Any]) -> None:
        fp8 = self._fp8
        self._progress.load(Position(**state["progress"]))
        for key, owner in self._owners.items():
            owner.load_state_dict(state.get(key))
        same_ranks = state["world_size"] == self._world_size
        self._cursor.load_state_dict(serialization.decode(state["data"]), same_ranks=same_ranks)
        fp8.continue_from(state["rotation"], state["sampled"])
        fp8.last_amax[:] = [state["amax"].get("/".join(tensor), math.nan) for tensor in fp8.tensors]
        if "fp8" in state:
            fp8.restore(state["fp8"])
