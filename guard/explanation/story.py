"""One incident in a few plain lines."""

from dataclasses import dataclass

import numpy as np

from fp8guard.explanation import actions
from fp8guard.explanation.advice import advise
from fp8guard.explanation.words import counted, listed, named, sentence
from fp8guard.record import Incident, RunReader, RunSeries, jsonable
from fp8guard.record.incidents import QUIET_STEPS, first_step, main_finding, was_applied
from fp8guard.record.jsonfiles import Json

_CAUSES = {
    "transient": "Transient: the same computation was healthy when repeated",
    "precision": "Precision: the batch is healthy outside FP8",
    "weights": "Weights: the batch is healthy on the last trusted snapshot",
    "data": "Data: the batch is no better in another precision or on trusted weights",
    "unknown": "Unknown",
}
_LOSSES_COMPARED = 8
_FIELDS = (
    *("id", "first_step", "last_step", "start_time", "rule", "rules", "reason", "layers", "actions"),
    *("applied", "cause", "rank", "host", "steps_lost", "tokens_lost", "outcome", "recovered_step"),
)


@dataclass(frozen=True)
class Explanation:
    incident: Incident
    title: str
    """Such as "Step 120: overflow in mlp.up"."""
    lines: dict[str, str]
    """By label: Signal, Then, Action, Cause, Evidence, Lost, Outcome and Change, as far as they are known."""

    @property
    def text(self) -> str:
        """Plain text, in which names are as the user gave them: escape it for wherever it goes."""
        return "\n".join([self.title, *(f"{label}: {text}" for label, text in self.lines.items())])

    def to_json(self) -> Json:
        facts = {name: getattr(self.incident, name) for name in _FIELDS}
        lines = {label.lower(): text for label, text in self.lines.items()}
        data: Json = jsonable({**facts, "title": self.title, "explanation": lines})
        return data


def explain(
    incident: Incident,
    *,
    distributed: bool = False,
    loss: RunSeries | None = None,
    tokens: RunSeries | None = None,
) -> Explanation:
    """`distributed` names the rank. The run's `loss` and `tokens` add to the outcome and to what was lost."""
    first, last = incident.first_step, incident.last_step
    steps = f"Step {first:,}" if first == last else f"Steps {first:,} to {last:,}"
    layers = _layers(incident.events[0])
    where = f" in {named(layers, 1)}" if layers else ""
    turns = _turns(incident)
    where += "".join(
        f", then {event['rule']}"
        + (f" in {named(event['layers'], 1)}" if event["layers"] and not layers else "")
        for event in turns
    )
    lines = {
        "Signal": _signal(incident.events[0], distributed),
        "Then": " ".join(f"At step {first_step(e):,}, {_signal(e, distributed)}" for e in turns),
        "Action": sentence(actions.describe(incident)),
        **_cause(incident),
        "Lost": _lost(incident, tokens),
        "Outcome": _outcome(incident) + (_loss_around(incident, loss) if loss else ""),
        "Change": advise(incident),
    }
    return Explanation(incident, f"{steps}: {incident.rule}{where}", {k: v for k, v in lines.items() if v})


def explain_run(reader: RunReader, incidents: list[Incident] | None = None) -> list[Explanation]:
    """All of a run's incidents, oldest first, or those given."""
    incidents = reader.incidents() if incidents is None else incidents
    if not incidents:
        return []
    distributed = reader.info().get("world_size", 1) != 1
    start = max(0, min(incident.first_step for incident in incidents) - QUIET_STEPS)
    stop = max(incident.last_step for incident in incidents) + 2 * QUIET_STEPS
    loss, tokens = (reader.run_series(name, start=start, stop=stop) for name in ("loss", "tokens"))
    return [explain(incident, distributed=distributed, loss=loss, tokens=tokens) for incident in incidents]


def _layers(event: Json) -> list[str]:
    """A NaN spreads to every later layer, so the one where it began is the one to name."""
    origin = event.get("first_bad_layer")
    return [str(origin)] if origin else list(event["layers"])


def _signal(event: Json, distributed: bool) -> str:
    reason = str(event.get("reason") or event.get("message") or f"rule {event['rule']} fired")
    text = reason.removesuffix(".")
    if places := actions.tensors_of(event) or event["layers"]:
        text += f" in {named(places, 2)}"
    if distributed and event.get("rank") is not None:
        text += f", on rank {event['rank']}" + (f" ({event['host']})" if event.get("host") else "")
    return f"{text}."


def _turns(incident: Incident) -> list[Json]:
    """The later lines that changed its course: the decisive one, what led to its cause, and a stop."""
    stops = [event for event in incident.events if event["action"] == "stop"]
    finding = main_finding(incident.events)
    diagnosed = [e for e in incident.events if finding and e["action"] and _same_finding(e, finding)]
    by_rule = {event["rule"]: event for event in [*stops[:1], *diagnosed[:1], actions.decisive(incident)]}
    return sorted((e for rule, e in by_rule.items() if rule != incident.events[0]["rule"]), key=first_step)


def _same_finding(event: Json, finding: Json) -> bool:
    return (event["step"], event.get("cause")) == (finding["step"], finding["cause"])


def _cause(incident: Incident) -> dict[str, str]:
    """The cause behind the strongest action, and then each other cause that was found."""
    if (main := main_finding(incident.events)) is None:
        return {}
    findings = {str(main["cause"]): main}
    for event in incident.events:
        if event.get("cause") and event["cause"] != "unknown":
            findings.setdefault(str(event["cause"]), event)
    texts = []
    for cause, finding in findings.items():
        notes = [f"step {first_step(finding):,}"] if len(findings) > 1 else []
        notes += [f"batch {finding['batch']}"] if finding.get("batch") is not None else []
        texts.append(_CAUSES.get(cause, cause) + (f" ({', '.join(notes)})." if notes else "."))
    evidence = next(
        (e["evidence"] for e in incident.events if _same_finding(e, main) and e.get("evidence")), ""
    )
    return {"Cause": " ".join(texts), "Evidence": sentence(str(evidence)) if evidence else ""}


def _lost(incident: Incident, tokens: RunSeries | None) -> str:
    if not incident.applied or set(incident.actions) == {"alert"}:
        return ""
    skipped = actions.skipped_steps([event for event in incident.events if was_applied(event)])
    parts = []
    if skipped:
        each = [tokens.values[_exact(tokens, s.start, s.stop)] for s in skipped] if tokens else []
        dropped = sum(float(values[np.isfinite(values)].sum()) for values in each)
        parts.append(counted(sum(map(len, skipped)), "skipped update") + _tokens(dropped))
    if incident.steps_lost:
        parts.append(f"{counted(incident.steps_lost, 'step')} rolled back{_tokens(incident.tokens_lost)}")
    return sentence(listed(parts) or "no steps")


def _tokens(count: float) -> str:
    return f" ({counted(count, 'token')})" if count else ""


def _exact(series: RunSeries, start: int, stop: int) -> slice:
    """The points of these steps, or none if the record has merged them."""
    low, high = np.searchsorted(series.steps, (start, stop))
    exact = np.array_equal(series.steps[low:high], series.last_steps[low:high])
    return slice(low, high if exact else low)


def _outcome(incident: Incident) -> str:
    return {
        "recovered": f"Recovered by step {incident.recovered_step or 0:,}.",
        "quiet": f"No rule fired after step {incident.last_step:,}, but the problem may remain.",
        "ongoing": "Still going on: too few healthy steps have followed.",
        "stopped": "Not recovered: the guard stopped the run.",
        "unresolved": "Not known: the run ended before enough healthy steps had followed.",
    }[incident.outcome]


def _loss_around(incident: Incident, loss: RunSeries) -> str:
    first, after = incident.first_step, incident.last_step + 1
    before = _exact(loss, first - _LOSSES_COMPARED, first)
    sides = loss.values[before], loss.values[_exact(loss, after, after + _LOSSES_COMPARED)]
    if not all(map(len, sides)) or loss.times[before][-1] > incident.end_time + 1:  # redone after a restart
        return ""
    with np.errstate(invalid="ignore"):
        return " Loss {:.4g} before, {:.4g} after.".format(*map(np.median, sides))
