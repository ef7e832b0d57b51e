"""The banner and the key figures: is the run healthy, which layer went wrong, what did the guard do."""

from collections import Counter
from collections.abc import Sequence

from fp8guard.incidents.explanation.story import Explanation
from fp8guard.incidents.explanation.words import clip_state, counted, listed, named, recipe_name
from fp8guard.incidents.health import Health, duration
from fp8guard.incidents.incident import Incident
from fp8guard.record.jsonfiles import Json

_IDLE_NAMED = 40


def verdict(health: Health, incidents: Sequence[Incident], latest: Explanation | None) -> Json:
    """`tone` is good, warn or bad. `notes` are (label, text)."""
    notes = _latest(latest) + [("Record", problem) for problem in health.problems]
    had = "has had" if health.status in ("healthy", "incident", "stalled") else "had"
    counted_ones = [incident for incident in incidents if incident.outcome != "commanded"]
    message = f"{health.message} " + (f"It {had} {_tally(counted_ones)}" if counted_ones else "No incidents.")
    return {"tone": health.tone, "title": health.title, "message": message, "notes": notes}


def replay_verdict(replay: Json, incidents: Sequence[Incident], latest: Explanation | None) -> Json:
    """For a log, whose run the guard never saw and whose end it does not know."""
    runs = f" of {len(replay['restarts']) + 1} runs, laid end to end" if replay["restarts"] else ""
    found = f"reported {counted(len(incidents), 'incident')}" if incidents else "been silent"
    message = f"This is a replay of a log{runs}, not a guarded run. The rules would have {found}."
    notes = _latest(latest)
    if idle := replay["idle_rules"]:
        text = f"The log lacks the signals that these rules read: {named(idle, _IDLE_NAMED)}."
        notes.append(("Idle rules", text))
    notes += [("Note", note) for note in replay["notes"]]
    return {"tone": "warn" if incidents else "quiet", "title": "Replay", "message": message, "notes": notes}


def _latest(latest: Explanation | None) -> list[tuple[str, str]]:
    if latest is None:
        return []
    why = latest.lines.get("Cause") or latest.lines["Signal"]
    return [("Latest", latest.title), ("Why", why), ("Action", latest.lines["Action"])]


def _tally(incidents: Sequence[Incident]) -> str:
    outcomes = [incident.outcome for incident in incidents]
    text, recovered, raised = (
        counted(len(outcomes), "incident"),
        *map(outcomes.count, ("recovered", "raised")),
    )
    if recovered == len(outcomes):
        return f"{text}, {'all ' if recovered > 1 else ''}recovered."
    if not any(incident.applied for incident in incidents):
        return f"{text}, only observed."
    parts = [f"{recovered:,} recovered"] * bool(recovered) + [f"{raised:,} left the loss high"] * bool(raised)
    return f"{text}: {listed(parts)}." if parts and len(outcomes) > 1 else f"{text}."


def key_figures(health: Health) -> list[Json]:
    signals, totals = health.signals, health.totals
    figures = []

    def add(label: str, value: str, note: str = "") -> None:
        figures.append({"label": label, "value": value, "note": note})

    if health.step is not None:
        note = counted(totals["tokens"], "token") if totals.get("tokens") else ""
        if health.tone == "bad" and health.idle_seconds is not None:
            note = f"{duration(health.idle_seconds)} ago"
        add("Step", f"{health.step:,}", note)
    if "loss" in signals:
        validation = f"validation {signals['val_loss']:.4g}" if "val_loss" in signals else ""
        add("Loss", f"{signals['loss']:.4g}", validation)
    if health.layers:
        in_fp8 = 0 if signals.get("fp8_inactive") else max(0, health.layers - len(health.bf16_layers))
        moved = Counter(["BF16"] * len(health.bf16_layers) + list(map(recipe_name, health.recipes.values())))
        note = ", ".join(f"{count:,} moved to {name}" for name, count in moved.items())
        add("Layers in FP8", f"{in_fp8:,} of {health.layers:,}", note)
    if clip := health.attention_clip:
        add("Heads clipped", f"{clip['heads']:,}", clip_state(clip))
    if health.step is not None and (health.mode == "enforce" or health.actions):
        skipped = health.actions.get("skip", 0)
        note = f"{skipped:,} skipped, {health.steps_lost:,} rolled back"
        add("Steps lost", f"{skipped + health.steps_lost:,}", note)
    if signals.get("step_seconds", 0) > 0:
        rate = [f"{signals['tokens_per_second']:,.0f} tokens/s"] if "tokens_per_second" in signals else []
        rate += [f"MFU {signals['mfu']:.0%}"] if "mfu" in signals else []
        add("Step time", f"{signals['step_seconds']:.3g} s", ", ".join(rate))
    if totals.get("step_seconds") and totals.get("guard_seconds"):
        add("Guard's cost", f"{totals['guard_seconds'] / totals['step_seconds']:.1%}", "of step time")
    return figures


def replay_figures(replay: Json, health: Health) -> list[Json]:
    idle, (first, last) = len(replay["idle_rules"]), replay["steps"]
    runs = len(replay["restarts"]) + 1
    figures = [
        (
            "Points",
            f"{replay['points']:,}",
            f"in {runs} runs" if runs > 1 else f"steps {first:,} to {last:,}",
        ),
        ("Last loss", f"{health.signals['loss']:.4g}" if "loss" in health.signals else "none", ""),
        (
            "Rules tried",
            f"{replay['rules'] - idle:,} of {replay['rules']:,}",
            f"{idle:,} idle" if idle else "",
        ),
    ]
    return [dict(zip(("label", "value", "note"), figure, strict=True)) for figure in figures]
