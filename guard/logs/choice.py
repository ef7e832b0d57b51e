"""Decide which of a log's series is the training loss, and which name serves for each other signal."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from fp8guard.errors import GuardError
from fp8guard.logs.names import Loss, Role, Vocabulary
from fp8guard.logs.rows import Form, Spool

POSITIONS = ("counter", "epoch", "rank")
_STEP_SIGNALS = frozenset({"epoch", "lr", "grad_norm"})  # they mark a line as a step's, if it has no counter
_LISTED = 20
_LONGEST_STEP = 1e8  # seconds; more is a timestamp


class NoLoss(GuardError):
    """Read in this format, the file has no training loss."""


@dataclass
class Stream:
    """One name, as one print statement or one column gives it."""

    name: str
    role: Role
    counter: str | None
    form: Form
    shapes: dict[int, str] = field(default_factory=dict)  # with the name's spelling in each
    count: int = 0
    signals: set[str] = field(default_factory=set)  # all that its rows hold


class ColumnChoice:
    def __init__(self, spool: Spool, vocabulary: Vocabulary) -> None:
        self._spool, self._vocabulary = spool, vocabulary
        self._positions = [{name: at for at, name in enumerate(shape.names)} for shape in spool.shapes]
        self.roles = [dict(self._roles(index)) for index in range(len(spool.shapes))]
        self._signals = [{role.signal for role in roles.values()} for roles in self.roles]
        self._counting = [[name for name in roles if vocabulary.counts(name)] for roles in self.roles]
        self._holders: dict[str, list[int]] = defaultdict(list)
        for index, roles in enumerate(self.roles):
            for name in roles:
                self._holders[name].append(index)
        self._streams = self._find_streams()
        self._stepped = max((stream.count for stream in self._streams if stream.counter), default=0)
        ranked = self._ranked()
        self._refuse_rivals(ranked)
        self.streams = self._with_phases(ranked)
        self.columns = self._companions()

    def _roles(self, index: int) -> Iterator[tuple[str, Role]]:
        first = self._spool.samples[index][0]
        for name, at in self._positions[index].items():
            role = self._vocabulary.role(name)
            if role and not (role.signal == "step_seconds" and first[at] * role.scale > _LONGEST_STEP):
                yield name, role

    def _count(self, shapes: Iterable[int]) -> int:
        return sum(self._spool.counts[index] for index in shapes)

    def sample(self, name: str, shapes: Iterable[int]) -> list[float]:
        spool = self._spool
        holding = [index for index in shapes if name in self.roles[index]]
        return [row[self._positions[index][name]] for index in holding for row in spool.samples[index]]

    def _counters(self, shapes: Sequence[int]) -> list[str]:
        """The names that count the steps in these shapes, best first. `batch: 32` counts nothing."""
        counts: Counter[tuple[str, Role]] = Counter()
        for index in shapes:
            for name in self._counting[index]:
                counts[name, self.roles[index][name]] += self._spool.counts[index]
        usable = []
        for (name, role), count in counts.items():
            values = self.sample(name, shapes)
            if role.signal == "epoch":  # only where there is one row an epoch
                counting = all(value % 1 == 0 for value in values) and len(set(values)) == len(values) > 1
            elif sum(value * role.scale % 1 > 1e-6 for value in values) > len(values) / 2:
                counting = False  # a share of the epoch or of the run
            else:
                counting = len(set(values)) > 1 or len(values) == 1 or (role.order <= 2 and count <= 64)
            if counting:
                rare = count < 0.9 * max(counts.values())
                usable.append((role.signal == "epoch", rare, bool(role.run), role.order, name))
        return [name for *_, name in sorted(usable)]

    def _find_streams(self) -> list[Stream]:
        streams: dict[tuple[str, str | bool, Form], Stream] = {}
        for name, shapes in self._holders.items():
            role = self.roles[shapes[0]][name]
            if role.signal not in ("loss", "val_loss"):
                continue
            counters = self._counters(shapes)
            for index in shapes:
                counter = next((counter for counter in counters if counter in self.roles[index]), None)
                form = self._spool.shapes[index].form
                signals = self._signals[index]
                placed = counter or form == "record" or not signals.isdisjoint(_STEP_SIGNALS)
                key = (name if form == "record" else name.lower(), placed, form)
                stream = streams.setdefault(key, Stream(name, role, counter, form))
                stream.shapes[index] = name
                stream.count += self._spool.counts[index]
                stream.signals |= signals
        return list(streams.values())

    def _is_credible(self, stream: Stream) -> bool:
        """A bare `loss = 0` may be source code or a setting."""
        if stream.form == "record":
            return True
        placed = bool(stream.counter or stream.signals & _STEP_SIGNALS)
        if stream.count >= 3:
            return placed or stream.count > self._stepped
        return placed and self._stepped < 3 and stream.form != "block"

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
        # A bare `value` beside a named loss holds the other metrics.
        if any(s.role.order < Loss.UNNAMED and s.count >= 10 for s in losses):
            losses = [s for s in losses if s.role.order < Loss.UNNAMED]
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
            estimate = all("val_loss" in self._signals[index] for index in stream.shapes)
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
        copies = all(self.sample(r.name, r.shapes) == self.sample(best.name, best.shapes) for r in rivals)
        if len({rival.name for rival in rivals}) > 1 and (best.role.run or not copies):
            raise GuardError(f"several series could be the training loss. {self._choices(rivals)}")

    @staticmethod
    def _choices(streams: Sequence[Stream]) -> str:
        counts: Counter[str] = Counter()
        for stream in streams:
            counts[stream.name] += stream.count
        listed = "".join(
            f"\n  {name!r} ({count} point{'s' * (count > 1)})" for name, count in counts.most_common(_LISTED)
        )
        more = f"\n  and {len(counts) - _LISTED} more" if len(counts) > _LISTED else ""
        return f"Choose one with --loss-column:{listed}{more}"

    def _with_phases(self, ranked: list[Stream]) -> list[Stream]:
        """One console log may hold several scripts' output, each with its own wording."""
        best, *others = ranked
        taken, order = [best], np.asarray(self._spool.order)
        for other in others:
            plain = other.role.order <= max(best.role.order, Loss.MAIN) and other.form in ("line", best.form)
            sizeable = other.count >= max(3, min(20, best.count / 100))
            apart = all(other.shapes.keys().isdisjoint(stream.shapes) for stream in taken)
            if plain and sizeable and apart and other.counter and best.form != "record":
                theirs = np.isin(order, [index for stream in taken for index in stream.shapes])
                own = np.isin(order, list(other.shapes))
                turns = np.count_nonzero(np.diff(own[own | theirs]))
                if turns <= min(other.count / 3, 1 + other.count / 10):
                    taken.append(other)
        return taken

    def passed_over(self) -> Iterator[str]:
        """Notes on the losses that were not chosen, where they may be part of the run."""
        best, order = self.streams[0], self._spool.order
        chosen = {index for stream in self.streams for index in stream.shapes}
        firsts = dict(zip(reversed(order), range(len(order) - 1, -1, -1), strict=True))
        lasts = dict(zip(order, itertools.count()))

        def span(shapes: Collection[int]) -> tuple[int, int]:
            return min(firsts[index] for index in shapes), max(lasts[index] for index in shapes)

        first, last = span(chosen)
        for other in self._streams:
            if (
                other.role.signal != "loss"
                or other.role.order >= Loss.UNNAMED
                or other.role.run != best.role.run
            ):
                continue
            if self._vocabulary.loss_column not in (None, other.name) or not chosen.isdisjoint(other.shapes):
                continue
            start, end = span(other.shapes)
            if not all(map(math.isfinite, self.sample(other.name, other.shapes))):
                why = "is NaN or Inf in some of them"
            elif other.name == best.name and (
                other.form == "record" or (other.form == best.form and first < end < last)
            ):
                why = (
                    "has no step there"
                    if best.counter and not other.counter
                    else "is laid out differently there"
                )
            elif other.count >= 3 and self._is_credible(other) and (end < first or start > last):
                why = "may be another part of the run"
            else:
                continue
            yield f"Rows with {other.name!r} were not read as points ({other.count:,} in all). It {why}."

    def _companions(self) -> dict[str, str]:
        """The one name to use for each other signal."""
        run, named = self.streams[0].role.run, defaultdict(list)
        for name, shapes in self._holders.items():
            role = self.roles[shapes[0]][name]
            auxiliary = role.signal == "val_loss" and role.order >= Loss.AUXILIARY
            if role.signal not in ("loss", *POSITIONS) and role.run in (run, "") and not auxiliary:
                named[role.signal].append((role.order, -self._count(shapes), name))
        columns = {}
        for signal, entries in named.items():
            most = max(-count for _, count, _ in entries)
            columns[signal] = min(entry for entry in entries if -entry[1] * 4 >= most)[2]
        return columns
