"""The journal, `events.jsonl`: one line an event, until one kind of event repeats without end.

Each (rule, action) has an allowance of bytes that refills with steps. Once it is spent, repeats are folded
into one line with `count`, `first_step` and the exact `steps`, written as soon as the allowance permits.
Meanwhile the open fold is in the live state, so that readers count it and a restart writes it.
"""

import math
import os
import re
import threading
import uuid
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fp8guard.record.jsonfiles import Json, append_lines, encode, jsonable, number
from fp8guard.rules.catalog import ACTION_SPECS, SIGNALS

INTERVENTION_BYTES = 2**20
NOTICE_BYTES = 2**17
BYTES_PER_STEP = 4
_MAX_UNWRITTEN = 10_000
_REPEATING_ACTIONS = frozenset(name for name, spec in ACTION_SPECS.items() if spec.folds)
_REPEATING_KINDS = ("warning", "recovered", "checkpoint", "repeat", "trial")
_SUMMED = ("steps_lost", "tokens_lost")


@dataclass
class _Allowance:
    capacity: int
    balance: int
    step: int
    fold: Json | None = None

    def refill(self, step: int) -> None:
        self.balance = min(self.capacity, self.balance + BYTES_PER_STEP * max(0, step - self.step))
        self.step = step

    def absorb(self, event: Json) -> None:
        """Folds are replaced, never changed, because the writer thread may be encoding one."""
        step = event["step"]
        if (old := self.fold) is None:
            opening = {"first_step": step, "first_time": event["time"], "fold": uuid.uuid4().hex[:12]}
            opening |= {"first_point": event["point"]} if "point" in event else {}
            self.fold = {**event, **opening, "count": 1, "steps": [[step, step]]}
            return
        *earlier, (first, last) = old["steps"]
        latest = [[first, step]] if last <= step <= last + 1 else [[first, last], [step, step]]
        fold = {**old, **event, "count": old["count"] + 1, "steps": earlier + latest}
        for name in ("layers", "tensors"):
            if old.get(name) and event.get(name) != old[name]:
                fold[name] = list(dict.fromkeys([*old[name], *(event.get(name) or ())]))
        for name in _SUMMED:
            if name in old and name in event:
                fold[name] = (old[name] or 0) + (event[name] or 0)
        self.fold = fold


class Journal:
    """The writer. `add` and `advance` only queue lines; `write` puts them in the file.

    The mutex that `add` takes is never held during a call on the file system.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._mutex, self._writing = threading.RLock(), threading.Lock()
        self._allowances: dict[tuple[str, ...], _Allowance] = {}
        self._unwritten: deque[bytes] = deque()
        self._unsynced = False
        self.dropped = 0

    def add(self, event: Json) -> None:
        event = jsonable(event)
        with self._mutex:
            allowance = self._allowance(event)
            if allowance is None:
                self._queue(event)
                return
            allowance.refill(event["step"])
            if allowance.balance > 0 and allowance.fold is None:
                allowance.balance -= self._queue(event)
            else:
                allowance.absorb(event)
                self._release(allowance)

    def _allowance(self, event: Json) -> _Allowance | None:
        action, applied = event["action"], event.get("applied", True)
        repeats = action in _REPEATING_ACTIONS or not applied or event.get("kind") in _REPEATING_KINDS
        if not repeats or event.get("source") == "operator":
            return None
        key = tuple(map(str, (event["rule"], action, applied, event.get("kind"))))
        if key not in self._allowances:
            capacity = INTERVENTION_BYTES if applied and action not in (None, "alert") else NOTICE_BYTES
            self._allowances[key] = _Allowance(capacity, capacity, event["step"])
        return self._allowances[key]

    def _release(self, allowance: _Allowance, *, force: bool = False) -> None:
        if allowance.fold and (force or allowance.balance > 0):
            allowance.balance -= self._queue(allowance.fold)
            allowance.fold = None

    def _queue(self, event: Json) -> int:
        line = encode(event)
        if len(self._unwritten) < _MAX_UNWRITTEN:
            self._unwritten.append(line)
        else:
            self.dropped += event.get("count", 1)
        return len(line)

    def advance(self, step: int, *, final: bool = False) -> None:
        """Queue the folds that the steps up to `step` have paid for, or all of them."""
        with self._mutex:
            for allowance in self._allowances.values():
                allowance.refill(max(step, allowance.step))
                self._release(allowance, force=final)

    def open_folds(self) -> list[Json]:
        with self._mutex:
            return [allowance.fold for allowance in self._allowances.values() if allowance.fold]

    def adopt(self, folds: Iterable[Json]) -> None:
        """Queue the open folds of a killed process."""
        with self._mutex:
            for fold in folds:
                self._queue(fold)

    @property
    def unwritten(self) -> int:
        return len(self._unwritten)

    def write(self) -> None:
        with self._writing:
            with self._mutex:
                lines = list(self._unwritten)
            if lines:
                append_lines(self._path, b"".join(lines))
                with self._mutex:
                    for _ in lines:
                        self._unwritten.popleft()
                self._unsynced = True

    def sync(self) -> None:
        """Make written lines survive a power cut too. Too slow for the step path."""
        if self._unsynced:
            self._unsynced = False
            with self._path.open("ab") as file:
                os.fsync(file.fileno())


def unwritten_folds(state: Json, events: Iterable[Json]) -> list[Json]:
    """The open folds in a live state that the journal does not have yet."""
    folds = state.get("folds")
    if not folds or not isinstance(folds, list):
        return []
    written = {str(event.get("fold")) for event in events}
    return [fold for fold in folds if isinstance(fold, dict) and str(fold.get("fold")) not in written]


def _signals(line: Json) -> list[str]:
    """The signals that decided. Release 0.1 wrote them only into the reason."""
    if isinstance(given := line.get("signals"), list):
        return [str(name) for name in given]
    words = dict.fromkeys(re.findall(r"\w+", str(line.get("reason"))))
    return [word for word in words if word in SIGNALS or word == "cause"]


def _subject(line: Json, signals: list[str]) -> str | None:
    """What `value` is the value of. Release 0.1 wrote that too only into the reason."""
    if "subject" in line:
        return str(line["subject"])
    first, value, *_ = [*str(line.get("reason")).split(), "", ""]
    return first if signals == [first] and not math.isnan(number(value)) else None


def checked(line: Json) -> Json | None:
    """A journal line with the fields that readers rely on, or None if it is no event."""
    if type(line.get("step")) is not int:
        return None
    event = dict(line)
    for name in ("rule", "action"):
        event[name] = None if line.get(name) is None else str(line[name])
    layers = line.get("layers")
    event["layers"] = [str(name) for name in layers] if isinstance(layers, list) else []
    event["signals"] = _signals(line)
    event["subject"] = _subject(line, event["signals"])
    time = number(line.get("time"))
    event["time"] = time if 0 <= time < 2**36 else 0.0
    for name in ("count", "first_step", "point", "first_point", "shift", "cooldown", *_SUMMED):
        if name in line and not (type(line[name]) in (int, float) and 0 <= line[name] < 2**63):
            del event[name]
    return event
