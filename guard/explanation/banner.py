"""The banner and the key figures: is the run healthy, which layer went wrong, what did the guard do."""

import math
from collections.abc import Sequence

from fp8guard.explanation import actions
from fp8guard.explanation.story import Explanation
from fp8guard.explanation.words import counted
from fp8guard.record import Health, Incident
from fp8guard.record.incidents import was_applied
from fp8guard.record.jsonfiles import Json
from fp8guard.rules.catalog import BLINDNESS_SIGNALS, SIGNALS

_TONES = {"healthy": "good", "finished": "good", "incident": "warn", "stalled": "bad"}
# An alert fires once and cools down. These say whether its matter still stands.
_STANDING = {
    **{name: SIGNALS[name].blindness for name in BLINDNESS_SIGNALS},
    "nonfinite": "The latest loss or gradient is not finite.",
}


def verdict(health: Health, incidents: Sequence[Incident], latest: Explanation | None) -> Json:
    """`tone` is good, warn or bad. `notes` are (label, text)."""
    tone, title, message = _TONES.get(health.status, "bad"), health.status.capitalize(), health.message
    standing = [text for signal, text in _STANDING.items() if health.signals.get(signal, 0) > 0]
    if not math.isfinite(health.signals.get("loss", 0)) and not health.signals.get("nonfinite"):
        standing.append(_STANDING["nonfinite"])
    cut = any(line.get("lasting_cut") for incident in incidents for line in incident.events)
    if cut and (factor := health.signals.get("lr_factor", 1)) < 1:
        standing.append(f"The guard has cut the learning rate to {factor:.0%} of the schedule's.")
    if health.status == "incident":
        message = f"The run is at step {health.step:,}." if health.step is not None else ""
    elif tone == "good" and (standing or any(one.outcome == "unresolved" for one in incidents[-1:])):
        tone, title = "warn", "Needs a look" if health.status == "healthy" else "Finished, needs a look"
        message = message.replace("Training normally", "Training")
    elif tone == "good" and any(not one.applied for one in incidents):
        tone = "warn"
    notes = [("Now", " ".join(standing))] if standing else []
    if latest:
        why = next(latest.lines[label] for label in ("Cause", "Then", "Signal") if label in latest.lines)
        notes += [("Latest", latest.title), ("Why", why), ("Action", latest.lines["Action"])]
    notes += [("Record", problem) for problem in health.problems]
    message = f"{message} {_tally(incidents)}".strip()
    return {"tone": tone, "title": title, "message": message, "notes": notes}


def _tally(incidents: Sequence[Incident]) -> str:
    if not incidents:
        return "No incidents."
    words = [incident.outcome for incident in incidents]
    text, recovered = counted(len(words), "incident"), words.count("recovered")
    if recovered == len(words):
        return f"{text}, {'all ' if recovered > 1 else ''}recovered."
    if not any(incident.applied for incident in incidents):
        return f"{text}, only observed."
    return f"{text}, {recovered:,} recovered." if recovered else f"{text}."


def key_figures(health: Health, incidents: Sequence[Incident]) -> list[Json]:
    signals, totals = health.signals, health.totals
    figures = []

    def add(label: str, value: str, note: str = "") -> None:
        figures.append({"label": label, "value": value, "note": note})

    if health.step is not None:
        add("Step", f"{health.step:,}", counted(totals["tokens"], "token") if totals.get("tokens") else "")
    if "loss" in signals:
        validation = f"validation {signals['val_loss']:.4g}" if "val_loss" in signals else ""
        add("Loss", f"{signals['loss']:.4g}", validation)
    if health.layers:
        in_fp8 = 0 if signals.get("fp8_inactive") else max(0, health.layers - len(health.bf16_layers))
        note = f"{len(health.bf16_layers):,} moved to BF16" if health.bf16_layers else ""
        add("Layers in FP8", f"{in_fp8:,} of {health.layers:,}", note)
    if health.step is not None and (health.mode == "enforce" or health.actions):
        lines = (filter(was_applied, incident.events) for incident in incidents)
        skipped = sum(len(steps) for events in lines for steps in actions.skipped_steps(list(events)))
        note = f"{skipped:,} skipped, {health.steps_lost:,} rolled back"
        add("Steps lost", f"{skipped + health.steps_lost:,}", note)
    if signals.get("step_seconds", 0) > 0:
        rate = [f"{signals['tokens_per_second']:,.0f} tokens/s"] if "tokens_per_second" in signals else []
        rate += [f"MFU {signals['mfu']:.0%}"] if "mfu" in signals else []
        add("Step time", f"{signals['step_seconds']:.3g} s", ", ".join(rate))
    if totals.get("step_seconds") and totals.get("guard_seconds"):
        add("Guard's cost", f"{totals['guard_seconds'] / totals['step_seconds']:.1%}", "of step time")
    return figures
