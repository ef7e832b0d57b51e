"""The banner and the key figures: is the run healthy, which layer went wrong, what did the guard do."""

from collections import Counter
from collections.abc import Sequence

from fp8guard.incidents.explanation.story import Explanation
from fp8guard.incidents.health import PAUSED, RECENT_STEPS, Health, applied_rate, duration
from fp8guard.incidents.incident import Incident
from fp8guard.incidents.overflow import overflow_share
from fp8guard.incidents.words import clip_state, counted, figure, listed, recipe_name, share
from fp8guard.record.jsonfiles import Json
from fp8guard.rules.catalog import LARGE_OVERFLOW


def verdict(health: Health, incidents: Sequence[Incident], told: Sequence[Explanation]) -> Json:
    """`tone` is good, warn, bad or quiet. `notes` are (label, text), and tell of one of `told`."""
    notes = notes_on(health, told) + [("Record", problem) for problem in health.problems]
    had = "has had" if health.live else "had"
    counted_ones = [incident for incident in incidents if incident.outcome != "commanded"]
    message = f"{health.message} " + (f"It {had} {_tally(counted_ones)}" if counted_ones else "No incidents.")
    return {
        "tone": "quiet" if health.title == PAUSED else health.tone,
        "title": health.title,
        "message": message,
        "notes": notes,
    }


def replay_verdict(replay: Json, incidents: Sequence[Incident], told: Sequence[Explanation]) -> Json:
    """For a log, whose run the guard never saw and whose end it does not know."""
    runs = f" of {len(replay['restarts']) + 1} runs, laid end to end" if replay["restarts"] else ""
    found = f"reported {counted(len(incidents), 'incident')}" if incidents else "been silent"
    message = f"This is a replay of a log{runs}, not a guarded run. The rules would have {found}."
    notes = _notes("Latest", told[-1]) if told else []
    notes += [("Note", note) for note in replay["notes"]]
    return {"tone": "warn" if incidents else "quiet", "title": "Replay", "message": message, "notes": notes}


def behind_verdict(health: Health, told: Sequence[Explanation]) -> Explanation | None:
    """The incident that the run's title is about, however many others and commands have followed it."""
    concerned = {id_ for concern in health.concerns for id_ in concern.incidents}
    faults = [one for one in told if one.incident.outcome != "commanded"]
    endings = {"stopped": "stopped", "dead": "unresolved", "finished": "unresolved"}
    ending = [one for one in faults[-1:] if one.incident.outcome == endings.get(health.status)]
    ongoing = [one for one in faults if one.incident.outcome == "ongoing"]
    standing = [one for one in faults if one.incident.id in concerned]
    observed = [one for one in faults if not one.incident.applied]
    if health.title == "Incident":
        return ongoing[-1] if ongoing else None
    # Of several that stand, the first is the likeliest cause of the others.
    return next(iter(ending + (standing[:1] or observed[-1:] if health.tone == "warn" else [])), None)


def notes_on(health: Health, told: Sequence[Explanation]) -> list[tuple[str, str]]:
    if reason := behind_verdict(health, told):
        notes = _notes("Incident", reason)
        return [*notes, ("To do", reason.lines["Change"])] if "Change" in reason.lines else notes
    return _notes("Latest", told[-1]) if told else []


def _notes(label: str, told: Explanation) -> list[tuple[str, str]]:
    why = told.lines.get("Cause") or told.lines["Signal"]
    return [(label, told.title), ("Why", why), ("Action", told.lines["Action"])]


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
        if (health.tone == "bad" or health.title == PAUSED) and health.idle_seconds is not None:
            note = f"{duration(health.idle_seconds)} ago"
        add("Step", f"{health.step:,}", note)
    if "loss" in signals:
        validation = f"validation {signals['val_loss']:.4g}" if "val_loss" in signals else ""
        add("Loss", f"{signals['loss']:.4g}", validation)
    if signals.get("lr_factor", 1) < 1 and (rate := applied_rate(signals)) is not None:
        add("Learning rate", f"{rate:.3g}", f"cut from {signals['lr']:.3g}")
    if health.layers:
        in_fp8 = 0 if signals.get("fp8_inactive") else max(0, health.layers - len(health.bf16_layers))
        moved = Counter(["BF16"] * len(health.bf16_layers) + list(map(recipe_name, health.recipes.values())))
        note = ", ".join(f"{count:,} moved to {name}" for name, count in moved.items())
        add("Layers in FP8", f"{in_fp8:,} of {health.layers:,}", note)
    if overflow := overflow_figure(health):
        add(f"Overflow over {LARGE_OVERFLOW}\u00d7", *overflow)
    if health.attention_logit is not None:
        add("Attention logit", figure(health.attention_logit), f"largest in {RECENT_STEPS} steps")
    if clip := health.attention_clip:
        add("Heads clipped", f"{clip['heads']:,}", clip_state(clip))
    if health.step is not None and (health.mode == "enforce" or health.actions):
        add("Steps lost", *lost_figure(health))
    if health.checkpoints:
        add("Newest good checkpoint", *checkpoint_figure(health))
    if signals.get("step_seconds", 0) > 0:
        speed = [f"{signals['tokens_per_second']:,.0f} tokens/s"] if "tokens_per_second" in signals else []
        speed += [f"MFU {signals['mfu']:.0%}"] if "mfu" in signals else []
        add("Step time", f"{signals['step_seconds']:.3g} s", ", ".join(speed))
    if totals.get("step_seconds") and totals.get("guard_seconds"):
        share = f"{totals['guard_seconds'] / totals['step_seconds']:.1%}"
        if health.judges_late:  # the GPU works meanwhile, so this time is seldom lost
            add("Guard's host time", share, "of step time; judges a step late")
        else:
            add("Guard's cost", share, "of step time" + "; waits for each step" * bool(health.waits))
    return figures


def lost_figure(health: Health) -> tuple[str, str]:
    skipped = health.actions.get("skip", 0)
    return f"{skipped + health.steps_lost:,}", f"{skipped:,} skipped, {health.steps_lost:,} rolled back"


def checkpoint_figure(health: Health) -> tuple[str, str]:
    if (good := health.good_checkpoint) is None:
        return "none", f"the newest is {health.checkpoints[0].verdict}"
    return f"step {good.step:,}", f"saved {duration(good.age)} ago"


def judging(health: Health) -> str:
    if health.judges_late:
        return "a healthy step is judged while the next one runs"
    return f"the guard waits for each step before its update, because {health.waits}" if health.waits else ""


def overflow_figure(health: Health) -> tuple[str, str] | None:
    """Only a recipe with a stored scale can overflow."""
    if "overflow" not in health.signals:
        return None
    clipped = (
        ""
        if health.clipped_share is None
        else f"; lately {share(health.clipped_share)} of sampled values clip"
    )
    return share(overflow_share(health.totals)), f"of steps{clipped}"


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
            f"the log lacks the signals of {idle:,}" if idle else "",
        ),
    ]
    return [dict(zip(("label", "value", "note"), each, strict=True)) for each in figures]
