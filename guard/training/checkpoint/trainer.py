"""What a trainer's adapter tells the guard about the trainer's own checkpoints, and what it asks."""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fp8guard.record.checkpoints import Checkpoint, fingerprint
from fp8guard.training.checkpoint.choice import Choice
from fp8guard.training.checkpoint.ledger import Ledger
from fp8guard.training.checkpoint.store import CheckpointStore
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.events import EventLog
from fp8guard.training.mode import Mode
from fp8guard.training.progress import Position, Progress
from fp8guard.training.state.corruption import Corruption
from fp8guard.training.state.trust import checkpoint_probation

Load = Callable[[str], Mapping[str, Any] | None]
PathName = str | os.PathLike[str]
_KEPT = "kept"  # the folder in the run directory for a copy of a good checkpoint that its trainer overwrites


@dataclasses.dataclass(frozen=True)
class LiveRun:
    """What is asked of a guard that is still open."""

    position: Callable[[], Position]  # with the usual loss
    corruption: Callable[[], Corruption | None]
    resumed: Callable[[Choice, Checkpoint | None], None]


class TrainerCheckpoints:
    """`guard.checkpoints`. It outlasts the guard, since some trainers save once more after training."""

    def __init__(
        self,
        ledger: Ledger,
        store: CheckpointStore,
        progress: Progress,
        mode: Mode,
        ranks: Ranks,
        events: EventLog,
    ) -> None:
        self._ledger, self._store, self._progress = ledger, store, progress
        self._mode, self._ranks, self._events = mode, ranks, events
        self.live: LiveRun | None = None
        self.writer = ""
        self.save: Callable[[], object] | None = None
        self.load: Load | None = None
        self.saves_at_end = True
        self.asked = self.rolled_back = False
        """Reasons for the trainer to save as soon as it can. They are the same on every rank."""
        self.proven: tuple[int, int] | None = None
        """A step whose state needs no healthy steps after it, and the step that its weights date from."""
        self._last: Position | None = None  # of the last save or resume
        self._probation = 0

    def follow(
        self,
        writer: str,
        *,
        save: Callable[[], object] | None = None,
        load: Load | None = None,
        saves_at_end: bool = True,
    ) -> None:
        """`save` is the trainer's ordinary save of the present state.

        `load` puts one checkpoint's weights and optimizer state in place, between two steps, and returns the
        guard's state that was saved in it. It leaves the step count, the data and the scheduler alone.
        """
        self.writer, self.save, self.load, self.saves_at_end = writer, save, load, saves_at_end

    def close(self) -> None:
        self.live = self.save = self.load = None  # each holds the model

    @property
    def known(self) -> list[Checkpoint]:
        """Newest first."""
        return self._ledger.record.newest_first(self.writer, self._store.lineage)

    def can_save(self) -> bool:
        """Collective. Where one rank saves for all, only that one knows where."""
        return all(self._ranks.distinct(self.save is not None))

    def save_now(self, *, only_if_it_saves: bool = False) -> None:
        """Collective. Have the trainer save the present state, if it can and has not."""
        unwanted = only_if_it_saves and not (self.known and self._mode.enforcing)
        if any(self._ranks.distinct(self.save is None or self.is_saved or unwanted)) or self.save is None:
            return
        try:
            self.save()
        except OSError as error:
            if self._ranks.size > 1:  # the others may be waiting for this one inside the save
                raise
            self._events.note("warning", f"warning: the trainer cannot save a checkpoint: {error}")

    @property
    def is_saved(self) -> bool:
        """Whether the trainer has saved the present state, or has just loaded it."""
        now = self._progress.position
        return self._last is not None and (self._last.step, self._last.updates) == (now.step, now.updates)

    def resumed(self, choice: Choice, step: int | None = None) -> None:
        """Collective, once the trainer and the guard have loaded the choice. `step` is the trainer's."""
        assert self.live is not None
        loaded, now = None, self._progress.position
        if choice.path is not None and "://" not in choice.path:
            loaded = self._ledger.reopen(choice.path) if choice.checkpoint else None
            if loaded is None or loaded.lineage != self._store.lineage:
                known, step = choice.checkpoint, now.step if step is None else step
                loaded = self._ledger.add(self.writer, choice.path, step, self._store.lineage, now, now.step)
                loaded.files = fingerprint(loaded.path) if self._ranks.is_rank0 else {}
                if known is not None:
                    for name in ("step", "time", "passed", "loss", "verdict", "reason"):
                        setattr(loaded, name, getattr(known, name))
            loaded.position["loss"] = loaded.position["loss"] or self.live.position().loss
            self._last = now
        self.live.resumed(choice, loaded)

    @contextlib.contextmanager
    def saving(self, path: PathName, step: int, *, together: bool = True) -> Iterator[None]:
        """Collective. Enclose each save, whoever asked for it."""
        self.begin(path, step, together=together)
        yield
        self.finish(path)

    def begin(self, path: PathName, step: int, *, together: bool = True) -> None:
        """Between steps, before anything at `path` is written. Collective, if the ranks save `together`."""
        if "://" in os.fspath(path) or not self.writer:
            return
        now = self._progress.present if self.live is None else self.live.position()
        corruption = self.live and self.live.corruption()
        own = None
        if self._ranks.is_rank0:
            copy = self._keep_copy(path)
            own = copy, [each.path for each in self.known if each.complete and not each.exists]
        # This is also where the other ranks wait for that copy.
        answers = self._ranks.all_gather_object((own, corruption)) if together else [(own, corruption)]
        copy, gone = answers[0][0] or (None, [])
        corruption = next((found for _, found in answers if found), None)
        for each in gone:
            self._ledger.forget(each)
        if copy is not None and (overwritten := self._ledger.record.find(path)) is not None:
            self._ledger.move(overwritten, copy)
        if (interval := now.step - (self._last.step if self._last else 0)) > 0:
            # With only one extra kept, a checkpoint must earn its verdict before the next one pushes it out.
            self._probation = min(checkpoint_probation(interval), interval)
        saved = self._ledger.add(self.writer, os.fspath(path), step, self._store.lineage, now, now.step)
        saved.complete, self._last = False, now
        if corruption:
            saved.condemn(corruption.text)
            self._events.note("warning", f"warning: checkpoint {saved.name} is bad: {corruption.text}")
        elif self.proven is not None and self.proven[0] == now.step:
            saved.passed, saved.origin = True, self.proven[1]
        else:
            # A step that is yet to be judged came before the save, and must not vouch for it alone.
            self._ledger.put_on_probation(saved, max(self._probation, 1 + self._progress.unjudged))
        self._ledger.flush()

    def written(self, path: PathName) -> Checkpoint | None:
        """A restart can use it, even if the job is killed before `finish`. It does not communicate."""
        if (saved := self._ledger.record.find(path)) is not None:
            saved.complete, saved.files = True, fingerprint(saved.path) if self._ranks.is_rank0 else {}
            if saved.passed:
                self._ledger.vouch(saved, "it holds a state that was already trusted")
            self._ledger.flush()
        return saved

    def finish(self, path: PathName) -> None:
        """The save is over. It does not communicate."""
        if (saved := self.written(path)) is None:
            return
        message = f"the trainer saved {saved.name}"
        self._events.note(
            "checkpoint", message, quiet=True, checkpoint_step=saved.step, checkpoint=saved.path
        )
        self._events.publish(checkpoint_step=saved.step)

    def _protected(self) -> Checkpoint | None:
        return self._ledger.protected(self.writer, self._store.lineage) if self._mode.enforcing else None

    def _keep_copy(self, path: PathName) -> str | None:
        """Some trainers save to one path again and again. Returns where a good one there was copied to."""
        folder, good = self._ledger.record.run_dir / _KEPT, self._protected()
        if good is None:
            return None
        # The copy is the guard's own, and goes once another checkpoint is the one to protect.
        for old in folder.glob("step-[0-9]*-*"):
            if str(old) != good.path:
                shutil.rmtree(old, ignore_errors=True) if old.is_dir() else old.unlink(missing_ok=True)
        if good.path != os.path.realpath(path):
            return None
        copy = folder / f"step-{good.step}-{good.name}"
        try:
            folder.mkdir(exist_ok=True)
            (shutil.copytree if os.path.isdir(good.path) else shutil.copy2)(good.path, copy)
        except OSError as error:
            self._events.warn(
                f"the good checkpoint {good.name} is overwritten, as it cannot be copied: {error}"
            )
            return None
        return str(copy)

    def removable(self, paths: Iterable[PathName]) -> list[str]:
        """What the trainer's rotation may remove, given what it wants to. It does not communicate.

        That leaves out the newest good one, and includes those that were spared earlier.
        """
        good = self._protected()
        free = [each.path for each in self.known if each.spared and each is not good and each.exists]
        wanted = [os.fspath(path) for path in paths if not self._spares(path)]
        return wanted + [path for path in free if path not in map(os.path.realpath, wanted)]

    def _spares(self, path: PathName) -> bool:
        good, found = self._protected(), self._ledger.record.find(path)
        if good is None or found is None or os.path.islink(path):
            return False
        # After a step back, a rotation that goes by the numbers would keep a bad one and remove the newest.
        newest = found is self._ledger.record.checkpoints[-1] and any(
            each.verdict == "bad" and each.step > found.step and each.exists for each in self.known
        )
        if (spared := found is good or newest) and not found.spared:
            found.spared = True
            self._ledger.flush()
        return spared

    @contextlib.contextmanager
    def sparing(self) -> Iterator[None]:
        """For a rotation that lists its folder anew each time, calls `shutil.rmtree`, and offers no hook."""
        remove = shutil.rmtree

        def rmtree(path: Any, *args: Any, **kwargs: Any) -> None:
            if not (isinstance(path, str | Path) and self._spares(path)):
                remove(path, *args, **kwargs)

        shutil.rmtree = rmtree  # type: ignore[assignment]
        try:
            yield
        finally:
            shutil.rmtree = remove
