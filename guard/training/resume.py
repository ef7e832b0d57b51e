"""Continue a run: from its newest trusted checkpoint, or from a state that the user has saved."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from fp8guard.errors import GuardError
from fp8guard.incidents.incident import name_layers
from fp8guard.record.checkpoints import GUARD
from fp8guard.training.actions.learning_rate import LowerRate
from fp8guard.training.callbacks import Callback
from fp8guard.training.checkpoint.choice import Choice, announced, choose_from, wanted_step
from fp8guard.training.checkpoint.ledger import Ledger
from fp8guard.training.checkpoint.manager import CheckpointManager
from fp8guard.training.console import Console
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.events import EventLog
from fp8guard.training.guard_state import GuardState, check
from fp8guard.training.measure.fp8_signals import Fp8Checks
from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.restarts import Restarts
from fp8guard.training.state.data_loader import DataCursor
from fp8guard.training.state.snapshots import Snapshots
from fp8guard.training.state.training_state import TrainingState

if TYPE_CHECKING:
    from fp8guard.training.checkpoint.loading import LoadedCheckpoint


class Resumer:
    def __init__(
        self,
        guard_state: GuardState,
        state: TrainingState,
        optimization: Optimization,
        cursor: DataCursor,
        snapshots: Snapshots,
        checkpoints: CheckpointManager,
        callbacks: Callback,
        rate: LowerRate,
        checks: Fp8Checks,
        ranks: Ranks,
        events: EventLog,
        ledger: Ledger,
        restarts: Restarts,
        usual_loss: Callable[[], float | None],
        *,
        named_run_dir: bool,
    ) -> None:
        self._guard_state, self._state, self._optimization = guard_state, state, optimization
        self._cursor, self._snapshots, self._checkpoints = cursor, snapshots, checkpoints
        self._callbacks, self._checks, self._ranks, self._events = callbacks, checks, ranks, events
        self._ledger, self._restarts, self._usual_loss = ledger, restarts, usual_loss
        self._rate, self._named_run_dir = rate, named_run_dir

    def load(self, state: Mapping[str, Any]) -> None:
        """The guard's own part."""
        check(state)
        with self._state.integrity.restoring("guard.load_state_dict", everything=False):
            self._load(state)

    def _load(self, state: Mapping[str, Any]) -> None:
        self._checkpoints.continue_from(state["lineage"], state["progress"]["step"])
        self._guard_state.load(state)
        self._snapshots.clear()
        self._callbacks.on_rollback(None)
        self._rate.remind()
        if "fp8" in state:
            self._checks.fp8_state_loaded()

    def resume(self, step: int | None) -> int:
        """Collective. Returns the steps of data that the loaded state had consumed."""
        self._checkpoints.saver.wait(last=True)
        step = wanted_step(self._ledger.record) if step is None else step
        for everything in (False, True) if step is None else (True,):  # the newest few may all be damaged
            choice = self._choose(step, everything=everything)
            if found := self._checkpoints.store.open_from(choice.path, alone=step is not None):
                break
            if not self._checkpoints.store.may_hold_more:
                break
        if found is None:
            if step is not None:
                raise GuardError(f"The checkpoint of step {step} is damaged. Choose another one.")
            if not self._named_run_dir:
                self._events.warn(
                    "guard.resume() finds nothing in a new run directory. Pass run_dir to attach"
                )
            self._restarts.resumed(choice, None)
            return 0
        entry, loaded = found
        check(loaded.guard_state)
        with self._state.integrity.restoring("guard.resume", everything=True):
            with self._ranks.together(f"load checkpoint {entry.name}"):
                loaded.prepare_optimizer()
                self._state.restore(loaded.tensors, loaded.values)
                self._optimization.load_schedule_state(loaded.values["schedule"])
            self._load(loaded.guard_state)
            self._checks.fp8_state_loaded()
        consumed = loaded.position.data_steps
        message = f"resumed from checkpoint {entry.name}, after {consumed} steps of data"
        self._events.note("resume", message, checkpoint_step=entry.step, data_steps=consumed)
        self._events.publish(checkpoint_step=entry.step)
        self._report_gaps(loaded)
        if (known := self._ledger.reopen(str(self._checkpoints.store.path / entry.name))) is not None:
            known.position = dataclasses.asdict(
                dataclasses.replace(loaded.position, step=entry.step, loss=self._usual_loss())
            )
        self._restarts.resumed(choice, known, same_ranks=not loaded.resharded)
        return consumed

    def _choose(self, step: int | None, *, everything: bool) -> Choice:
        newest = self._checkpoints.store.register(everything=everything)
        answer: Choice | GuardError | None = None
        if self._ranks.is_rank0:
            try:
                answer = choose_from(
                    self._ledger.record, GUARD, newest, named=False, step=step, enforcing=True
                )
            except GuardError as error:
                answer = error
        if isinstance(answer := self._ranks.all_gather_object(answer)[0], GuardError):
            raise announced(answer, Console(is_rank0=self._ranks.is_rank0))
        assert answer is not None
        return answer

    def _report_gaps(self, loaded: "LoadedCheckpoint") -> None:
        if loaded.unsaved:
            unsaved = name_layers(loaded.unsaved, 3)
            self._events.alert("resume-incomplete", f"the checkpoint holds no state for {unsaved}")
        if loaded.resharded:
            lost = "RNG and loader state" if self._cursor.in_use else "RNG state"
            borrowed = name_layers(loaded.borrowed, 3)
            copied = f"; {borrowed} differed by rank and now repeat" if borrowed else ""
            self._events.alert(
                "ranks-changed",
                f"the checkpoint was saved by {loaded.guard_state['world_size']} ranks and is loaded by "
                f"{self._ranks.size}, so each rank's {lost} cannot be restored{copied}",
            )
