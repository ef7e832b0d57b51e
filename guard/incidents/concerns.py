"""What still stands against a run. An alert fires once and cools down, so silence alone is not health."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fp8guard.incidents.incident import QUIET_STEPS, Incident, by_process, name_layers
from fp8guard.incidents.levels import acceptance
from fp8guard.record.jsonfiles import Json, number
from fp8guard.rules.catalog import BLINDNESS_SIGNALS, SIGNALS

KINDS = ("blind", "nonfinite", "loss-raised", "alert", "rate-cut", "rules-invalid")
_ALERTS_NAMED = 3


@dataclass(frozen=True)
class Concern:
    kind: str
    """One of `KINDS`."""
    text: str
    rules: tuple[str, ...] = ()
    """Those whose latest alert is about it."""


def standing(state: Json, events: Sequence[Json], incidents: Sequence[Incident]) -> list[Concern]:
    """`events` and `incidents` are those of the present run."""
    signals, latest = state.get("run", {}), by_process(events)[-1]
    return [
        *_blindness(signals, latest),
        *_nonfinite(signals),
        *_raised_loss(state, events, incidents),
        *_alerts(state, incidents),
        *_rate_cut(signals, events),
        *_invalid_rules(latest),
    ]


def _blindness(signals: dict[str, float], events: Sequence[Json]) -> Iterator[Concern]:
    alerted = {event["rule"] for event in events if event.get("source") == "guard"}
    if "no-fp8-layers" in alerted:
        yield Concern("blind", "The model has no FP8 layer.", ("no-fp8-layers",))
    if "unjudged-update" in alerted:
        yield Concern(
            "blind", "The optimizer has made updates that the guard did not judge.", ("unjudged-update",)
        )
    if "no-loss" in alerted and "loss" not in signals:
        yield Concern("blind", "The guard is given no loss to watch.", ("no-loss",))
    for name in BLINDNESS_SIGNALS:
        if signals.get(name, 0) > 0:
            rules = [e["rule"] for e in events if e["action"] and name in e["signals"]]
            # Where no rule has answered the flag, the guard alerts under its name.
            yield Concern("blind", SIGNALS[name].blindness, tuple(rules[-1:] or [name.replace("_", "-")]))


def _nonfinite(signals: dict[str, float]) -> Iterator[Concern]:
    if signals.get("nonfinite", 0) > 0 or not math.isfinite(signals.get("loss", 0)):
        yield Concern("nonfinite", "The latest loss or gradient is not finite.")


def _raised_loss(state: Json, events: Sequence[Json], incidents: Sequence[Incident]) -> Iterator[Concern]:
    """It stands until the loss is back, or a person says that the change was meant."""
    announced = max((e["step"] for e in events if e.get("kind") == "expect-change"), default=-1)
    for one in incidents:
        if one.outcome != "raised" or one.loss is None or one.last_step < announced:
            continue
        # The latest level still holds earlier losses for a few steps after a rise.
        settled = state.get("step", 0) > one.last_step + QUIET_STEPS
        level = state.get("loss_level", one.loss.after) if settled else one.loss.after
        if level > one.loss.bar:
            line = acceptance(one)
            text = (
                f"The loss stayed high after step {one.first_step}: {level:.4g}, from {one.loss.before:.4g}."
            )
            yield Concern("loss-raised", f"{text} {why_accepted(line)}" if line else text)
            return


def why_accepted(line: Json) -> str:
    if line.get("no_trial"):
        return f"The guard accepted it because it could not try older weights: {line['no_trial']}."
    present, older = number(line.get("present_loss")), number(line.get("snapshot_loss"))
    return (
        f"The guard accepted it because the weights of step {line.get('snapshot_step')} did not bring it "
        f"back: they gave {older:.4g}, and the present ones {present:.4g}."
    )


def _alerts(state: Json, incidents: Sequence[Incident]) -> Iterator[Concern]:
    """Those that nothing has answered, and whose rule is still cooling down."""
    step, cured = state.get("step", 0), {*state.get("bf16_layers", ()), *state.get("recipes", ())}
    clip = state.get("attention_clip", {})
    found: dict[str, Json] = {}
    for one in incidents:
        if one.actions.get("rollback") and one.applied:
            found = {rule: line for rule, line in found.items() if "loss" not in line["signals"]}
        if set(one.actions) != {"alert"} or one.outcome == "raised":
            continue
        for line in one.events:
            if line.get("cooldown", 0) > QUIET_STEPS and set(line["signals"]).isdisjoint(BLINDNESS_SIGNALS):
                found[line["rule"]] = line
    lines = [
        line
        for line in found.values()
        if line["step"] <= step + QUIET_STEPS  # or a restart has taken its step back
        and step <= line["step"] + line["cooldown"] + QUIET_STEPS
        and not (line["layers"] and cured.issuperset(line["layers"]))
        and not ("layer_attention_logit" in line["signals"] and clip.get("on") and not clip["refused"])
    ]
    names = [
        line["rule"]
        + (f" in {name_layers(line['layers'], 1)}" if line["layers"] else "")
        + f" (step {line['step']})"
        for line in lines
    ]
    if names:
        these = "this alert" if len(names) == 1 else "these alerts"
        text = f"Nothing has mended {these}: {name_layers(names, _ALERTS_NAMED)}."
        yield Concern("alert", text, tuple(line["rule"] for line in lines))


def _rate_cut(signals: dict[str, float], events: Sequence[Json]) -> Iterator[Concern]:
    if (factor := signals.get("lr_factor", 1)) < 1 and any(line.get("lasting_cut") for line in events):
        yield Concern("rate-cut", f"The guard has cut the learning rate to {factor:.0%} of the schedule's.")


def _invalid_rules(events: Sequence[Json]) -> Iterator[Concern]:
    edits = [event for event in events if event["rule"] == "rules-invalid" or event.get("kind") == "rules"]
    if edits and edits[-1]["action"]:
        text = f"The rules as edited at step {edits[-1]['step']} are wrong, so the old ones still apply."
        yield Concern("rules-invalid", text, ("rules-invalid",))
