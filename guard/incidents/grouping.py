"""Sort journal lines into runs and incidents, so that each incident tells of one matter."""

from collections.abc import Iterator, Sequence

from fp8guard.incidents.incident import (
    QUIET_STEPS,
    Incident,
    build,
    by_hand,
    by_process,
    first_step,
    was_applied,
)
from fp8guard.record.jsonfiles import Json
from fp8guard.rules.catalog import ACTION_SPECS, SIGNALS

CLOSE_STEPS = 7
"""What another rule does within this many steps of an alert belongs to the same incident."""
_OPENING = frozenset(name for name, spec in ACTION_SPECS.items() if spec.opens_incident)
_FOLLOWING = ("repeat", "trial", "recovered")
_MAIN = ("faults", "")
_COMMANDS = {"lr": "restore-lr", "clip": "stop-clipping", "expect-change": "expect-change"}


def split_runs(events: list[Json], started: float | None) -> tuple[list[Json], list[Json]]:
    """The lines of earlier runs, and those of the run whose first process `started` then."""
    if started is None:
        return [], events
    # The nearest in time, since an earlier process may have had another clock.
    starts = [(e["time"] - started, -i) for i, e in enumerate(events) if e.get("kind") == "start"]
    first = -min((start for start in starts if start[0] >= 0), default=(0, 0))[1]
    if not any(event.get("kind") == "start" for event in events[:first]):
        return [], events
    return events[:first], events[first:]


def group(events: Sequence[Json], step: int | None, *, running: bool) -> list[Incident]:
    """The incidents and commands of a run that has reached `step`, oldest first."""
    incidents, processes = [], by_process(events)
    for lines in processes:
        latest = lines is processes[-1]
        reached = max(map(_position, lines), default=0)
        if latest and not any("point" in line for line in lines):
            reached = max(reached, step or 0)
        found = [
            one
            for matter, own in _matters(lines).items()
            for one in _incidents(own, matter, reached, running and latest)
        ]
        incidents += sorted(found, key=lambda one: (one.first_step, one.start_time))
    return incidents


def _position(event: Json) -> int:
    """A replayed log may have a point only every many steps, so there distances count points."""
    return int(event["point" if "point" in event else "step"])


def _start(event: Json) -> int:
    return next((int(event[name]) for name in ("first_point", "point") if name in event), first_step(event))


def _is_warning(event: Json) -> bool:
    """An alert on a matter of its own, unlike one on the loss, which any fault may move."""
    if event["action"] != "alert" or event.get("escalated"):
        return False
    signals = [SIGNALS[name] for name in event["signals"] if name in SIGNALS]
    own = any(signal.advice for signal in signals) and not any(signal.spreads for signal in signals)
    return own or event.get("source") == "guard"


def _as_command(event: Json) -> Json:
    """An operator's command that changes a setting is journalled as a note, and told like any other."""
    kind = str(event.get("kind"))
    name = ("arm" if event.get("mode") == "enforce" else "disarm") if kind == "mode" else _COMMANDS.get(kind)
    return {**event, "action": name} if name and event.get("source") == "operator" else event


def _matters(events: Sequence[Json]) -> dict[tuple[str, str], list[Json]]:
    """Each kind of command and each rule that only warns is a matter apart from the faults of training."""
    events = list(map(_as_command, events))
    acts = [event for event in events if event["action"]]
    warning = {e["rule"] for e in acts} - {e["rule"] for e in acts if not _is_warning(e)}
    matters: dict[tuple[str, str], list[Json]] = {}
    for event in sorted(events, key=first_step):  # a folded line is written late
        if not event["action"] and event.get("kind") not in _FOLLOWING:
            continue
        rule = event["rule"] or str(event.get("repeats"))
        if event["action"] and by_hand(event):
            matter = "commanded", event["action"]
        else:
            matter = ("warning", rule) if rule in warning else _MAIN
        matters.setdefault(matter, []).append(event)
    return matters


class _Open:
    """The lines of an incident that has not ended."""

    def __init__(self) -> None:
        self.lines: list[Json] = []
        self.acted = self.acted_step = self._seen = 0
        self._rules: set[str | None] = set()
        self._remedied = False

    def add(self, event: Json, *, opens: bool) -> None:
        self.lines.append(event)
        if opens:
            self.acted = max(self.acted, _position(event))
            self.acted_step = max(self.acted_step, event["step"])
            self._rules.add(event["rule"])
            self._remedied |= event["action"] != "alert"
        if opens or "count" not in event:
            self._seen = max(self._seen, _position(event))

    def is_close(self, event: Json) -> bool:
        return _start(event) <= self._seen + CLOSE_STEPS

    def _has_another_cause(self, event: Json) -> bool:
        """A bad batch that was skipped has left nothing behind, so damage after healthy steps is new."""
        skipped = all(line.get("cause") == "data" and line["action"] == "skip" for line in self.lines)
        return skipped and event.get("cause") in ("weights", "precision") and _start(event) > self._seen + 1

    def takes(self, event: Json) -> bool:
        """After a remedy, the guard says when healthy steps have followed. After an alert, nobody does."""
        if self._has_another_cause(event):
            return False
        related = self._remedied or event["rule"] in self._rules or self.is_close(event)
        return related and _start(event) <= self.acted + QUIET_STEPS


def _incidents(
    events: list[Json], matter: tuple[str, str], reached: int, running: bool
) -> Iterator[Incident]:
    commanded, current = matter[0] == "commanded", _Open()

    def end(outcome: str, step: int | None = None) -> Incident:
        outcome, step = ("commanded", None) if commanded else (outcome, step)
        return build(current.lines, outcome, step, diagnosed=matter == _MAIN)

    for event in events:
        if event.get("kind") == "recovered":
            if current.lines and _start(event) >= current.acted:
                current.lines.append(event)
                yield end("recovered", first_step(event))
                current = _Open()
            continue
        opens = commanded or event["action"] in _OPENING
        belongs = bool(current.lines) and (current.is_close if commanded else current.takes)(event)
        if opens and current.lines and not belongs:
            yield end("recovered", current.acted_step + 1)
            current = _Open()
        if opens or belongs:
            current.add(event, opens=opens)
    if not current.lines:
        return
    if any(event["action"] == "stop" and was_applied(event) for event in current.lines):
        yield end("stopped")
    elif reached > current.acted + QUIET_STEPS:
        yield end("recovered", current.acted_step + 1)
    else:
        yield end("ongoing" if running else "unresolved")
