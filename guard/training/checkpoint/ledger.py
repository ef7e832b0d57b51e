"""Give each checkpoint its verdict as the run goes on, and keep the record on disk."""

import contextlib
import dataclasses
import math
import os
import statistics
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from fp8guard.errors import TrainingStopped
from fp8guard.record.checkpoints import ARCHIVE, RECENT, RECORD, Checkpoint, CheckpointRecord
from fp8guard.record.jsonfiles import append_lines, encode, write_json
from fp8guard.record.worker import Worker
from fp8guard.training import launcher
from fp8guard.training.checkpoint.choice import admit, announced, wanted_step
from fp8guard.training.console import Console
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.progress import Position
from fp8guard.training.state.trust import Trust

_PATIENCE = 1.0  # seconds that a step waits for the disk
_LOSSES = 8  # of the steps after a checkpoint, whose median stands for its weights


class Ledger:
    """Every rank keeps the record, and the first one writes it. It holds no model, and outlasts its guard."""

    def __init__(self, run_dir: Path, trust: Trust, ranks: Ranks, console: Console) -> None:
        """Collective. Raises TrainingStopped if the run is to stay stopped."""
        self._trust, self._ranks, self._warn = trust, ranks, console.warn
        found: CheckpointRecord | TrainingStopped | None = None
        was_stopped, step = False, None
        if ranks.is_rank0:
            found = CheckpointRecord.read(run_dir)
            was_stopped, step = found.stopped is not None, wanted_step(found)
            try:
                admit(found)
            except TrainingStopped as stopped:
                found = stopped
        found, step = ranks.all_gather_object((found, step))[0]
        if isinstance(found, TrainingStopped):
            raise announced(found, console)
        assert found is not None
        self.record = found
        if step is None:  # only the first rank can tell that an earlier job has obeyed it
            os.environ.pop(launcher.FROM_STEP, None)
        self.is_raised: Callable[[float, float], bool] = lambda loss, level: False
        self._probation: dict[str, int] = {}  # the healthy steps that each path still needs
        self._losses: deque[tuple[int, float]] = deque(maxlen=256)
        self._doubted_at = -1
        self._overtaken: list[tuple[Checkpoint, str]] = []  # good only until a newer one is, and why
        self._content: dict[str, object] = {}
        self._retired: deque[bytes] = deque()
        self._worker, self._failed = Worker(self._write, "fp8guard-checkpoints"), False
        if was_stopped:
            self.flush()

    def flush(self, *, wait: bool = True) -> None:
        retired = self.record.retire()
        if self._ranks.is_rank0:
            self._retired += (encode(self.record.stored(each)) for each in retired)
            self._content = self.record.content()
            self._worker.run(_PATIENCE) if wait else self._worker.request()

    def _write(self) -> None:
        try:
            if lines := [self._retired.popleft() for _ in range(len(self._retired))]:
                append_lines(self.record.run_dir / ARCHIVE, b"".join(lines))
            write_json(self.record.run_dir / RECORD, self._content, durable=True)
        except OSError as error:
            if not self._failed:
                self._warn(
                    f"the checkpoints' verdicts cannot be written, so a restart may not know them ({error})"
                )
            self._failed = True

    def add(
        self, writer: str, path: str, step: int, lineage: str, position: Position, origin: int
    ) -> Checkpoint:
        """It takes the place of any other at its path."""
        now = dataclasses.asdict(position)
        added = Checkpoint(os.path.realpath(path), writer, step, lineage, time.time(), origin, now)
        self.forget(added.path)
        self.record.checkpoints.append(added)
        return added

    def reopen(self, path: str) -> Checkpoint | None:
        """Collective. Going back into the archive changes verdicts there, so then all of it returns."""
        own = None
        if self._ranks.is_rank0:
            is_recent = self.record.find(path) in self.record.checkpoints[-RECENT:]
            own = self.record.checkpoints if is_recent else self.record.listed()
        self.record.checkpoints = self._ranks.all_gather_object(own)[0] or []
        return self.record.find(path)

    def move(self, checkpoint: Checkpoint, path: str) -> None:
        if checkpoint.path in self._probation:
            self._probation[path] = self._probation.pop(checkpoint.path)
        checkpoint.path, checkpoint.spared = path, False

    def forget(self, path: str | Path) -> None:
        if (known := self.record.find(path)) is not None:
            self.record.checkpoints.remove(known)
            self._probation.pop(known.path, None)

    def put_on_probation(self, checkpoint: Checkpoint, steps: int) -> None:
        self._probation[checkpoint.path] = steps

    def follow(self, step: int, loss: float, *, healthy: bool) -> None:
        """Count a step that ran on the run's own weights."""
        if math.isfinite(loss):
            self._losses.append((step, loss))
        if healthy and self._probation:
            self._probation = {path: left - 1 for path, left in self._probation.items()}
            if self._trust.settled:
                self.promote([path for path, left in self._probation.items() if left <= 0])

    def promote(self, paths: list[str] | None = None, reason: str = "healthy steps have followed it") -> None:
        """End the probation of these, or of all."""
        paths = list(self._probation) if paths is None else paths
        for checkpoint in self.record.checkpoints:
            if checkpoint.path in paths and checkpoint.complete:
                self._probation.pop(checkpoint.path, None)
                self.vouch(checkpoint, reason)
        if paths:
            self.flush()

    def vouch(self, checkpoint: Checkpoint, reason: str) -> None:
        """Rules get used to a raised loss. So once one has objected, the loss must also be what it was."""
        if checkpoint.verdict == "bad":
            return
        record = self.record
        after = [loss for step, loss in self._losses if step >= checkpoint.origin][:_LOSSES]
        after = after or [loss for _, loss in self._losses][-_LOSSES:]  # those that led up to it will do
        loss = statistics.median(after) if after else checkpoint.position["loss"]
        checkpoint.passed, checkpoint.loss, record.had_sound = True, loss, True
        good = (each for each in record.newest_first(None, checkpoint.lineage) if each.verdict == "good")
        last = next((each for each in good if each.origin < checkpoint.origin), None)
        if (
            record.doubted
            and last
            and None not in (last.loss, loss)
            and self.is_raised(loss, last.loss or 0.0)
        ):
            checkpoint.verdict = "suspect"
            checkpoint.reason = f"its loss is {loss:.4g}, and nothing explains the rise from {last.loss:.4g}"
            return
        checkpoint.verdict, checkpoint.reason = "good", reason
        record.doubted &= checkpoint.origin <= self._doubted_at
        for each, why in self._overtaken:
            if each.writer == checkpoint.writer and each is not checkpoint:
                each.condemn(why)

    def doubt(self, step: int) -> None:
        self.record.doubted, self._doubted_at = True, step

    def went_back(self, lineage: str, origin: int, why: str) -> None:
        """The weights are those of `origin` again, so later ones are bad.

        A snapshot can be older than every checkpoint. The oldest good one then stays so, until a new one is.
        """
        own = self.record.newest_first(None, lineage)
        for writer in {each.writer for each in own}:
            good = [each for each in own if each.writer == writer and each.verdict == "good"]
            last_resort = good[-1] if good and good[-1].origin > origin else None
            self._overtaken += [(last_resort, why)] if last_resort else []
            for each in own:
                if each.writer == writer and each.origin > origin and each is not last_resort:
                    each.condemn(why)
                    self._probation.pop(each.path, None)
        with contextlib.suppress(IndexError):
            while self._losses[-1][0] >= origin:
                self._losses.pop()
        self.record.doubted = False
        self.flush()

    def protected(self, writer: str, lineage: str) -> Checkpoint | None:
        """What rotation must spare: the newest good one, or until there is one the oldest that may be."""
        hopeful = (
            each for each in reversed(self.record.newest_first(writer, lineage)) if each.verdict != "bad"
        )
        return self.record.newest_good(writer, lineage) or next(
            (each for each in hopeful if each.complete and each.exists), None
        )
