"""An incident: what set the guard off, what it did, and how that ended."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fp8guard.ranges import merged
from fp8guard.record.jsonfiles import Json, number
from fp8guard.rules.catalog import ACTION_SPECS

QUIET_STEPS = 50
"""An incident is over when the guard says so, or after this many steps without a further action."""


@dataclass(frozen=True)
class LossLevels:
    """The loss around an incident. `before` and `after` are medians."""

    before: float
    peak: float
    after: float
    bar: float
    """A level above this counts as raised."""
    came_back: bool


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
    """How often each action was taken, in order of first use. A skip counts once a step."""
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
    """One of "ongoing", "recovered", "raised" (the loss stayed high), "quiet" (the rules fell silent with
    nothing done, which proves no recovery), "stopped" (by the guard), "unresolved" (the process ended first)
    and "commanded" (a person asked for the action)."""
    recovered_step: int | None
    events: tuple[Json, ...]
    origin: str | None = None
    """The layer in which a corrupt value or a NaN was first seen. The other layers are its victims."""
    loss: LossLevels | None = None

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


def by_hand(event: Json) -> bool:
    return event.get("source") in ("operator", "user")


def targets(event: Json) -> list[str]:
    """The layers that a line's action was taken on."""
    named = event.get("targets")
    return [str(layer) for layer in (named if isinstance(named, list) else event["layers"])]


def by_process(events: Iterable[Json]) -> list[list[Json]]:
    processes: list[list[Json]] = [[]]
    for event in events:
        if event.get("kind") == "start" and processes[-1]:
            processes.append([])
        processes[-1].append(event)
    return processes


def skipped_steps(events: Iterable[Json], *, by_rollbacks: bool = False) -> list[range]:
    """The steps whose update these lines of one process drop. Several rules may drop the same one."""
    spans = []
    for event in events:
        rolls_back = by_rollbacks and event["action"] == "rollback" and not by_hand(event)
        if event["action"] == "skip" or rolls_back:
            try:
                spans += [(int(first), int(last)) for first, last in event["steps"]]  # a folded line
            except (KeyError, TypeError, ValueError):
                spans.append((event["step"], event["step"]))
    return [range(*each) for each in merged((first, last + 1) for first, last in spans)]


def count_actions(events: Iterable[Json], *, by_rollbacks: bool = False) -> dict[str, int]:
    """With `by_rollbacks`, the update that a rule's rollback drops is a skip too."""
    counts: Counter[str] = Counter()
    for lines in by_process(events):
        for event in lines:
            if event["action"]:
                counts[event["action"]] += 0 if event["action"] == "skip" else int(event.get("count", 1))
        if skipped := skipped_steps(lines, by_rollbacks=by_rollbacks):
            counts["skip"] += sum(map(len, skipped))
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


def shows_damage(event: Json) -> bool:
    """Whether a line is about a corrupt value itself, and not about what that did further on."""
    tensors = event.get("tensors")
    in_weight = isinstance(tensors, list) and str(tensors[:1] and tensors[0]).endswith("/weight")
    jumped = in_weight and "amax" in event["signals"] and event["action"] == "rollback"
    return jumped or "corrupt_state" in event["signals"]


def _origins(acts: Sequence[Json]) -> list[str]:
    """A corrupt value says more than the place where a NaN was first seen."""
    damaged = [(e["layers"] or [e.get("first_bad_layer")])[0] for e in acts if shows_damage(e)]
    return [str(layer) for layer in [*damaged, *(e.get("first_bad_layer") for e in acts)] if layer]


def build(events: Sequence[Json], outcome: str, recovered_step: int | None, *, diagnosed: bool) -> Incident:
    """Every line of a step carries that step's cause and origin, so only `diagnosed` lines may claim them."""
    acts = [event for event in events if event["action"]]
    first, applied = acts[0], [event for event in acts if was_applied(event)]
    intervened = any(event["action"] != "alert" for event in applied) or len(applied) == len(acts)
    if outcome == "recovered" and all(event["action"] == "alert" for event in applied):
        outcome, recovered_step = "quiet", None
    start = number(first.get("first_time"), first["time"])
    finding = main_finding(events) if diagnosed else None
    origins = _origins(acts)[:1] if diagnosed else []
    located = next((event for event in acts if isinstance(event.get("rank"), int)), {})
    named = [
        layer for event in acts for layer in event["layers"] or (targets(event) if by_hand(event) else ())
    ]
    return Incident(
        id=f"{first_step(first)}-{start * 1000:.0f}",
        first_step=first_step(first),
        last_step=max(event["step"] for event in acts),
        start_time=start,
        end_time=max(event["time"] for event in events),
        rule=first["rule"] or first["action"],
        reason=str(first.get("reason") or first.get("message") or ""),
        rules=tuple(dict.fromkeys(event["rule"] for event in acts if event["rule"])),
        layers=tuple(dict.fromkeys(origins + named)),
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
        origin=origins[0] if origins else None,
    )
