"""Fit a checkpoint to this rank's model, whatever the number of ranks that saved it."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from fp8guard.errors import GuardError
from fp8guard.hooks.storage import flat
from fp8guard.incidents.incident import name_layers
from fp8guard.training.checkpoint.folder import Incompatible
from fp8guard.training.checkpoint.reader import Stored
from fp8guard.training.checkpoint.sharding import Place, shard_places
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.progress import Position
from fp8guard.training.state import serialization
from fp8guard.training.state.training_state import BUFFER, FP8, MODEL, OPTIMIZER, TrainingState


class _OnDisk(Mapping[str, torch.Tensor]):
    def __init__(self, stored: Stored, sources: Mapping[str, tuple[str, Place]]) -> None:
        self._sources = sources
        # A restore looks at a tensor's few parts several times before it moves on.
        self._read = functools.lru_cache(4)(stored.read)

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._read(*self._sources[name])

    def __contains__(self, name: object) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)


class LoadedCheckpoint:
    """Collective. Raises Incompatible on every rank if it does not fit on one. Changes nothing."""

    def __init__(self, stored: Stored, state: TrainingState, ranks: Ranks) -> None:
        self._stored, self._state = stored, state
        self.resharded = stored.world_size != ranks.size
        self.borrowed: list[str] = []  # tensors that were rank-local, and now come from some other rank
        self._sources: dict[str, tuple[str, Place]] = {}
        problem = None
        try:
            self._fit(ranks.rank % stored.world_size)
        except GuardError as error:
            problem = str(error)
        weights = [name for name in self._sources if name.startswith(MODEL)]
        problems, held = zip(*ranks.distinct((problem, weights)), strict=True)
        spare = {name for name in stored.variants if name.startswith(MODEL)}.difference(*held)
        spare = {name for name in spare if not name.endswith("._transpose")}  # fp8guard 0.1 saved this cache
        if not (problem := next(filter(None, problems), None)) and spare:
            names = name_layers(sorted(name.removeprefix(MODEL) for name in spare), 3)
            problem = f"it holds {names}, which the model lacks"
        if problem:
            raise Incompatible(
                f"{stored.path} does not fit this run: {problem}. Nothing was loaded. Build the model and "
                "the optimizer as they were saved, or use another run_dir."
            )

    def _fit(self, saved_rank: int) -> None:
        saved = self._stored.values(saved_rank)
        live, live_values = self._state.live()
        self._keys: dict[str, str] = saved["keys"]
        self.values: dict[str, Any] = serialization.decode(saved["state"], live_values)
        self.guard_state: dict[str, Any] = saved["guard"]
        self.position = Position(**{**self.guard_state["progress"], "step": self._stored.manifest["origin"]})
        self._check_optimizer(live_values)
        objects = {name for name, state in live_values["objects"].items() if state != {}}
        self.unsaved = [f"state[{name!r}]" for name in objects.difference(self.values["objects"])]
        if len(live_values["schedule"]["schedulers"]) > len(self.values["schedule"]["schedulers"]):
            self.unsaved.append("the scheduler")
        moments = (keys[0] for name, keys in self._stored.variants.items() if name.startswith(OPTIMIZER))
        if self._state.optimizer_state.lacks_scales(self.values) and any(
            self._stored.dtype(key) is torch.float16 for key in moments
        ):
            self.unsaved.append("the scales of the optimizer's FP16 state")
        if self.resharded:
            self.values["rng"] = None
            self._find_moments(saved_rank)
        self._locate(live)

    def _check_optimizer(self, live: Mapping[str, Any]) -> None:
        then, now = (", ".join(sorted(set(values["optimizers"]))) for values in (self.values, live))
        if then != now:
            raise Incompatible(f"it was trained with {then}, not {now}")
        if not self.resharded and (groups := len(self.values["groups"])) != len(live["groups"]):
            raise Incompatible(f"its optimizer had {groups} parameter groups, not {len(live['groups'])}")

    def _find_moments(self, saved_rank: int) -> None:
        """A parameter may have been another pipeline stage's."""
        moments = self.values["optimizer"]
        stateful = {name.rpartition("/")[0] + "/" for name in self._stored.variants}
        wanted = stateful.intersection(self._state.optimized())
        for rank in range(self._stored.world_size):
            if rank != saved_rank and not wanted <= moments.keys():
                theirs = serialization.decode(self._stored.values(rank)["state"]["optimizer"])
                moments |= {prefix: theirs[prefix] for prefix in wanted & theirs.keys() - moments.keys()}

    def _locate(self, live: Mapping[str, torch.Tensor]) -> None:
        stored, parts, shards = self._stored, flat(live), shard_places(live)
        optimized = set(self._state.optimized())
        self._sources, self.borrowed = {}, []
        for name in parts:
            if name.startswith(MODEL) and name not in stored.variants:
                raise Incompatible(f"it lacks {name.removeprefix(MODEL)}")
        for name in stored.variants:
            owner = name.rpartition("/")[0]
            if name.startswith((MODEL, BUFFER)) and name not in parts:
                continue
            if name.startswith(OPTIMIZER) and f"{owner}/" not in optimized:
                continue
            if (key := self._key(name)) is None:
                continue
            place = shards.get(name)
            if name.startswith(OPTIMIZER) and name not in parts:  # a fresh optimizer: as its parameter
                place = shards.get(MODEL + owner.removeprefix(OPTIMIZER))
            if name.startswith(MODEL):
                self._check_weight(name, key, place.whole if place else tuple(parts[name].shape), parts[name])
            if place is None or place.whole != stored.shape(key):
                place = Place.entire(stored.shape(key))
            if not stored.covers(key, place):
                raise Incompatible(f"{name} was saved for another division of the model among the ranks")
            self._sources[name] = key, place

    def _key(self, name: str) -> str | None:
        variants = self._stored.variants[name]
        if len(variants) == 1:
            return variants[0]
        if not self.resharded and name in self._keys:
            return self._keys[name]
        if name.startswith(MODEL) or (name.startswith(OPTIMIZER) and self.resharded):
            raise Incompatible(
                f"{name.partition('/')[2]} differed between the {self._stored.world_size} ranks that saved "
                "it and is no DTensor, so it can be loaded only on as many ranks, each in the same role"
            )
        if not self.resharded:
            return None
        self.borrowed.append(name.removeprefix(FP8).removeprefix(BUFFER))
        return self._keys.get(name, variants[0])

    def _check_weight(self, name: str, key: str, shape: tuple[int, ...], live: torch.Tensor) -> None:
        for saved, own in ((self._stored.shape(key), shape), (self._stored.dtype(key), live.dtype)):
            if saved != own:
                raise Incompatible(f"{name.removeprefix(MODEL)} is {saved} there and {own} here")

    @property
    def tensors(self) -> Mapping[str, torch.Tensor]:
        return _OnDisk(self._stored, self._sources)

    def prepare_optimizer(self) -> None:
        """State that is no plain tensor, such as 8-bit moments, can be filled in but not made by us."""
        if self._state.create_optimizer_state(self.values):
            self._locate(self._state.live()[0])
