"""Continue a run: from its newest trusted checkpoint, or from a state that the user has saved."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fp8guard.incidents.incident import name_layers
from fp8guard.training.actions.learning_rate import LowerRate
from fp8guard.training.callbacks import Callback
from fp8guard.training.checkpoint.manager import CheckpointManager
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.events import EventLog
from fp8guard.training.guard_state import GuardState, check
from fp8guard.training.measure.fp8_signals import Fp8Checks
from fp8guard.training.optim.optimizers import Optimization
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
        *,
        named_run_dir: bool,
    ) -> None:
        self._guard_state, self._state, self._optimization = guard_state, state, optimization
        self._cursor, self._snapshots, self._checkpoints = cursor, snapshots, checkpoints
        self._callbacks, self._checks, self._ranks, self._events = callbacks, checks, ranks, events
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

    def resume(self) -> int:
        """Collective. Returns the steps of data that the loaded state had consumed."""
        self._checkpoints.saver.wait(last=True)
        if (found := self._checkpoints.store.open_newest()) is None:
            if not self._named_run_dir:
                self._events.warn(
                    "guard.resume() finds nothing in a new run directory. Pass run_dir to attach"
                )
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
        return consumed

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
