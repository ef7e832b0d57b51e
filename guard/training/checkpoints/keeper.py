"""When a checkpoint is written, and of which state."""

import atexit
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fp8guard.training import plain_data
from fp8guard.training.announcer import Announcer
from fp8guard.training.checkpoints.pieces import shard_places
from fp8guard.training.checkpoints.saver import SHORTEST_TRIAL, Save, Saver
from fp8guard.training.checkpoints.shelf import Shelf
from fp8guard.training.options import Options
from fp8guard.training.ranks import Ranks
from fp8guard.training.snapshots import LONGEST_TRIAL, Snapshots
from fp8guard.training.state import Progress, Snapshot, TrainingState

_PATIENCE = 64  # steps


class Checkpoints:
    """Every method is collective, or changes the same facts on every rank."""

    def __init__(
        self,
        run_dir: Path,
        options: Options,
        state: TrainingState,
        snapshots: Snapshots,
        ranks: Ranks,
        announcer: Announcer,
    ) -> None:
        self._state, self._snapshots, self._ranks, self._announcer = state, snapshots, ranks, announcer
        self.every = options.checkpoint_every or 0
        self.shelf = Shelf(run_dir, options.keep_checkpoints, state, ranks, announcer)
        self.saver = Saver(self.shelf, ranks, announcer)
        self.buffered = True  # whether host memory has room for a copy to write from
        self.amend: Callable[[dict[str, Any]], dict[str, Any]] = (
            dict  # brings an older state's books up to date
        )
        self._buffer = Snapshot()
        self._last_step = 0
        self._restored: int | None = None  # the origin of a trusted state that this step went back to
        self._asked = False
        self._first = True
        self._pid = os.getpid()
        if self.every:
            importlib.import_module("fp8guard.training.checkpoints.writer")  # now, not in a step

    def objection(self) -> str | None:
        """Why the `checkpoint` action would have nothing to save."""
        if self._snapshots.trusted or (self.saver.healthy and not self._snapshots.slots):
            return None
        return "no snapshot is trusted yet" if self._snapshots.slots else "the last steps were not healthy"

    def ask(self) -> None:
        self._asked = True

    def follow(self, *, healthy: bool, corrupt: bool, all_ready: bool) -> None:
        """Count one step, before its remedies."""
        if corrupt:
            self.saver.distrust()
        self.saver.follow(healthy=healthy, all_ready=all_ready)
        if self._first and self.every and (ignored := self.shelf.ignored):
            self._announcer.note(
                "warning",
                f"warning: this run starts afresh, though {self.shelf.path} holds a checkpoint of step "
                f"{ignored.step}. That is kept. Call guard.resume() before training to continue from it",
            )
        self._first = False

    def returned_to(self, origin: int, *, trusted: bool) -> None:
        self.saver.distrust(after=origin)
        self.shelf.abandon_after(origin)
        self._restored = origin if trusted else None

    def continue_from(self, lineage: str, step: int) -> None:
        self.saver.drain()
        self.shelf.adopt(lineage, step)
        self._last_step, self.saver.calm, self._restored = step, SHORTEST_TRIAL, None

    def end_step(self, progress: Progress) -> None:
        """Start the save that is due, once the step's remedies have been applied."""
        restored, asked, self._restored, self._asked = self._restored, self._asked, None, False
        if asked and self._snapshots.trusted:
            self._save_trusted("asked for")
        elif asked and self.saver.calm and restored is None:
            self._save_present(progress, "asked for", SHORTEST_TRIAL)
        if not self.every:
            return
        if restored is not None:
            # A restart must not forget the batches left out or the budgets spent, nor load what was undone.
            self._save_present(progress, "after a rollback", 0, restored)
        elif progress.step // self.every > self._last_step // self.every:
            if self.saver.calm:
                self._last_step = progress.step
                trial = min(max(self.every // 2, SHORTEST_TRIAL), LONGEST_TRIAL)
                self._save_present(progress, "periodic", trial)
            elif progress.step - self._last_step == self.every + _PATIENCE:
                message = f"warning: no checkpoint since step {self._last_step}, as no step has been healthy"
                self._announcer.note("warning", message)

    def save_last(self, progress: Progress, why: str) -> None:
        """The run may end here: save as much as can be trusted, and wait for it."""
        self.saver.wait()
        if self.saver.healthy:
            self.saver.trust_all()
            if self.every and progress.step > (self.shelf.past[-1].step if self.shelf.past else 0):
                self._last_step = progress.step
                self._save_present(progress, why, 0)
                self.saver.wait()
        if (
            self.every
            and self._snapshots.trusted
            and self._snapshots.trusted[-1].progress.step > self.saver.origin
        ):
            self._save_trusted(why)
            self.saver.wait()

    def _save_trusted(self, why: str) -> None:
        self.saver.wait()
        snapshot = self._snapshots.trusted[-1]
        step = snapshot.progress.step
        if step > self.shelf.origin:
            self._write(Save(step, step, why, 0, snapshot), snapshot, self.amend(snapshot.books))
        else:
            name = self.shelf.past[-1].name
            self._announcer.note("checkpoint", f"checkpoint {name} already holds the newest trusted state")

    def _save_present(self, progress: Progress, why: str, trial: int, origin: int | None = None) -> None:
        self.saver.wait()
        live = self._state.capture(self._buffer, progress, in_place=not self.buffered)
        self._buffer.host.guard_sources()
        own = self._snapshots.inspect(live)
        if corruption := next(filter(None, self._ranks.gather(own)), None):
            self.saver.calm = 0
            self._announcer.note("warning", f"warning: no checkpoint of step {progress.step}: {corruption}")
            return
        save = Save(progress.step, progress.step if origin is None else origin, why, trial)
        self._write(save, self._buffer, self._buffer.books)
        if not self.buffered:
            self.saver.wait()

    def _write(self, save: Save, snapshot: Snapshot, books: dict[str, Any]) -> None:
        from fp8guard.training.checkpoints.writer import Contents

        def left_out(what: str) -> None:
            self._announcer.warn(f"checkpoints leave out {what}, since only pickle could hold it")

        state = plain_data.encode(snapshot.values, left_out)
        values = {"state": state, "guard": books, "weights": self._state.weight_names()}
        places = shard_places(self._state.live()[0])
        # Only now, or every guard that is dropped without `close` would stay in memory.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)
        self.saver.start(save, Contents(snapshot.tensors, places, values, {}))

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            self.close()

    def close(self) -> None:
        """Not collective. Other ranks may be gone, but a lone process can still finish what it began."""
        atexit.unregister(self._at_exit)
        if self._ranks.size == 1:
            if self.saver.healthy:
                self.saver.trust_all()
            self.saver.drain()
        self.saver.close()
        self._buffer = Snapshot()
