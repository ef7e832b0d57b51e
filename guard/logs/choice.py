"""Decide which of a log's series is the training loss, and where each row keeps its other signals."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fp8guard.errors import GuardError
from fp8guard.logs.names import Loss, Role, Vocabulary
from fp8guard.logs.rows import Form, Spool

_POSITIONS = ("counter", "epoch", "rank")
_LISTED = 20


class NoLoss(GuardError):
    """Read in this format, the file has no training loss."""


@dataclass
class Stream:
    """One name, as one print statement or one column gives it."""

    name: str
    role: Role
    counter: str | None
    form: Form
    shapes: list[int] = field(default_factory=list)
    count: int = 0
    signals: set[str] = field(default_factory=set)  # all that its rows hold


class Layout(NamedTuple):
    """Where the rows of one shape keep what. Each number is a position in the row."""

    loss: int | None
    step: tuple[int, float] | None  # with its scale
    epoch: int | None
    rank: int | None
    counters: tuple[int, ...]  # rows in which all of these agree are of the same step
    signals: tuple[tuple[str, int, float], ...]
    form: Form
    doubtful: bool  # a rare row that lacks fields: cut off, or a stray remark


class Choice:
    def __init__(self, spool: Spool, vocabulary: Vocabulary) -> None:
        self._spool, self._vocabulary = spool, vocabulary
        self._roles = [
            {name: role for name in shape.names if (role := vocabulary.role(name))} for shape in spool.shapes
        ]
        self._holders: dict[str, list[int]] = defaultdict(list)
        for index, roles in enumerate(self._roles):
            for name in roles:
                self._holders[name].append(index)
        self._streams = self._find_streams()
        ranked = self._ranked()
        self._refuse_rivals(ranked)
        self.streams = self._with_phases(ranked)
        self.columns = self._companions()

    def _count(self, shapes: Iterable[int]) -> int:
        return sum(self._spool.counts[index] for index in shapes)

    def _sample(self, name: str, shapes: Iterable[int]) -> list[float]:
        spool = self._spool
        holding = [index for index in shapes if name in self._roles[index]]
        return [row[spool.shapes[index].names.index(name)] for index in holding for row in spool.samples[index]]

    def _counters(self, shapes: Sequence[int]) -> list[str]:
        """The names that count the steps in these shapes, best first. `batch: 32` counts nothing."""
        counts: Counter[tuple[str, Role]] = Counter()
        for index in shapes:
            for name, role in self._roles[index].items():
                if role.signal in ("counter", "epoch"):
                    counts[name, role] += self._spool.counts[index]
        usable = []
        for (name, role), count in counts.items():
            values = self._sample(name, shapes)
            if role.signal == "epoch":  # only where there is one row an epoch
                counting = all(value % 1 == 0 for value in values) and len(set(values)) == len(values) > 1
            else:
                counting = len(set(values)) > 1 or len(values) == 1 or (role.order <= 2 and count <= 64)
            if counting:
                rare = count < 0.9 * max(counts.values())
                usable.append((role.signal == "epoch", rare, bool(role.run), role.order, name))
        return [name for *_, name in sorted(usable)]

    def _find_streams(self) -> list[Stream]:
        streams: dict[tuple[str, str | None, Form], Stream] = {}
        for name, shapes in self._holders.items():
            role = self._roles[shapes[0]][name]
            if role.signal not in ("loss", "val_loss"):
                continue
            counters = self._counters(shapes)
            for index in shapes:
                counter = next((counter for counter in counters if counter in self._roles[index]), None)
                form = self._spool.shapes[index].form
                key = (name.lower() if form != "record" else name, counter, form)
                stream = streams.setdefault(key, Stream(name, role, counter, form))
                stream.shapes.append(index)
                stream.count += self._spool.counts[index]
                stream.signals.update(role.signal for role in self._roles[index].values())
        return list(streams.values())

    def _is_credible(self, stream: Stream) -> bool:
        """A bare `loss = 0` may be source code or a setting."""
        if stream.form == "record":
            return True
        stepped = any(other.counter and other.count >= 3 for other in self._streams)
        placed = bool(stream.counter or stream.signals & {"epoch", "lr", "grad_norm"})
        if stream.count >= 3:
            return placed or not stepped
        return placed and not stepped and stream.form != "block"

    def _candidates(self) -> list[Stream]:
        chosen = self._vocabulary.loss_column
        losses = [s for s in self._streams if s.role.signal == "loss" and s.role.order < Loss.AUXILIARY]
        if chosen is not None:
            losses = [s for s in losses if s.role.order == Loss.CHOSEN]
            losses = [s for s in losses if s.name == chosen] or losses
        losses = [stream for stream in losses if self._is_credible(stream)]
        # A bar repeats what the lines say.
        if any(s.form != "bar" and s.count >= 10 and (s.counter or "lr" in s.signals) for s in losses):
            losses = [s for s in losses if s.form != "bar"]
        if not losses:
            problem = "no training loss was found" if chosen is None else f"no series is named {chosen!r}"
            others = list(filter(self._is_credible, self._streams))
            raise NoLoss(f"{problem}. {self._choices(others) if others else ''}".strip())
        return losses

    def _ranked(self) -> list[Stream]:
        """Of the frequent streams the plainest name comes first, then the fullest line."""
        losses = self._candidates()

        def weight(stream: Stream) -> float:
            return stream.count * (1.0 if stream.counter and stream.form != "prose" else 0.2)

        most = max(map(weight, losses))

        def key(stream: Stream) -> tuple[float, ...]:
            share, order = weight(stream) / most, stream.role.order
            if stream.form == "record":
                return share < 0.25, order, -share
            fullness = len(stream.signals - {"val_loss", "rank"})
            estimate = all(any(r.signal == "val_loss" for r in self._roles[i].values()) for i in stream.shapes)
            return share < 0.25, max(order, Loss.MAIN), share < 0.8, -fullness, order, estimate, -share

        return sorted(losses, key=key)

    def _refuse_rivals(self, ranked: list[Stream]) -> None:
        best = ranked[0]
        rivals = [
            other
            for other in ranked
            if other.role.order == best.role.order
            and (other.form == best.form == "record" or set(other.shapes) & set(best.shapes))
            and (other.count > best.count / 2 or other.role.run != best.role.run)
        ]
        if len({rival.name for rival in rivals}) > 1:
            raise GuardError(f"several series could be the training loss. {self._choices(rivals)}")

    @staticmethod
    def _choices(streams: Sequence[Stream]) -> str:
        counts: Counter[str] = Counter()
        for stream in streams:
            counts[stream.name] += stream.count
        listed = "".join(f"\n  {name!r} ({count} point{'s' * (count > 1)})" for name, count in counts.most_common(_LISTED))
        more = f"\n  and {len(counts) - _LISTED} more" if len(counts) > _LISTED else ""
        return f"Choose one with --loss-column:{listed}{more}"

    def _with_phases(self, ranked: list[Stream]) -> list[Stream]:
        """One console log may hold several scripts' output, each with its own wording."""
        best, *others = ranked
        taken, order = [best], np.asarray(self._spool.order)
        for other in others:
            plain = other.role.order <= max(best.role.order, Loss.MAIN) and other.form in ("line", best.form)
            sizeable = other.count >= max(3, min(20, best.count / 100))
            if plain and sizeable and other.counter and best.form != "record":
                theirs = np.isin(order, [index for stream in taken for index in stream.shapes])
                own = np.isin(order, other.shapes)
                turns = np.count_nonzero(np.diff(own[own | theirs]))
                if not (own & theirs).any() and turns <= min(other.count / 3, 1 + other.count / 10):
                    taken.append(other)
        return taken

    def _companions(self) -> dict[str, str]:
        """The one name to use for each other signal."""
        run, named = self.streams[0].role.run, defaultdict(list)
        for name, shapes in self._holders.items():
            role = self._roles[shapes[0]][name]
            if role.signal not in ("loss", *_POSITIONS) and role.run in (run, ""):
                if role.signal != "val_loss" or role.order < Loss.AUXILIARY:
                    named[role.signal].append((role.order, -self._count(shapes), name))
        return {
            signal: min(entry for entry in entries if -entry[1] * 4 >= max(-other[1] for other in entries))[2]
            for signal, entries in named.items()
        }

    def layouts(self) -> list[Layout]:
        owners = {index: stream for stream in self.streams for index in stream.shapes}
        usual = {id(s): max(s.shapes, key=self._spool.counts.__getitem__) for s in self.streams}
        return [
            self._layout(index, stream := owners.get(index), usual.get(id(stream), index))
            for index in range(len(self._roles))
        ]

    def _layout(self, index: int, stream: Stream | None, usual: int) -> Layout:
        (names, form), roles, counts = self._spool.shapes[index], self._roles[index], self._spool.counts
        by_signal: dict[str, list[str]] = defaultdict(list)
        for name in sorted(roles, key=lambda name: roles[name].order):
            by_signal[roles[name].signal].append(name)
        wanted = [stream.counter] if stream else [self.streams[0].counter, *by_signal["counter"]]
        counter = next((name for name in wanted if name in roles), None)
        columns = {signal: name for signal, name in self.columns.items() if name in roles}
        if form != "record" and stream:
            own = {s: found[0] for s, found in by_signal.items() if found and s not in ("loss", *_POSITIONS)}
            columns = own | columns
        elif form != "record" and counter is None:  # a setting, such as `lr: 3e-4`, is no measurement
            columns = {signal: name for signal, name in columns.items() if signal == "val_loss"}
        loss = stream and next(i for i, name in enumerate(names) if name.lower() == stream.name.lower() and (form != "record" or name == stream.name))
        rare = counts[index] <= max(1, counts[usual] // 100) < counts[usual]
        return Layout(
            loss=loss,
            step=None if counter is None else (names.index(counter), roles[counter].scale),
            epoch=next(map(names.index, by_signal["epoch"]), None),
            rank=next(map(names.index, by_signal["rank"]), None),
            counters=tuple(map(names.index, itertools.chain(by_signal["counter"], by_signal["epoch"]))),
            signals=tuple((signal, names.index(name), roles[name].scale) for signal, name in columns.items()),
            form=form,
            doubtful=form != "record" and rare and set(names) < set(self._spool.shapes[usual].names) - {"rank"},
        )
