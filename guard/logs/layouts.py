"""Where the rows of each shape keep their step, loss and other signals."""

from collections import defaultdict
from enum import IntEnum
from typing import NamedTuple

from fp8guard.logs.choice import POSITIONS, ColumnChoice, Stream
from fp8guard.logs.rows import Form, Shape, Spool


class Missing(IntEnum):
    """Whether a row is a training step's, with its loss missing."""

    NO = 0
    PERHAPS = 1  # a printed line with the counter, but not all the usual fields
    YES = 2
    NULL = 3  # and the row gives the loss as null


class RowLayout(NamedTuple):
    """Each whole number is a position in the row."""

    loss: int | None
    step: tuple[int, float] | None  # with its scale
    epoch: int | None
    rank: int | None
    counters: tuple[int, ...]  # rows in which all of these agree are of the same step
    signals: tuple[tuple[str, int, float], ...]
    form: Form
    repeats: bool  # this log prints its steps several times over
    doubtful: bool  # a rare row that lacks fields: cut off, or a stray remark
    rounded: bool  # the counter is written like 1.2k
    missing: Missing


class _Habits(NamedTuple):
    """What holds for most of a stream's rows."""

    names: frozenset[str]
    others: frozenset[str]  # those of the names that are no training loss
    rows: int  # with just these names
    ranked: bool
    repeats: bool


def _habits(stream: Stream, choice: ColumnChoice, spool: Spool) -> _Habits:
    usual = max(stream.shapes, key=spool.counts.__getitem__)
    ranked = any(role.signal == "rank" for role in choice.roles[usual].values())
    steps = choice.sample(stream.counter, stream.shapes) if stream.counter else []
    repeats = stream.form == "bar" or (stream.form != "record" and len(set(steps)) < 0.75 * len(steps))
    names = frozenset(spool.shapes[usual].names) - {"rank"}
    others = names - {name for name, role in choice.roles[usual].items() if role.signal == "loss"}
    return _Habits(names, others, spool.counts[usual], ranked, ranked or repeats)


def _missing(shape: Shape, val_losses: list[str], habits: _Habits, best: Stream) -> Missing:
    present = set(shape.names) - {"rank"}
    # In an export of several runs, a row that is empty for one run holds another's step.
    if shape.form == "prose" or best.role.run or not present <= habits.names:
        return Missing.NO
    complete = present >= habits.others
    if complete and best.name in shape.nulls:
        return Missing.NULL
    if best.counter in present and not val_losses:
        return Missing.YES if complete or shape.form == "record" else Missing.PERHAPS
    return Missing.YES if complete and len(present) > 1 else Missing.NO


def _layout(
    index: int, stream: Stream | None, habits: _Habits, choice: ColumnChoice, spool: Spool
) -> RowLayout:
    """`habits` are those of the best stream if the shape is in none."""
    (names, form, _, rounded), roles = spool.shapes[index], choice.roles[index]
    printed = form != "record"
    by_signal: dict[str, list[str]] = defaultdict(list)
    for name in sorted(roles, key=lambda name: roles[name].order):
        by_signal[roles[name].signal].append(name)
    wanted = [stream.counter] if stream else [choice.streams[0].counter, *by_signal["counter"]]
    counter = next((name for name in wanted if name in roles), None)
    columns = {signal: name for signal, name in choice.columns.items() if name in roles}
    if printed and stream:  # each phase of a log has its own wording
        own = {s: found[0] for s, found in by_signal.items() if found and s not in ("loss", *POSITIONS)}
        columns = own | columns
    elif printed and counter is None:  # a setting, such as `lr: 3e-4`, is no measurement
        columns = {signal: name for signal, name in columns.items() if signal == "val_loss"}
    rare = spool.counts[index] <= max(1, habits.rows // 100) < habits.rows
    present = set(names) - {"rank"}
    return RowLayout(
        loss=names.index(stream.shapes[index]) if stream else None,
        step=None if counter is None else (names.index(counter), roles[counter].scale),
        epoch=next(map(names.index, by_signal["epoch"]), None),
        rank=next(map(names.index, by_signal["rank"]), None) if habits.ranked else None,
        counters=tuple(map(names.index, by_signal["counter"] + by_signal["epoch"])),
        signals=tuple((signal, names.index(name), roles[name].scale) for signal, name in columns.items()),
        form=form,
        repeats=habits.repeats,
        doubtful=printed and rare and present < habits.names,
        rounded=rounded,
        missing=Missing.NO
        if stream
        else _missing(spool.shapes[index], by_signal["val_loss"], habits, choice.streams[0]),
    )


def lay_out(choice: ColumnChoice, spool: Spool) -> list[RowLayout]:
    owners: dict[int, tuple[Stream | None, _Habits]] = {}
    for stream in choice.streams:
        owners |= dict.fromkeys(stream.shapes, (stream, _habits(stream, choice, spool)))
    unowned = None, _habits(choice.streams[0], choice, spool)
    return [_layout(index, *owners.get(index, unowned), choice, spool) for index in range(len(spool.shapes))]
