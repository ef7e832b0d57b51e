"""Bring back a checkpoint in the running process: its weights for a trial, or all of it for a rollback."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from fp8guard.errors import GuardError
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.record.checkpoints import Checkpoint
from fp8guard.training.checkpoint.folder import Entry, Incompatible
from fp8guard.training.checkpoint.ledger import Ledger
from fp8guard.training.checkpoint.store import CheckpointStore
from fp8guard.training.checkpoint.trainer import TrainerCheckpoints
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.progress import Position
from fp8guard.training.state import rng
from fp8guard.training.state.disk_buffers import DiskBuffers
from fp8guard.training.state.host_buffers import HostBuffers
from fp8guard.training.state.memory import MemoryPlan
from fp8guard.training.state.training_state import Snapshot, TrainingState


@dataclasses.dataclass(kw_only=True)
class Recalled(Snapshot):
    """A checkpoint that stands in for a snapshot. The guard's own are read where they lie."""

    name: str
    same_ranks: bool = True
    trainers: Checkpoint | None = None  # only the trainer can read it, and only into the live model
    has_weights: bool = True


class Recall:
    """Every method is collective."""

    def __init__(
        self,
        ledger: Ledger,
        store: CheckpointStore,
        trainer: TrainerCheckpoints,
        state: TrainingState,
        optimization: Optimization,
        fp8: Fp8Layers,
        memory: MemoryPlan,
        ranks: Ranks,
        guard_state: Callable[[Position], dict[str, Any]],
    ) -> None:
        self._ledger, self._store, self._trainer, self._state = ledger, store, trainer, state
        self._optimization, self._fp8, self._memory, self._ranks = optimization, fp8, memory, ranks
        self._guard_state = guard_state

    def newest_origin(self) -> int:
        """The step that the newest trusted weights on disk date from."""
        own = [each.origin for each in self._trainer.known if each.passed and each.verdict != "bad"]
        return self._ranks.all_gather_object(max([self._store.origin, *own]))[0]

    def find(
        self, latest: int, before: int, *, only_good: bool = False, by_restart: bool = False
    ) -> Recalled | None:
        """Of those older than `before`, the newest that dates from `latest` or earlier, or else the oldest.

        `by_restart` allows one that the trainer cannot load while it runs.
        """
        record = self._ledger.record

        def is_sound(known: Checkpoint | None) -> bool:
            return (
                known is None
                or known.verdict == "good"
                or (known.passed and known.verdict != "bad" and not only_good)
            )

        found: list[Checkpoint | Entry] = [
            e for e in self._store.past if is_sound(record.find(self._store.path / e.name))
        ]
        if self._trainer.writer and (self._trainer.load is not None or by_restart):
            own = filter(is_sound, reversed(self._trainer.known) if self._ranks.is_rank0 else ())
            found += self._ranks.all_gather_object([each for each in own if each.condition() == "whole"])[0]
        found = sorted((each for each in found if each.origin < before), key=lambda each: each.origin)
        old_enough = [each for each in found if each.origin <= latest]
        for each in (*reversed(old_enough), *found[len(old_enough) :]):
            if isinstance(each, Checkpoint):
                position = Position(**{**each.position, "step": each.origin, "loss": each.loss})
                return Recalled(position=position, name=each.name, trainers=each, has_weights=False)
            with contextlib.suppress(Incompatible):  # the optimizer has gained a group since, say
                if (loaded := self._store.open(each)) is not None:
                    known = record.find(self._store.path / each.name)
                    return Recalled(
                        values=loaded.values,
                        position=dataclasses.replace(loaded.position, loss=known.loss if known else None),
                        guard_state=loaded.guard_state,
                        in_place=loaded.tensors,
                        name=each.name,
                        same_ranks=not loaded.resharded,
                    )
        return None

    def newest_good(self) -> Checkpoint | None:
        """It does not communicate, and does not look at the disk."""
        own = self._ledger.record.newest_first(None, self._store.lineage)
        return next((each for each in own if each.verdict == "good"), None)

    def fetch_weights(self, recalled: Recalled) -> str | None:
        """Between steps. The present state is set aside meanwhile. Returns why it failed, if it did."""
        state, problem = self._state, None
        present = Snapshot(self._buffers())
        state.complete_update()
        state.capture(present, Position(), {}, in_place=True)
        try:
            present.host.fill(present.tensors)
            present.in_place = present.host.tensors  # the copy is complete before the load begins
        except OSError as error:
            problem = f"there is no room to set the present state aside ({error.strerror})"
        if problem := self._ranks.first_problem(problem):
            return problem
        with state.integrity.restoring("A trial of a checkpoint", everything=True):
            try:
                self._load(recalled)
                recalled.host = self._buffers()
                recalled.host.fill(state.weights())
            except Exception as error:  # a trainer's loader can raise anything
                problem = f"{recalled.name} cannot be loaded ({type(error).__name__}: {error})"
            state.restore(present.tensors, present.values)
        recalled.has_weights = True
        return self._ranks.first_problem(problem)

    def restore(self, recalled: Recalled) -> None:
        """Between steps. Have the trainer load it, and fill in what a rollback needs."""
        if self._trainer.load is None:
            raise GuardError(
                f"The weights are damaged, and this trainer cannot load a checkpoint while it runs. "
                f"Start the job again, and it resumes from {recalled.name}."
            )
        self._state.complete_update()
        self._load(recalled)
        self._state.capture(recalled, recalled.position, recalled.guard_state, in_place=True)
        if "averages" in recalled.values["objects"]:  # they hold the damage, and begin again
            recalled.values["objects"]["averages"] = {}

    def _buffers(self) -> HostBuffers:
        fits = self._memory.fits(sum(self._state.size()))
        return HostBuffers() if fits else DiskBuffers(self._ledger.record.run_dir)

    def _load(self, recalled: Recalled) -> None:
        assert recalled.trainers is not None and self._trainer.load is not None
        with self._rest_kept(), self._state.addresses_kept():
            saved = self._trainer.load(recalled.trainers.path)
        recalled.guard_state = dict(saved or self._guard_state(recalled.position))
        if "fp8" in recalled.guard_state:
            self._fp8.restore(recalled.guard_state["fp8"])
        self._state.weights_changed()

    @contextlib.contextmanager
    def _rest_kept(self) -> Iterator[None]:
        """The schedule and the generators follow the data, which does not go back."""
        schedule, generators = self._optimization.schedule_state(), rng.full_state()
        try:
            yield
        finally:
            self._optimization.load_schedule_state(schedule)
            rng.restore(generators)
