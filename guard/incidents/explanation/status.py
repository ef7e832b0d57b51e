"""A run's health as lines for a terminal."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

from fp8guard.incidents.explanation.banner import (
    behind_verdict,
    checkpoint_figure,
    judging,
    lost_figure,
    overflow_figure,
)
from fp8guard.incidents.explanation.story import Explanation
from fp8guard.incidents.health import RECENT_STEPS, Health, applied_rate, duration
from fp8guard.incidents.incident import name_layers
from fp8guard.incidents.words import clip_state, counted, figure
from fp8guard.record.summary import printable
from fp8guard.rules.catalog import LARGE_OVERFLOW

_SIGNALS = {
    "loss": "loss {:.4g}",
    "val_loss": "val_loss {:.4g}",
    "grad_norm": "grad norm {:.3g}",
    "lr": "lr {:.3g}",
    "step_seconds": "{:.3g} s/step",
    "tokens_per_second": "{:,.0f} tokens/s",
    "mfu": "MFU {:.0%}",
}


def _counts(actions: Mapping[str, int]) -> str:
    return ", ".join(f"{name} x{count}" for name, count in actions.items())


def summary_lines(health: Health, told: Sequence[Explanation]) -> list[str]:
    rows, reason = [], behind_verdict(health, told)
    signals = dict(health.signals)
    if (rate := applied_rate(signals)) is not None:
        signals["lr"] = rate
    if health.step is not None:
        ago = "" if health.idle_seconds is None else f", {duration(health.idle_seconds)} ago"
        readings = [form.format(signals[name]) for name, form in _SIGNALS.items() if name in signals]
        rows += [("step", f"{health.step}{ago}"), ("signals", ", ".join(readings))]
    bf16 = f", {len(health.bf16_layers)} in BF16: {name_layers(health.bf16_layers, 4)}"
    in_fp8 = max(0, health.layers - len(health.bf16_layers))
    if health.signals.get("fp8_inactive"):
        rows.append(("layers", f"{health.layers} guarded, but FP8 is not active"))
    else:
        rows.append(("layers", f"{in_fp8} in FP8{bf16 if health.bf16_layers else ''}"))
    for recipe in dict.fromkeys(health.recipes.values()):
        moved = [layer for layer, name in health.recipes.items() if name == recipe]
        rows.append(("recipe", f"{len(moved)} moved to {recipe}: {name_layers(moved, 4)}"))
    attention = [] if health.attention_logit is None else [f"largest logit {figure(health.attention_logit)}"]
    if clip := health.attention_clip:
        attention.append(f"{counted(clip['heads'], 'head')} clipped, {clip_state(clip)}")
    rows.append(("attention", "; ".join(attention)))
    if overflow := overflow_figure(health):
        rows.append(("overflow", f"over {LARGE_OVERFLOW} times the range in {' '.join(overflow)}"))
    if health.checkpoints:
        rows.append(("checkpoint", "newest good: {}, {}".format(*checkpoint_figure(health))))
        newer = takewhile(lambda each: each.verdict != "good", health.checkpoints[:3])
        rows += [("", f"step {each.step:,} is {each.verdict}: {each.reason}") for each in newer]
    lost, how = lost_figure(health)
    rows += [
        ("mode", health.mode or ""),
        ("judging", judging(health)),
        ("actions", _counts(health.actions) or "none"),
        ("steps lost", "" if lost == "0" else f"{lost}: {how}"),
        ("observed", _counts(health.observed_actions)),
        ("incidents", str(health.incidents)),
        ("reason", reason.summary if reason else ""),
        ("to do", reason.lines.get("Change", "") if reason else ""),
        ("latest", told[-1].summary if told and told[-1] is not reason else ""),
        *(("problem", problem) for problem in health.problems),
    ]
    lines = [f"{health.run}: {health.title.upper()}. {health.message}", ""]
    lines += [f"  {label:<12}{text}" for label, text in rows if text]
    return [printable(line) for line in lines + _layer_table(health)]


def _layer_table(health: Health) -> list[str]:
    if not health.worst_layers:
        return []
    title = f"worst layers, last {RECENT_STEPS} steps"
    width = max(len(title), *(len(printable(layer.layer)) for layer in health.worst_layers))
    lines = ["", f"  {title:<{width}}  precision  overflow ratio  underflow"]
    for layer in health.worst_layers:
        overflow = "-" if layer.overflow_ratio is None else f"{layer.overflow_ratio:.3g}"
        underflow = "-" if layer.underflow_fraction is None else f"{layer.underflow_fraction:.1%}"
        note = "  where an incident began" if layer.origin else "  in an incident" if layer.blamed else ""
        name = printable(layer.layer)
        lines.append(f"  {name:<{width}}  {layer.precision:<9}  {overflow:>14}  {underflow:>9}{note}")
    return lines
