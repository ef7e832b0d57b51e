"""Join rows into points: one for each training loss, with what else the log says of that step."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fp8guard.logs.gaps import Gaps
from fp8guard.logs.layouts import RowLayout
from fp8guard.logs.notes import FaultNotes, at_step
from fp8guard.logs.order import Entry, Ordered, is_step
from fp8guard.record.table import Array


class Point(NamedTuple):
    step: int
    run: dict[str, float]
    restart: bool = False
    """The step counter went back here."""
    tensors: Mapping[str, Array] = {}


def _without_strays(entries: Iterable[Entry], tally: FaultNotes) -> Iterator[Entry]:
    """A doubtful row counts only if the run goes on from it, or if the loss stops being finite there."""
    stray = "A line that lacks the usual fields was left out"
    held: Entry | None = None
    previous, was_finite = -math.inf, True
    for entry in entries:
        layout, values, step = entry
        if step is not None and not is_step(step):
            if layout.loss is not None:
                tally.add("A row whose step is no usable number was left out", f"at {step}")
            continue
        if layout.loss is not None:
            if held:
                own = held[2] or 0
                if step is None or (own < step and not own < previous < step):
                    if held[0].loss == len(held[1]) - 1:
                        tally.add("A line stops short, so its loss may be cut off", at_step(held[2]))
                    yield held
                else:
                    tally.add(stray, at_step(held[2]))
            finite = math.isfinite(values[layout.loss])
            held = entry if layout.doubtful and (finite or not was_finite) else None
            if held:
                continue
            previous, was_finite = previous if step is None else step, finite
        yield entry
    if held:
        tally.add(stray, at_step(held[2]))


def _unrounded(shown: float, previous: float | None) -> float:
    """A bar shows three digits. The losses that it draws at 1.01k are those of steps 1005 to 1014."""
    width = 10.0 ** (len(str(round(shown))) - 3)
    lowest = shown - width // 2
    if previous is None or not lowest - width / 2 <= previous < lowest + width:
        return shown
    return min(max(previous + 1, lowest), lowest + width - 1)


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


def _same(loss: float, other: float) -> bool:
    return loss == other or (math.isnan(loss) and math.isnan(other))


class _Assembler:
    def __init__(self, interleaved: bool, tally: FaultNotes) -> None:
        self._interleaved, self._tally = interleaved, tally
        self.point: Point | None = None  # still open to rows that follow it
        self._clock = _Clock()
        self._written: float | None = None  # the open point's counter, as the log gives it
        self._counters: set[tuple[float, ...]] = set()  # of the rows that gave this counter
        self._last_loss = math.inf  # of the point before the open one
        self._early: dict[str, float] = {}  # signals that came before their step's loss
        self._early_step: float | None = None
        self._val_loss: float | None = None

    def aside(self, step: float | None, signals: dict[str, float]) -> None:
        """A row without a training loss."""
        if self.point and step in (None, self._written):
            for name, value in signals.items():
                self.point.run.setdefault(name, value)
            return
        if step != self._early_step:
            self._early = {name: value for name, value in self._early.items() if name == "val_loss"}
            self._early_step = step
        self._early = signals | self._early

    def _merged(self, layout: RowLayout, values: Sequence[float], step: float, run: dict[str, float]) -> bool:
        """Whether the row gives the open point again, as another rank or a redrawn bar does."""
        counters = tuple(map(values.__getitem__, layout.counters))
        if self.point is None or step != self._written:
            self._counters = {counters}
            return False
        kept, loss = self.point.run, run["loss"]
        known, same = counters in self._counters, _same(loss, kept["loss"])
        self._counters.add(counters)
        if layout.form == "bar":
            # A bar moves on before its loss does, so a step's first drawing may hold the step before's.
            stale = _same(kept["loss"], self._last_loss)
            if not known or (layout.rounded and not (same or stale)):
                return False
            replace = stale or math.isfinite(kept["loss"])
        elif layout.repeats or self._interleaved:
            if not known or (layout.rounded and layout.rank is None and not same):
                return False
            replace = not math.isfinite(loss)
            if not same:
                what = (
                    "A step is given again with another loss. The first was kept, or one that is not finite"
                )
                self._tally.add(what, at_step(step))
        elif layout.form == "record" or not same:
            return False
        else:
            replace = False
        kept.update(run if replace else run | kept)
        return True

    def add(
        self, layout: RowLayout, values: Sequence[float], step: float | None, run: dict[str, float]
    ) -> Point | None:
        """Take a row with a training loss. Returns the point that this completes."""
        loss = run["loss"]
        # A pipeline stage with no loss prints -1.
        if layout.rank is not None and loss < 0 and loss.is_integer():
            return None
        if step is not None and self._merged(layout, values, step, run):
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
        logged = step
        if layout.rounded and step is not None:
            self._tally.add("The counter is rounded, as in 1.2k, so steps are approximate", at_step(step))
            logged = _unrounded(step, self._clock.logged) if layout.form == "bar" else step
        return self.begin(step, logged, math.nan if layout.epoch is None else values[layout.epoch], run)

    def begin(
        self, step: float | None, logged: float | None, epoch: float, run: dict[str, float]
    ) -> Point | None:
        """Open a point. Returns the one before it."""
        number, restart = self._clock.advance(logged, epoch)
        if restart and self.point:
            where = f"from step {self.point.step} to {number}"
            self._tally.add("The step counter goes back, which was read as a restart", where)
        self._written, self._last_loss = step, self.point.run["loss"] if self.point else math.inf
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


def assemble(ordered: Ordered, tally: FaultNotes) -> Iterator[Point]:
    assembler, gaps = _Assembler(ordered.interleaved, tally), Gaps(tally)
    for layout, values, step in _without_strays(ordered.entries, tally):
        signals = {signal: values[position] * scale for signal, position, scale in layout.signals}
        if layout.loss is not None:
            gaps.loss(step)
            signals["loss"] = values[layout.loss]
            if point := assembler.add(layout, values, step, signals):
                yield _finished(point)
            continue
        if layout.missing:
            gaps.no_loss(layout, step)
        if signals:
            assembler.aside(step, signals)
    for step in gaps.end():
        if point := assembler.begin(step, step, math.nan, {"loss": math.nan}):
            yield _finished(point)
    if point := assembler.end():
        yield _finished(point)
