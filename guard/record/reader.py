"""Read what a run directory stores: its state, journal and signals."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fp8guard.record import directory, journal, precision
from fp8guard.record.ages import Ages, AgeTracker, is_alive
from fp8guard.record.jsonfiles import Json, LineFollower, number, read_json
from fp8guard.record.lock import is_locked
from fp8guard.record.names import run_name
from fp8guard.record.precision import PrecisionSpan
from fp8guard.record.series import Heatmap, RunColumns, RunSeries, TensorSeries
from fp8guard.record.shard import NO_STEP, Shard, View
from fp8guard.record.state import read_state
from fp8guard.record.steps import StepRecord, walk
from fp8guard.record.table import TensorName
from fp8guard.rules.catalog import ATTENTION_PARTS


class RecordReader:
    """Reads a run directory, finished or live, and never writes to it.

    Every call sees the run as it is now and reads little more than what is new, so keep one reader and call
    it again to follow a live run. Threads may share it. A live run's signals are up to a second behind.

    After a restart the step counter may go back. Series, `steps` and `precision` then show the run as it
    now stands: the steps that the restart took back are left out. The journal keeps everything.

    Raises GuardError if `run_dir` is no run directory, or is of a newer format. Damaged parts of a run are
    skipped and named by `problems`. `place` is the run's path in a folder of runs, which names a run that was
    given no name.
    """

    def __init__(self, run_dir: str | os.PathLike[str], *, place: str = "") -> None:
        self.path = Path(run_dir)
        self.manifest = directory.read_manifest(self.path)
        self.name = run_name(run_dir, self.info(), place)
        self.created = number(self.manifest.get("created"), 0.0)
        self.id = str(self.manifest.get("id", Path(os.path.abspath(run_dir)).name))
        """Stays the same across restarts and copies."""
        self._mutex = threading.RLock()
        self._ages = AgeTracker()
        self._journal = LineFollower(self.path / directory.JOURNAL)
        self._precision = LineFollower(self.path / directory.PRECISION)
        self._signals = Shard(self.path / directory.SIGNALS)
        self._shards: dict[Path, Shard] = {}
        self._columns = RunColumns()
        self._lines: list[Json] = []
        self._events: list[Json] = []

    def info(self) -> Json:
        """What the latest process said of itself at its start: mode, rules, world_size, ranks, versions..."""
        info = (read_json(self.path / directory.SESSION) or {}).get("info")
        return info if isinstance(info, dict) else {}

    def state(self) -> Json:
        """The live state. Any key may be absent.

        status ("running", "finished", "stopped" or "failed"), host, pid, started, heartbeat, first_step
        (of this process), step, step_time, idle_seconds (from that step to the heartbeat), run (the latest of
        each run signal), ranks (signal: a value for each rank), totals, and what the guard has set: mode,
        layers, bf16_layers, snapshot_step...
        """
        return read_state(self.path / directory.STATE)

    def alive(self) -> bool:
        """Whether a trainer is writing this run now."""
        return self._look()[1]

    def _look(self) -> tuple[Json, bool, Ages]:
        began = time.monotonic()
        # The lock first: a trainer that closes in between has then already said so in the state.
        locked = is_locked(self.path / directory.LOCK)
        state = self.state()
        if locked is False and state.get("status") == "running":  # or has one only just started?
            locked, state = is_locked(self.path / directory.LOCK), self.state()
        try:
            modified = (self.path / directory.STATE).stat().st_mtime
        except OSError:
            modified = time.time()
        ages = self._ages.ages(state, modified, began)
        return state, is_alive(state, locked, ages), ages

    def events(self) -> list[Json]:
        """The journal's lines in the order written. Do not change them.

        Each has time, step, rule, action and layers. Non-finite numbers are the strings "nan", "inf" and
        "-inf", which `float` reads. A line with `count` stands for that many repeats, from `first_step` to
        `step`. Repeats that are still being counted come last.
        """
        return self._events_with(self.state())

    def _events_with(self, state: Json) -> list[Json]:
        with self._mutex:
            lines = self._journal.read()
            if lines is not self._lines:
                known = len(self._lines) if lines and self._lines and lines[0] is self._lines[0] else 0
                new = [event for event in map(journal.checked, lines[known:]) if event]
                self._lines, self._events = lines, (self._events if known else []) + new
            folds = map(journal.checked, journal.unwritten_folds(state, self._events))
            return self._events + [fold for fold in folds if fold]

    def signal_names(self) -> list[str]:
        """The run signals that have been recorded."""
        with self._signals.view() as view:
            return list(dict.fromkeys(name for part in view.parts for name in part.segment.schema.members))

    def step_range(self) -> range:
        """From the first step recorded to the last."""
        with self._signals.view() as view:
            parts = view.current().parts
        if not parts:
            return range(0)
        return range(int(parts[0].heads["first"][0]), int(parts[-1].heads["last"][-1]) + 1)

    def run_series(
        self, name: str, *, points: int | None = None, start: int = 0, stop: int | None = None
    ) -> RunSeries:
        """One run signal for `start <= step < stop`: every step, or merged into at most `points` points.

        A signal that was never recorded gives an empty series.
        """
        with self._signals.view() as view:
            view = view.current().between(start, NO_STEP if stop is None else stop)
            return self._columns.series(view, name, points)

    @contextmanager
    def _tensor_view(self, shard: Shard, state: Json) -> Iterator[View]:
        with shard.view() as view:
            written = view.recent[-1].heads["time"][-1] if view.recent else 0.0
            # A rank that the latest process lacks cannot know where that one took up the run.
            retired = written < state.get("started", 0.0)
            yield view.current(state.get("first_step", NO_STEP) if retired else NO_STEP)

    def _tensor_views(self) -> Iterator[View]:
        """Shard by shard, so that few files are open at once."""
        state = self.state()
        for shard in self._tensor_shards():
            with self._tensor_view(shard, state) as view:
                yield view

    def _tensor_shards(self) -> list[Shard]:
        folders = sorted((self.path / directory.TENSORS).glob("rank-*"))
        self._shards = {folder: self._shards.get(folder) or Shard(folder) for folder in folders}
        return list(self._shards.values())

    def tensors(self) -> list[TensorName]:
        """The `(layer, tensor, part)` of every tensor of all ranks, in the model's order."""
        return _tensors_of(self._tensor_views())

    def tensor_signal_names(self) -> list[str]:
        schemas = [part.segment.schema for view in self._tensor_views() for part in view.parts]
        return list(dict.fromkeys(name for schema in schemas for name in schema.signals))

    def layers(self) -> list[str]:
        """Every FP8 layer of all ranks, in the model's order. A plain module has only a weight."""
        # Attention has tensors in any case, and the state lists it once it has run in FP8.
        recorded = (
            name for name, kind, part in self.tensors() if kind != "weight" and part not in ATTENTION_PARTS
        )
        return list(dict.fromkeys([*self.state().get("layers", ()), *recorded]))

    def tensor_series(
        self,
        signal: str,
        *,
        bins: int = 256,
        start: int | None = None,
        stop: int | None = None,
        tensors: Sequence[TensorName] | None = None,
    ) -> TensorSeries:
        """One signal of these `tensors`, or all, for `start <= step < stop`, in at most `bins` equal bins.

        Recent steps and those around incidents resolve down to single steps. Elsewhere a peak shows in
        every bin that its merged row touches.
        """
        if start is None or stop is None:
            whole = self.step_range()
            start, stop = whole.start if start is None else start, whole.stop if stop is None else stop
        heatmap = Heatmap(signal, self.tensors() if tensors is None else tensors, start, stop, bins)
        for view in self._tensor_views():
            heatmap.add(view)
        return heatmap.result()

    def precision(self) -> list[PrecisionSpan]:
        """Every stretch that a layer spent in BF16, by its start. At all other times layers are in FP8."""
        with self._mutex:
            return precision.spans(self._precision.read())

    def steps(self, start: int = 0, stop: int | None = None) -> Iterator[StepRecord]:
        """Yield `(step, run signals, tensor signals)` for each step whose run signals are still exact.

        Only recent steps and those around incidents have tensor signals.
        """
        stop, state = NO_STEP if stop is None else stop, self.state()
        with ExitStack() as stack:
            run = stack.enter_context(self._signals.view()).current().between(start, stop)
            views = [stack.enter_context(self._tensor_view(shard, state)) for shard in self._tensor_shards()]
            yield from walk(run, [view.between(start, stop) for view in views], _tensors_of(iter(views)))

    def problems(self) -> list[str]:
        """Damage to the directory and gaps in the record, as sentences."""
        self.events()
        self.signal_names()
        self.tensors()
        return self._problems(self.state())

    def _problems(self, state: Json) -> list[str]:
        shards = [self._signals, *self._shards.values()]
        found = [f"{path} is damaged; its steps are left out." for shard in shards for path in shard.damaged]
        if lines := self._journal.damaged + len(self._lines) - len(self._events):
            found.append(f"{self.path / directory.JOURNAL} has {lines} damaged lines; they are left out.")
        if not state and (self.path / directory.STATE).exists():
            found.append(f"{self.path / directory.STATE} is damaged; the run's status is a guess.")
        for what, count in state.get("unrecorded", {}).items():
            if count > 0:
                found.append(f"{count:.0f} {what} were not recorded, because the disk was full or too slow.")
        return found


def _tensors_of(views: Iterator[View]) -> list[TensorName]:
    names: dict[TensorName, None] = {}
    for view in views:
        seen: tuple[TensorName, ...] = ()
        for part in reversed(view.parts):  # the newest order wins
            if part.segment.schema.members != seen:
                seen = part.segment.schema.members
                names.update(dict.fromkeys(seen))
    return list(names)
