"""What still stands against a run. An alert fires once and cools down, so silence alone is not health."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fp8guard.incidents.alerts import Alert
from fp8guard.incidents.incident import QUIET_STEPS, Incident, by_process, name_layers
from fp8guard.incidents.levels import acceptance
from fp8guard.incidents.words import figure, sentence
from fp8guard.record.jsonfiles import Json, number
from fp8guard.rules.catalog import BLINDNESS_SIGNALS, SIGNALS, blames_device

KINDS = ("blind", "nonfinite", "loss-raised", "alert", "gpu", "rate-cut", "rules-invalid")
_ALERTS_NAMED = 3


@dataclass(frozen=True)
class Concern:
    kind: str
    """One of `KINDS`."""
    text: str
    rules: tuple[str, ...] = ()
    """Those whose latest alert is about it."""
    incidents: tuple[str, ...] = ()
    """The ids of those that led to it."""


def standing(
    state: Json, events: Sequence[Json], incidents: Sequence[Incident], alerts: Sequence[Alert]
) -> list[Concern]:
    """`events` and `incidents` are those of the present run."""
    signals, latest = state.get("run", {}), by_process(events)[-1]
    found = [
        *_blindness(signals, latest),
        *_nonfinite(signals),
        *_faulty_gpus(latest),
        *_raised_loss(state, events, incidents),
        *_alerts([alert for alert in alerts if alert.stands]),
        *_rate_cut(signals, incidents),
        *_invalid_rules(latest),
    ]
    ids = {rule: one.id for one in incidents for rule in one.rules}
    return [
        replace(one, incidents=one.incidents or tuple(ids[rule] for rule in one.rules if rule in ids))
        for one in found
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


def faulty_ranks(events: Sequence[Json]) -> dict[int, Json]:
    """The ranks of the latest process whose results were wrong where their replicas' were right."""
    lines = (line for line in by_process(events)[-1] if blames_device(line["signals"]))
    return {line["rank"]: line for line in lines if type(line.get("rank")) is int}


def _faulty_gpus(events: Sequence[Json]) -> Iterator[Concern]:
    for rank, line in faulty_ranks(events).items():
        text = f"Rank {rank} on {line.get('host')} has computed wrong results. Restart without its GPU."
        yield Concern("gpu", text, (line["rule"],))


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
            yield Concern(
                "loss-raised", f"{text} {why_accepted(line)}" if line else text, incidents=(one.id,)
            )
            return


def why_accepted(line: Json) -> str:
    if line.get("no_trial"):
        return f"The guard accepted it because it could not try older weights: {line['no_trial']}."
    present, older = number(line.get("present_loss")), number(line.get("snapshot_loss"))
    return (
        f"The guard accepted it because the weights of step {line.get('snapshot_step')} did not bring it "
        f"back: they gave {older:.4g}, and the present ones {present:.4g}."
    )


def _alerts(alerts: Sequence[Alert]) -> Iterator[Concern]:
    if alerts:
        these = "this alert" if len(alerts) == 1 else "these alerts"
        text = f"Nothing has mended {these}: {name_layers(list(map(_alert, alerts)), _ALERTS_NAMED)}."
        rules, ids = tuple(one.line["rule"] for one in alerts), tuple(one.incident for one in alerts)
        readings = [sentence(said) for one in alerts[:_ALERTS_NAMED] if (said := _reading(one))]
        yield Concern("alert", " ".join([text, *readings]), rules, ids)


def _alert(alert: Alert) -> str:
    line = alert.line
    where = f" in {name_layers(line['layers'], 1)}" if line["layers"] else ""
    return f"{line['rule']}{where} (step {line['step']})"


def _reading(alert: Alert) -> str:
    if math.isnan(alert.reading):
        return ""
    name = str(alert.line["subject"]).removeprefix("layer_").replace("_", " ")
    limit = number(alert.line["threshold"])
    against = "" if limit == alert.reading else f", against a limit of {figure(limit, alert.reading)}"
    return f"the latest {name} is {figure(alert.reading, limit)}{against}"


def _rate_cut(signals: dict[str, float], incidents: Sequence[Incident]) -> Iterator[Concern]:
    cuts = [(one, line) for one in incidents for line in one.events if line.get("lasting_cut")]
    if (factor := signals.get("lr_factor", 1)) < 1 and cuts:
        one, line = cuts[-1]
        why = (
            "the run diverged at the full rate"
            if "divergences" in line["signals"]
            else f"of the rule {line['rule']}"
        )
        text = (
            f"The guard has cut the learning rate to {factor:.0%} of the schedule's, "
            f"at step {line['step']}, because {why}."
        )
        yield Concern("rate-cut", text, incidents=(one.id,))


def _invalid_rules(events: Sequence[Json]) -> Iterator[Concern]:
    edits = [event for event in events if event["rule"] == "rules-invalid" or event.get("kind") == "rules"]
    if edits and edits[-1]["action"]:
        text = f"The rules as edited at step {edits[-1]['step']} are wrong, so the old ones still apply."
        yield Concern("rules-invalid", text, ("rules-invalid",))
