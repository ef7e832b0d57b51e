"""One incident in a few plain lines."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fp8guard.incidents.concerns import why_accepted
from fp8guard.incidents.explanation import actions, signals
from fp8guard.incidents.explanation.advice import advise
from fp8guard.incidents.health import Health
from fp8guard.incidents.incident import (
    QUIET_STEPS,
    Incident,
    first_step,
    main_finding,
    shows_damage,
    skipped_steps,
    was_applied,
)
from fp8guard.incidents.levels import acceptance
from fp8guard.incidents.reader import RunReader
from fp8guard.incidents.words import counted, for_run, listed, named, sentence
from fp8guard.record.jsonfiles import Json, jsonable
from fp8guard.record.series import RunSeries

_CAUSES = {
    "transient": "Transient: the same computation was healthy when repeated",
    "precision": "Precision: the batch is healthy outside FP8",
    "weights": "Weights: the batch is healthy on the last trusted snapshot",
    "data": "Data: the batch is no better in another precision or on trusted weights",
    "unknown": "Unknown",
}
_ENDINGS = {"raised": "loss stayed high", "commanded": "command"}
_LOSSES_COMPARED = 8
_FIELDS = (
    *("id", "first_step", "last_step", "start_time", "rule", "rules", "reason", "layers", "actions"),
    *("applied", "cause", "rank", "host", "steps_lost", "tokens_lost", "outcome", "recovered_step"),
    "origin",
)


@dataclass(frozen=True)
class Explanation:
    incident: Incident
    title: str
    """Such as "Step 120: overflow in mlp.up"."""
    lines: dict[str, str]
    """By label: Signal, Then, Action, Cause, Evidence, Lost, Outcome and Change, as far as they are known."""
    standing: bool = False
    """It only raised an alert, and the alert still stands."""

    @property
    def text(self) -> str:
        """Plain text, in which names are as the user gave them: escape it for wherever it goes."""
        return "\n".join([self.title, *(f"{label}: {text}" for label, text in self.lines.items())])

    @property
    def summary(self) -> str:
        """One line, in plain text too."""
        ending = "" if self.incident.outcome == "commanded" else f" ({self.ending})"
        return f"{self.title}{ending}. {self.lines['Signal']} {self.lines['Action']}"

    @property
    def ending(self) -> str:
        """The outcome in a word or three."""
        return "not mended" if self.standing else ending_of(self.incident)

    def to_json(self) -> Json:
        facts = {name: getattr(self.incident, name) for name in _FIELDS}
        lines = {label.lower(): text for label, text in self.lines.items()}
        data: Json = jsonable({**facts, "title": self.title, "explanation": lines})
        return data


def ending_of(incident: Incident) -> str:
    if incident.outcome == "quiet" and not incident.applied and not _has_passed(incident):
        return "only observed"
    return "loss came back" if _has_passed(incident) else _ENDINGS.get(incident.outcome, incident.outcome)


def explain(
    incident: Incident,
    *,
    live: bool = False,
    distributed: bool = False,
    loss: RunSeries | None = None,
    tokens: RunSeries | None = None,
) -> Explanation:
    """A `live` run takes commands. `distributed` names the rank. The series add to "Outcome" and "Lost"."""
    opening, turns = _opening(incident), _turns(incident)
    lines = {
        "Signal": signals.describe(opening, incident.loss, distributed=distributed),
        "Then": " ".join(_turn(event, opening, distributed) for event in turns).strip(),
        "Action": sentence(actions.describe(incident)),
        **_cause(incident),
        "Lost": _lost(incident, tokens),
        "Outcome": _outcome(incident, loss),
        "Change": advise(incident, live=live),
    }
    return Explanation(incident, _title(incident, opening, turns), {k: v for k, v in lines.items() if v})


def explain_run(
    reader: RunReader, incidents: list[Incident] | None = None, health: Health | None = None
) -> list[Explanation]:
    """All of a run's incidents and commands, oldest first, or those given."""
    incidents = reader.incidents(by_hand=True) if incidents is None else incidents
    if not incidents:
        return []
    distributed = reader.info().get("world_size", 1) != 1
    start = max(0, min(incident.first_step for incident in incidents) - QUIET_STEPS)
    stop = max(incident.last_step for incident in incidents) + 2 * QUIET_STEPS
    loss, tokens = (reader.run_series(name, start=start, stop=stop) for name in ("loss", "tokens"))
    health = health or reader.health(0)
    told = (
        explain(one, live=health.live, distributed=distributed, loss=loss, tokens=tokens) for one in incidents
    )
    return [_as_it_stands(one, reader.path, health) for one in told]


def _as_it_stands(told: Explanation, run_dir: Path, health: Health) -> Explanation:
    """With what only the run as a whole can tell."""
    one, lines = told.incident, dict(told.lines)
    if "Change" in lines and not actions.is_replayed(one):
        lines["Change"] = for_run(lines["Change"], run_dir)
    quiet = one.outcome == "quiet" and not _has_passed(one)
    standing = quiet and any(one.id in concern.incidents for concern in health.concerns)
    if standing and "Outcome" in lines:
        lines["Outcome"] = "Nothing has mended it."
    elif quiet and one.id in health.settled:
        lines["Outcome"] = "The signal is back within bounds."
    return replace(told, lines=lines, standing=standing)


def _opening(incident: Incident) -> Json:
    """The first signal. A corrupt value comes before the rules that saw its effects at the same step."""
    acts = [event for event in incident.events if event["action"]]
    seen = [event for event in acts if not actions.is_trial_step(event)] or acts
    corrupt = (e for e in seen if e["step"] == seen[0]["step"] and shows_damage(e))
    return next(corrupt, seen[0])


def _title(incident: Incident, opening: Json, turns: list[Json]) -> str:
    first, last = (step - _shift(opening) for step in (incident.first_step, incident.last_step))
    steps = f"Step {first:,}" if first == last else f"Steps {first:,} to {last:,}"
    if incident.outcome == "commanded":
        where = f" for {named(incident.layers, 1)}" if incident.layers else ""
        return f"{steps}: {opening['action']}{where}, by hand"
    # A NaN or a corrupt value spreads to every later layer, so the one where it began is the one to name.
    layers = [incident.origin] if incident.origin else opening["layers"]
    title = f"{steps}: {opening['rule'] or incident.rule}" + (f" in {named(layers, 1)}" if layers else "")
    for event in turns:
        title += f", then {event['rule']}"
        title += f" in {named(event['layers'], 1)}" if event["layers"] and not layers else ""
    return title


def _shift(event: Json) -> int:
    """A replay lays the runs of a log end to end. Less this, a step is the log's own."""
    return int(event.get("shift", 0))


def _turn(event: Json, opening: Json, distributed: bool) -> str:
    """Nothing, if it is only the trial of the same loss."""
    if event["signals"] == opening["signals"] == ["loss"] and (
        "present_loss" in event or "accepted" in event
    ):
        return ""
    text = signals.describe(event, distributed=distributed)
    return f"At step {first_step(event) - _shift(event):,}, {text[:1].lower()}{text[1:]}"


def _turns(incident: Incident) -> list[Json]:
    """The later lines that changed its course: the decisive one, what led to its cause, and a stop."""
    acts = [event for event in incident.events if event["action"] and not actions.is_trial_step(event)]
    stops = [event for event in acts if event["action"] == "stop"]
    finding = main_finding(incident.events)
    diagnosed = [e for e in acts if finding and _same_finding(e, finding)]
    by_rule = {event["rule"]: event for event in [*stops[:1], *diagnosed[:1], actions.decisive(incident)]}
    return sorted((e for rule, e in by_rule.items() if rule != _opening(incident)["rule"]), key=first_step)


def _same_finding(event: Json, finding: Json) -> bool:
    return (event["step"], event.get("cause")) == (finding["step"], finding["cause"])


def _cause(incident: Incident) -> dict[str, str]:
    """The cause behind the strongest action, and then each other cause that was found."""
    if incident.cause is None or (main := main_finding(incident.events)) is None:
        return {}
    findings = {str(main["cause"]): main}
    for event in incident.events:
        if event.get("cause") and event["cause"] != "unknown":
            findings.setdefault(str(event["cause"]), event)
    texts = []
    for cause, finding in findings.items():
        notes = [f"step {first_step(finding):,}"] if len(findings) > 1 else []
        one_batch = finding.get("batch") is not None and not acceptance(incident)
        notes += [f"batch {finding['batch']}"] if one_batch else []
        texts.append(_CAUSES.get(cause, cause) + (f" ({', '.join(notes)})." if notes else "."))
    evidence = next(
        (e["evidence"] for e in incident.events if _same_finding(e, main) and e.get("evidence")), ""
    )
    return {"Cause": " ".join(texts), "Evidence": sentence(str(evidence)) if evidence else ""}


def _lost(incident: Incident, tokens: RunSeries | None) -> str:
    if not incident.applied or set(incident.actions) == {"alert"}:
        return ""
    skipped = skipped_steps(filter(was_applied, incident.events), by_rollbacks=True)
    parts = []
    if skipped:
        each = [tokens.values[_exact(tokens, s.start, s.stop)] for s in skipped] if tokens else []
        dropped = sum(float(values[np.isfinite(values)].sum()) for values in each)
        count = sum(map(len, skipped))
        unasked = count - incident.actions.get("skip", 0)
        text = counted(count, "skipped update") + _tokens(dropped)
        parts.append(text + (f", {unasked:,} of them by a rollback," if 0 < unasked < count else ""))
    if incident.steps_lost:
        parts.append(f"{counted(incident.steps_lost, 'step')} rolled back{_tokens(incident.tokens_lost)}")
    if len(parts) > 1:
        return f"{counted(sum(map(len, skipped)) + incident.steps_lost, 'step')}: {listed(parts)}."
    return sentence(listed(parts) or "no steps") if parts or incident.outcome != "commanded" else ""


def _tokens(count: float) -> str:
    return f" ({counted(count, 'token')})" if count else ""


def _exact(series: RunSeries, start: int, stop: int) -> slice:
    """The points of these steps, or none if the record has merged them."""
    low, high = np.searchsorted(series.steps, (start, stop))
    exact = np.array_equal(series.steps[low:high], series.last_steps[low:high])
    return slice(low, high if exact else low)


def _has_passed(incident: Incident) -> bool:
    """Whether it was a rise of the loss that ended with nothing done.

    A rule with a long cooldown looks at a slow rise, which the steps around its alert say nothing about.
    """
    levels, opening = incident.loss, _opening(incident)
    sudden = opening["signals"] == ["loss"] and opening.get("cooldown", 0) <= QUIET_STEPS
    return bool(
        incident.outcome == "quiet" and sudden and levels and levels.after <= levels.bar < levels.peak
    )


def _outcome(incident: Incident, loss: RunSeries | None) -> str:
    levels, accepted = incident.loss, acceptance(incident)
    why = f" {why_accepted(accepted)}" if accepted else ""
    if accepted and accepted.get("kept_checkpoint"):
        why += f" Checkpoint {accepted['kept_checkpoint']} is kept, in case the weights are damaged."
    if incident.outcome == "raised" and levels:
        return f"The loss stayed high: {levels.before:.4g} before and {levels.after:.4g} after.{why}"
    last, only_alerts = incident.last_step - _shift(incident.events[0]), set(incident.actions) == {"alert"}
    if levels and _has_passed(incident):
        return f"The loss came back by itself, to {levels.after:.4g}."
    if incident.events[0].get("source") == "guard" and incident.outcome != "stopped":
        return ""
    waiting = "the loss has not come back yet" if levels and not levels.came_back else ""
    text = {
        "recovered": f"Recovered by step {incident.recovered_step or 0:,}.",
        "quiet": f"The rules fell silent after step {last:,}, but the problem may remain.",
        "ongoing": f"Still going on: {waiting or 'too few healthy steps have followed'}.",
        "stopped": "Not recovered: the guard stopped the run.",
        "unresolved": "Not known: the run ended before enough healthy steps had followed.",
    }.get(incident.outcome, "")
    unrelated = only_alerts and levels is None
    return (text + (_loss_around(incident, loss) if loss and not unrelated else "") + why).strip()


def _loss_around(incident: Incident, loss: RunSeries) -> str:
    first, after = incident.first_step, incident.last_step + 1
    before = _exact(loss, first - _LOSSES_COMPARED, first)
    sides = loss.values[before], loss.values[_exact(loss, after, after + _LOSSES_COMPARED)]
    if not all(map(len, sides)) or loss.times[before][-1] > incident.end_time + 1:  # redone after a restart
        return ""
    with np.errstate(invalid="ignore"):
        level = incident.loss.before if incident.loss else np.median(sides[0])
        return f" The loss was {level:.4g} before and {np.median(sides[1]):.4g} after."
