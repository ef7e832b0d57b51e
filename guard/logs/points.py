"""Join rows into points: one for each training loss, with what else the log says of that step."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fp8guard.logs.layouts import Layout
from fp8guard.record.table import Array

_LARGEST_STEP = 2**53
_LAG = 4  # points by which one rank's lines may trail another's

Entry = tuple[Layout, Sequence[float]]
Stepped = tuple[Layout, Sequence[float], float | None]


class Point(NamedTuple):
    step: int
    run: dict[str, float]
    restart: bool = False
    """The step counter went back here."""
    tensors: Mapping[str, Array] = {}


def _without_strays(entries: Iterable[Entry]) -> Iterator[Stepped]:
    """A doubtful row counts only if the run goes on from it."""
    held: Stepped | None = None
    for layout, values in entries:
        step = None if layout.step is None else values[layout.step[0]] * layout.step[1]
        entry = layout, values, step
        if step is not None and not abs(step) < _LARGEST_STEP:
            continue
        if layout.loss is not None:
            if held and (step is None or (held[2] or 0) < step):
                yield held
            held = entry if layout.doubtful else None
            if held:
                continue
        yield entry


class _Echoes:
    """Tells a step that another rank, or a redrawn bar, prints again from a counter that has gone back."""

    def __init__(self) -> None:
        self._recent: deque[list[float]] = deque(maxlen=_LAG)
        self._ranks: dict[float, float] = {}
        self._newest = -math.inf
        self._echoing = False

    def is_echo(self, step: float, counters: list[float], rank: float | None) -> bool:
        behind = False
        if rank is not None:
            own = self._ranks.get(rank, -math.inf)
            if step < own:
                self._ranks.clear()
            behind, self._ranks[rank] = own < step <= self._newest, step
        if behind or (counters in self._recent and (self._echoing or counters == self._recent[-1])):
            self._echoing = True
            return True
        if step < self._newest:
            self._recent.clear()
        self._recent.append(counters)
        self._newest = step
        return False


class _Clock:
    """Turns a log's counters into steps."""

    def __init__(self) -> None:
        self.logged: float | None = None
        self._epoch = math.nan
        self._step = -1
        self._offset = 0

    def advance(self, logged: float | None, epoch: float) -> tuple[int, bool]:
        if logged is None:
            restart = epoch < self._epoch
            self._step = 0 if restart else self._step + 1
        else:
            restart = self.logged is not None and logged < self.logged
            if restart and epoch == self._epoch + 1:  # the counter starts again with each epoch
                self._offset, restart = self._step + (logged == 0), False
            elif restart:
                self._offset = 0
            self._step = self._offset + round(logged)
        self.logged, self._epoch = logged, epoch
        return self._step, restart


def _finished(point: Point) -> Point:
    run = point.run
    sound = math.isfinite(run["loss"])
    # Under a loss scale above 1, a gradient that overflows is the scaler finding its range.
    gradient = math.isfinite(run.get("grad_norm", 0.0)) or run.get("loss_scale", 1.0) > 1
    run["nonfinite"] = 0.0 if sound and gradient and not run.get("nonfinite") else 1.0
    if sound and math.isnan(run.get("val_loss", 0.0)):  # stands for "not evaluated"
        del run["val_loss"]
    if "mfu" in run:
        mfu = run.pop("mfu")
        if mfu > 0:
            run["mfu"] = mfu / 100 if mfu > 1 else mfu  # a percentage without its sign
    return point


class _Assembler:
    def __init__(self) -> None:
        self.point: Point | None = None  # still open to rows that follow it
        self._clock, self._echoes = _Clock(), _Echoes()
        self._early: dict[str, float] = {}  # signals that came before their step's loss
        self._early_step: float | None = None
        self._val_loss: float | None = None

    def aside(self, step: float | None, signals: dict[str, float]) -> None:
        """A row without a training loss."""
        if self.point and step in (None, self._clock.logged):
            for name, value in signals.items():
                self.point.run.setdefault(name, value)
            return
        if step != self._early_step:
            self._early = {name: value for name, value in self._early.items() if name == "val_loss"}
            self._early_step = step
        self._early = signals | self._early

    def _is_echo(
        self, layout: Layout, values: Sequence[float], step: float, loss: float, rank: float | None
    ) -> bool:
        if layout.repeats:
            return self._echoes.is_echo(step, [values[position] for position in layout.counters], rank)
        same_step = step == self._clock.logged and layout.form != "record"
        return same_step and self.point is not None and loss == self.point.run["loss"]

    def add(
        self, layout: Layout, values: Sequence[float], step: float | None, run: dict[str, float]
    ) -> Point | None:
        """Take a row with a training loss. Returns the point that this completes."""
        loss, rank = run["loss"], None if layout.rank is None else values[layout.rank]
        if rank is not None and loss < 0 and loss.is_integer():  # a pipeline stage that has no loss prints -1
            return None
        if step is not None and self._is_echo(layout, values, step, loss, rank):
            if self.point and step == self._clock.logged:
                newer = layout.form == "bar" or not math.isfinite(loss)
                self.point.run.update(run if newer else run | self.point.run)
            return None
        if "val_loss" in run:
            # Some trainers repeat the last validation loss on every line.
            repeated, self._val_loss = run["val_loss"] == self._val_loss, run["val_loss"]
            if layout.form != "record":
                if repeated:
                    del run["val_loss"]
            elif math.isnan(loss) and len(run) == 2 and not repeated and math.isfinite(run["val_loss"]):
                self.aside(step, {"val_loss": run["val_loss"]})  # an evaluation row, padded with NaN
                return None
        number, restart = self._clock.advance(
            step, math.nan if layout.epoch is None else values[layout.epoch]
        )
        if self._early:
            if step == self._early_step:
                run = self._early | run
            elif "val_loss" in self._early:
                (self.point.run if self.point else run).setdefault("val_loss", self._early["val_loss"])
            self._early = {}
        done, self.point = self.point, Point(number, run, restart)
        return done

    def end(self) -> Point | None:
        if self.point and "val_loss" in self._early:
            self.point.run.setdefault("val_loss", self._early["val_loss"])
        return self.point


def assemble(entries: Iterable[Entry]) -> Iterator[Point]:
    assembler = _Assembler()
    for layout, values, step in _without_strays(entries):
        signals = {signal: values[position] * scale for signal, position, scale in layout.signals}
        if layout.loss is not None:
            signals["loss"] = values[layout.loss]
            if point := assembler.add(layout, values, step, signals):
                yield _finished(point)
        elif signals:
            assembler.aside(step, signals)
    if point := assembler.end():
        yield _finished(point)
