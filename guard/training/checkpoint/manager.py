"""When a checkpoint is written, and of which state."""

import atexit
import functools
import importlib
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from fp8guard.training.checkpoint.async_save import AsyncSaver, Save
from fp8guard.training.checkpoint.sharding import shard_places
from fp8guard.training.checkpoint.store import CheckpointStore
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.events import EventLog
from fp8guard.training.options import Options
from fp8guard.training.progress import Position
from fp8guard.training.state import serialization
from fp8guard.training.state.memory import MemoryPlan
from fp8guard.training.state.snapshots import Snapshots
from fp8guard.training.state.training_state import Snapshot, TrainingState
from fp8guard.training.state.trust import SETTLED, Trust, checkpoint_probation

_PATIENCE = 64  # steps


class GuardStateSource(Protocol):
    def save(self, position: Position) -> dict[str, Any]: ...

    def amended(self, older: Mapping[str, Any]) -> dict[str, Any]: ...


class CheckpointManager:
    """Every method is collective, or changes the same facts on every rank."""

    def __init__(
        self,
        options: Options,
        store: CheckpointStore,
        state: TrainingState,
        guard_state: GuardStateSource,
        snapshots: Snapshots,
        memory: MemoryPlan,
        trust: Trust,
        ranks: Ranks,
        events: EventLog,
    ) -> None:
        self._state, self._guard_state, self._snapshots = state, guard_state, snapshots
        self._memory, self._trust, self._ranks, self._events = memory, trust, ranks, events
        self.every = options.checkpoint_every or 0
        self.store = store
        self.saver = AsyncSaver(store, trust, ranks, events)
        self._buffer = Snapshot()
        self._last_step = 0
        self._restored: int | None = None  # the origin of a trusted state that this step went back to
        self._asked = self._due = False
        self._first = True
        # For a guard that is dropped, or still open at exit. The saver does not hold the model.
        self._finish = functools.partial(_finish, self.saver, trust, ranks.size == 1, os.getpid())
        self._finalizer = weakref.finalize(self, self._finish)
        atexit.register(self._finalizer)  # a forked process may have cleared the hook of `weakref`
        if self.every:
            importlib.import_module("fp8guard.training.checkpoint.writer")  # now, not in a step

    def objection(self) -> str | None:
        """Why the `checkpoint` action would have nothing to save."""
        if self._snapshots.trusted or (self._trust.settled and not self._memory.slots):
            return None
        return "no snapshot is trusted yet" if self._memory.slots else "the last steps were not healthy"

    def ask(self) -> None:
        self._asked = True

    def follow(self, *, corrupt: bool, all_ready: bool) -> None:
        """Count one step, before its remedies."""
        if corrupt:
            self.saver.distrust()
        self.saver.follow(all_ready=all_ready)
        if self._first and self.every and (ignored := self.store.ignored):
            self._events.note(
                "warning",
                f"warning: this run starts afresh, though {self.store.path} holds a checkpoint of step "
                f"{ignored.step}. That is kept. Call guard.resume() before training to continue from it",
            )
        self._first = False

    def returned_to(self, origin: int, *, trusted: bool) -> None:
        self.saver.distrust(after=origin)
        self.store.abandon_after(origin)
        self._restored = origin if trusted else None

    def continue_from(self, lineage: str, step: int) -> None:
        self.saver.drain()
        self.store.adopt(lineage, step)
        self._trust.restart()
        self._last_step, self._restored, self._due = step, None, False

    def is_due(self, step: int) -> bool:
        """Whether `end_step` has something to save once this many steps are finished."""
        return self._asked or self._due or self._restored is not None or self._period_ends(step)

    def _period_ends(self, step: int) -> bool:
        return bool(self.every) and step // self.every > self._last_step // self.every

    def end_step(self, position: Position) -> None:
        """Start the save that is due, once the step's remedies have been applied."""
        restored, self._restored = self._restored, None
        self._due |= self._period_ends(position.step) or (bool(self.every) and restored is not None)
        if self._asked and self.saver.wait():
            self._asked = False
            if self._snapshots.trusted:
                self._save_trusted("asked for")
            elif self._trust.streak and restored is None:
                self._save_present(position, "asked for", SETTLED)
        if not self._due:
            return
        if restored is None and not self._trust.streak:
            if position.step - self._last_step == self.every + _PATIENCE:
                message = f"warning: no checkpoint since step {self._last_step}, as no step has been healthy"
                self._events.note("warning", message)
        elif self.saver.wait():  # or it stays due, and the first step after the stall saves its own state
            self._due = False
            if restored is not None:
                # A restart must not forget batches left out or budgets spent, nor load what was undone.
                self._save_present(position, "after a rollback", 0, restored)
            else:
                self._last_step = position.step
                self._save_present(position, "periodic", checkpoint_probation(self.every))

    def save_last(self, position: Position, why: str, *, present: bool = True) -> None:
        """The run may end here: save the newest trusted state and the `present` one, and wait for that."""
        if settled := self._trust.settled:
            self.saver.trust_all()
        if not self.saver.wait(last=True):
            return
        if self.every and settled and not self._save_unless_saved(position, why, trusted=True):
            return
        if self.save_snapshot(why) and self.every and present and not settled:
            why += "; suspect, as the last steps were not healthy"
            self._save_unless_saved(position, why, trusted=False)

    def save_snapshot(self, why: str) -> bool:
        """Save the newest trusted one, if no checkpoint is as new. Returns whether the disk has kept up."""
        trusted = self._snapshots.trusted
        if not ((self.every or self._asked) and trusted and trusted[-1].position.step > self.saver.origin):
            return True
        if self.saver.wait(last=True) and trusted[-1].position.step > self.saver.origin:
            self._save_trusted(why)
        return self.saver.wait(last=True)

    def _save_unless_saved(self, position: Position, why: str, *, trusted: bool) -> bool:
        """Returns whether the disk has kept up."""
        if position.step > (self.store.past[-1].step if self.store.past else 0):
            self._last_step = position.step
            self._save_present(position, why, 0, trusted=trusted)
        return self.saver.wait(last=True)

    def _save_trusted(self, why: str) -> None:
        snapshot = self._snapshots.trusted[-1]
        step = snapshot.position.step
        if step > self.store.origin:
            self._write(
                Save(snapshot.position, step, why, 0, snapshot),
                snapshot,
                self._guard_state.amended(snapshot.guard_state),
            )
        else:
            name = self.store.past[-1].name
            self._events.note("checkpoint", f"checkpoint {name} already holds the newest trusted state")

    def _save_present(
        self, position: Position, why: str, probation: int, origin: int | None = None, *, trusted: bool = True
    ) -> None:
        in_place = not self._memory.buffered
        self._state.complete_update()
        live = self._state.capture(
            self._buffer, position, self._guard_state.save(position), in_place=in_place
        )
        own = self._snapshots.inspect(live)
        if corruption := self._ranks.first_problem(own):
            self._trust.follow(healthy=False)
            message = f"warning: no checkpoint of step {position.step}: {corruption.text}"
            self._events.note("warning", message)
            return
        save = Save(position, position.step if origin is None else origin, why, probation, trusted=trusted)
        try:
            self._write(save, self._buffer, self._buffer.guard_state)
            if in_place:
                self.saver.wait(last=True)
        except BaseException:
            save.given_up |= in_place  # training may go on, and change the tensors as they are written
            raise

    def _write(self, save: Save, snapshot: Snapshot, guard_state: dict[str, Any]) -> None:
        from fp8guard.training.checkpoint.writer import Contents

        def left_out(what: str) -> None:
            self._events.warn(f"checkpoints leave out {what}, since only pickle could hold it")

        state = serialization.encode(snapshot.values, left_out)
        values = {"state": state, "guard": guard_state, "weights": self._state.weight_names()}
        places = shard_places(self._state.live()[0])
        self.saver.start(save, Contents(snapshot.tensors, places, values, {}))

    def export(self, output: Path) -> None:
        from fp8guard.training.checkpoint.export import export_live

        export_live(self._state, self._ranks, self.store.path, output)

    def close(self) -> None:
        """Not collective."""
        atexit.unregister(self._finalizer)
        self._finalizer.detach()
        self._finish()
        self._buffer = Snapshot()


def _finish(saver: AsyncSaver, trust: Trust, alone: bool, pid: int) -> None:
    """Other ranks may be gone, but a lone process can still finish what it began."""
    if os.getpid() != pid:
        return
    if alone:
        if trust.settled:
            saver.trust_all()
            saver.wait(last=True)
        saver.drain()
    saver.close()
