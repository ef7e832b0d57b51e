"""What the guard did in an incident, read from its journal lines."""

from collections.abc import Sequence

from fp8guard.incidents.incident import Incident, by_hand, skipped_steps, targets, was_applied
from fp8guard.incidents.words import counted, listed, named, recipe_name
from fp8guard.record.jsonfiles import Json
from fp8guard.rules.catalog import ACTION_SPECS

_SETTINGS = {
    "restore-lr": "returned the learning rate to its schedule",
    "stop-clipping": "turned the attention clip off",
    "expect-change": "announced a change of the loss",
    "arm": "let the guard act",
    "disarm": "told the guard only to observe",
}


def decisive(incident: Incident) -> Json:
    """The line behind the strongest remedy. The first signal is often only a symptom of what it found."""
    lines = [
        event
        for event in incident.events
        if event["action"]
        and not is_trial_step(event)
        and "cause" not in event["signals"][:1]  # such a rule only acts on another's signal
    ]
    return max(lines or incident.events[:1], key=_strength)


def is_trial_step(event: Json) -> bool:
    """Such a skip is the price of a trial, and no remedy."""
    return bool(event.get("on_snapshot")) and event["action"] == "skip"


def _strength(event: Json) -> int:
    return ACTION_SPECS[event["action"]].strength if event["action"] in ACTION_SPECS else 0


def tensors_of(event: Json) -> list[str]:
    """Such as "mlp.up/input"."""
    tensors = event.get("tensors")
    return [str(name) for name in tensors] if isinstance(tensors, list) else []


def describe(incident: Incident) -> str:
    """Such as "skipped 2 updates and moved mlp.up to BF16", or "would have ..." for what was only seen."""
    acts = [event for event in incident.events if event["action"]]
    done = _phrases([event for event in acts if was_applied(event)])
    withheld = _phrases([e for e in acts if not was_applied(e) and e["action"] != "alert"])
    if withheld and is_replayed(incident):
        return f"would have {withheld}"
    if withheld:
        return "; ".join(filter(None, (done, f"only observing; would have {withheld}")))
    return done or ("would have " if is_replayed(incident) else "") + ACTION_SPECS["alert"].done


def is_replayed(incident: Incident) -> bool:
    return "point" in incident.events[0]


def _phrases(events: Sequence[Json]) -> str:
    by_action: dict[str, list[Json]] = {}
    for event in events:
        by_action.setdefault(event["action"], []).append(event)
    return listed([_phrase(action, lines) for action, lines in by_action.items()])


def _phrase(action: str, events: Sequence[Json]) -> str:
    layers = list(dict.fromkeys(layer for event in events for layer in targets(event)))
    if action == "skip":
        text = f"skipped {counted(sum(map(len, skipped_steps(events))), 'update')}"
        text += " to try older weights" if all(map(is_trial_step, events)) else ""
    elif action == "rollback" and all(event.get("trial") for event in events):
        text = "tried a rollback"
    elif action == "lr" and any(event.get("lasting_cut") for event in events):
        text = "cut the learning rate for good"
    elif action == "rollback":
        times = sum(event.get("count", 1) for event in events)
        text = "rolled back" if times == 1 else f"rolled back {times:,} times, last"
        restored = events[-1].get("restored_step")
        text = f"{text} to step {restored:,}" if isinstance(restored, int) else text.removesuffix(", last")
    elif action == "recipe" and isinstance(recipes := events[-1].get("recipes"), list):
        text = (
            f"moved {named(layers, 2) or 'all layers'} to {listed([recipe_name(str(to)) for to in recipes])}"
        )
    elif action in ACTION_SPECS:
        text = ACTION_SPECS[action].done.format(layers=named(layers, 2) or "all layers")
    else:
        text = _SETTINGS.get(action, f"taken the action {action}")
    if why := next((event["instead_of"] for event in events if event.get("instead_of")), None):
        text += f" (the guard {why})"
    return f"{text} (by hand)" if all(map(by_hand, events)) else text
