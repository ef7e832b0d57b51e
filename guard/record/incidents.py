"""Group journal lines into incidents: what set the guard off, what it did, and how that ended."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fp8guard.record.jsonfiles import Json, number
from fp8guard.rules.catalog import ACTION_SPECS

QUIET_STEPS = 50
"""An incident is over when the guard says so, or after this many steps without a further action."""
_OPENING = frozenset(name for name, spec in ACTION_SPECS.items() if spec.opens_incident)


@dataclass(frozen=True)
class Incident:
    id: str
    """Unique in its run, and the same however often the journal is read."""
    first_step: int
    last_step: int
    """The step of the last action."""
    start_time: float
    end_time: float
    rule: str
    reason: str
    """The first signal: the rule that fired first, and its value against its threshold."""
    rules: tuple[str, ...]
    layers: tuple[str, ...]
    """Every layer named, the first one to go wrong first."""
    actions: dict[str, int]
    """How often each action was taken, in order of first use."""
    applied: bool
    """False if the guard only observed: `actions` is what it would have done."""
    cause: str | None
    """What was diagnosed for the strongest action. Other lines may have causes of their own."""
    rank: int | None
    host: str | None
    steps_lost: int
    """Steps undone by rollbacks. Skipped updates are in `actions`."""
    tokens_lost: int
    outcome: str
    """One of "ongoing", "recovered", "quiet" (the rules fell silent with nothing done, which proves no
    recovery), "stopped" (by the guard) and "unresolved" (the process ended first)."""
    recovered_step: int | None
    events: tuple[Json, ...]

    @property
    def summary(self) -> str:
        """One line, such as "step 120: overflow in mlp.up (overflow_ratio 40 > 16); skip x2; recovered"."""
        steps = f"steps {self.first_step}-{self.last_step}"
        steps = f"step {self.first_step}" if self.first_step == self.last_step else steps
        where = f" in {name_layers(self.layers)}" if self.layers else ""
        reason = f" ({self.reason})" if self.reason else ""
        actions = ", ".join(
            name if count == 1 else f"{name} x{count}" for name, count in self.actions.items()
        )
        parts = [f"{steps}: {self.rule}{where}{reason}", actions if self.applied else f"observed: {actions}"]
        parts += [f"cause {self.cause}"] if self.cause else []
        parts += [f"{self.steps_lost} steps lost"] if self.steps_lost else []
        return "; ".join([*parts, self.outcome])


def name_layers(layers: Sequence[str], most: int = 2) -> str:
    more = f" and {len(layers) - most} more" if len(layers) > most else ""
    return ", ".join(layers[:most]) + more


def first_step(event: Json) -> int:
    """A folded line stands for `count` events, from `first_step` to `step`."""
    return int(event["first_step" if "first_step" in event else "step"])


def was_applied(event: Json) -> bool:
    return event.get("applied") is not False


def count_actions(events: Iterable[Json]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for event in events:
        if event["action"]:
            counts[event["action"]] += int(event.get("count", 1))
    return dict(counts)


def total(events: Iterable[Json], field: str) -> int:
    """The sum of `steps_lost` or `tokens_lost` over the rollbacks that really happened."""
    return int(sum(e.get(field, 0) for e in events if e["action"] == "rollback" and was_applied(e)))


def main_finding(events: Iterable[Json]) -> Json | None:
    """The diagnosed line with the strongest action. Faults that come close together share an incident."""

    def weight(event: Json) -> tuple[int, bool]:
        spec = ACTION_SPECS.get(event["action"])
        return spec.strength if spec else 0, event["cause"] != "unknown"

    return max((event for event in events if event.get("cause")), key=weight, default=None)


def group(events: Sequence[Json], step: int | None, running: bool) -> list[Incident]:
    """The incidents of a run that has reached `step`, oldest first."""
    sessions: list[list[Json]] = [[]]
    for event in events:
        if event.get("kind") == "start" and sessions[-1]:
            sessions.append([])
        sessions[-1].append(event)
    incidents = []
    for session in sessions:
        reached = max((event["step"] for event in session), default=0)
        if session is sessions[-1]:
            incidents += _in_session(session, max(reached, step or 0), running)
        else:
            incidents += _in_session(session, reached, False)
    return incidents


def _in_session(events: list[Json], reached: int, running: bool) -> list[Incident]:
    incidents: list[Incident] = []
    members: list[Json] = []
    last = 0
    for event in sorted(events, key=first_step):  # a folded line is written late
        if members and first_step(event) > last + QUIET_STEPS and event.get("kind") != "recovered":
            incidents.append(_build(members, "recovered", last + 1))
            members = []
        by_hand = event.get("source") in ("operator", "user")
        if event["action"] in _OPENING and (members or not by_hand):
            last = max(last, event["step"]) if members else event["step"]
            members.append(event)
        elif members and (event["action"] or event.get("kind") == "recovered"):
            members.append(event)
            if event.get("kind") == "recovered" and first_step(event) >= last:
                incidents.append(_build(members, "recovered", first_step(event)))
                members = []
    if not members:
        return incidents
    if any(event["action"] == "stop" and was_applied(event) for event in members):
        return [*incidents, _build(members, "stopped", None)]
    if reached > last + QUIET_STEPS:
        return [*incidents, _build(members, "recovered", last + 1)]
    return [*incidents, _build(members, "ongoing" if running else "unresolved", None)]


def _build(events: list[Json], outcome: str, recovered_step: int | None) -> Incident:
    first = events[0]
    acts = [event for event in events if event["action"]]
    applied = [event for event in acts if was_applied(event)]
    intervened = any(event["action"] != "alert" for event in applied) or len(applied) == len(acts)
    if outcome == "recovered" and all(event["action"] == "alert" for event in applied):
        outcome, recovered_step = "quiet", None
    start = number(first.get("first_time"), first["time"])
    finding = main_finding(events)
    located = next((event for event in acts if isinstance(event.get("rank"), int)), {})
    return Incident(
        id=f"{first_step(first)}-{start * 1000:.0f}",
        first_step=first_step(first),
        last_step=max(event["step"] for event in acts),
        start_time=start,
        end_time=max(event["time"] for event in events),
        rule=first["rule"] or first["action"],
        reason=str(first.get("reason") or first.get("message") or ""),
        rules=tuple(dict.fromkeys(event["rule"] for event in acts if event["rule"])),
        layers=tuple(dict.fromkeys(layer for event in events for layer in event["layers"])),
        actions=count_actions(applied if intervened else acts),
        applied=intervened,
        cause=str(finding["cause"]) if finding else None,
        rank=located.get("rank"),
        host=str(located["host"]) if located.get("host") else None,
        steps_lost=total(events, "steps_lost"),
        tokens_lost=total(events, "tokens_lost"),
        outcome=outcome,
        recovered_step=recovered_step,
        events=tuple(events),
    )
