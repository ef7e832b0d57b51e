"""The metrics of a run as a whole, of its incidents, and of the ranks that stand out."""

import math
from collections import Counter

import numpy as np

from fp8guard.daemon.samples import Samples, label
from fp8guard.daemon.watch import RunView
from fp8guard.incidents import concerns
from fp8guard.incidents import incident as incidents
from fp8guard.incidents.explanation import explain
from fp8guard.incidents.health import STATUSES, applied_rate
from fp8guard.incidents.overflow import overflow_share
from fp8guard.incidents.saved import newest
from fp8guard.record import totals
from fp8guard.record.jsonfiles import Json, number
from fp8guard.record.table import SUMMARY, Array, Table
from fp8guard.rules.catalog import ACTIONS

MAX_INCIDENTS = 20
MAX_RANKS = 16
MAX_RULE_ACTIONS = 200

_LATEST = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "scheduled_learning_rate": "lr",
    "snapshot_age_steps": "snapshot_age",
}
_PEAKS = {
    "loss_peak": "loss",
    "grad_norm_peak": "grad_norm",
    "step_duration_peak_seconds": "step_seconds",
    "memory_bytes": "memory_bytes",
}
_MEANS = {
    "step_duration_seconds": "step_seconds",
    "tokens_per_second": "tokens_per_second",
    "mfu_ratio": "mfu",
    "overflow_step_ratio": "large_overflow",
}
_RANKS = {
    "rank_loss": "loss",
    "rank_grad_norm": "grad_norm",
    "rank_step_duration_seconds": "step_seconds",
    "rank_flagged": "flagged",
}
_SPEED = {
    *("step_duration_seconds", "step_duration_peak_seconds"),
    *("tokens_per_second", "mfu_ratio", "guard_overhead_ratio"),
}
_HAVE_METRICS = {*_LATEST.values(), *_PEAKS.values(), *_MEANS.values(), "guard_seconds", "tokens", "overflow"}
_TOTALS = [name for name in totals.NAMES if name != "large_overflow_steps"]


def add_run(samples: Samples, run: str, look: RunView) -> None:
    health, state, info = look.health, look.state, look.info
    described = (health.mode, info.get("rules"), state.get("recipe") or info.get("recipe"), state.get("host"))
    samples.add("run_info", (run, *map(label, described)), 1)
    samples.add("run_heartbeat_timestamp_seconds", (run, label(look.reader.id)), state.get("heartbeat", 0))
    for status in STATUSES:
        samples.add("run_status", (run, status), status == health.status)
    for kind in concerns.KINDS:
        samples.add("run_concerns", (run, kind), sum(one.kind == kind for one in health.concerns))
    for each in health.checkpoints:
        facts = (each.step, each.writer, each.verdict, each.reason)
        samples.add("checkpoint_timestamp_seconds", (run, *map(label, facts)), each.time)
    good, usable = health.good_checkpoint, newest(health.checkpoints, "good", "suspect")
    plain = {
        "run_needs_look": health.tone != "good",
        "run_start_timestamp_seconds": look.run_events[0]["time"] if look.run_events else None,
        "open_incidents": sum(one.outcome == "ongoing" for one in look.incidents),
        "run_problems": len(health.problems),
        "step": health.step,
        "last_step_timestamp_seconds": health.step_time,
        "checkpoint_step": usable.step if usable else _finite(state.get("checkpoint_step")),
        "good_checkpoint_step": good.step if good else None,
        "good_checkpoint_timestamp_seconds": good.time if good else None,
        "judges_late": health.judges_late,
        "attention_clip_on": health.attention_clip.get("on", False),
        "clipped_heads_total": health.attention_clip.get("heads", 0),
        "world_size": _finite(info.get("world_size")),
        **{metric: health.signals.get(signal) for metric, signal in _LATEST.items()},
        "learning_rate": applied_rate(health.signals),
        **{f"{name}_total": health.totals.get(name, 0) for name in _TOTALS},
        # A run of an earlier release has no signal for the window, and so gives the share of all its steps.
        "overflow_step_ratio": overflow_share(health.totals) if "overflow" in health.signals else None,
        **(_over_window(look.signals.peak) if look.signals else {}),
    }
    halted = health.status in ("dead", "stalled")
    for metric, value in plain.items():
        samples.add(metric, (run,), None if halted and metric in _SPEED else value)
    for signal, value in health.signals.items():
        if signal not in _HAVE_METRICS and not signal.startswith("gpu_"):
            samples.add("signal", (run, label(signal)), value)
    _add_journal(samples, run, look)
    for rank, line in concerns.faulty_ranks(look.run_events).items():
        samples.add("rank_faulty", (run, str(rank), label(line.get("host"))), 1)
    ranks = {name: v for name, v in state.get("ranks", {}).items() if not (halted and name == "step_seconds")}
    _add_ranks(samples, run, ranks, info)


def _finite(value: object) -> float | None:
    return found if math.isfinite(found := number(value)) else None


def _over_window(peak: Table) -> dict[str, float]:
    columns = zip(peak.schema.members, np.nan_to_num(peak.values[0].T).tolist(), strict=True)
    signals = {name: dict(zip(SUMMARY, column, strict=True)) for name, column in columns}
    values = {}
    for metric, name in _PEAKS.items():
        if (signal := signals.get(name)) and (signal["finite"] or signal["nonfinite"]):
            values[metric] = math.inf if signal["nonfinite"] else signal["high"]
    for metric, name in _MEANS.items():
        if (signal := signals.get(name)) and signal["finite"]:
            values[metric] = signal["sum"] / signal["finite"]
    if "guard_seconds" in signals and signals.get("step_seconds", {}).get("sum"):
        values["guard_overhead_ratio"] = signals["guard_seconds"]["sum"] / signals["step_seconds"]["sum"]
    return values


def _add_journal(samples: Samples, run: str, look: RunView) -> None:
    health = look.health
    for action in ACTIONS:
        samples.add("actions_total", (run, action), health.actions.get(action, 0))
        samples.add("observed_actions_total", (run, action), health.observed_actions.get(action, 0))
    by_rule: Counter[tuple[str, str]] = Counter()
    for event in look.run_events:
        if event["action"] and event["rule"]:
            by_rule[event["rule"], event["action"]] += event.get("count", 1)
    for (rule, action), count in list(by_rule.items())[:MAX_RULE_ACTIONS]:
        samples.add("rule_actions_total", (run, label(rule), label(action)), count)
    samples.add("incidents_total", (run,), len(look.incidents))
    samples.add("steps_lost_total", (run,), health.steps_lost)
    samples.add("tokens_lost_total", (run,), incidents.total(look.run_events, "tokens_lost"))
    for one in look.incidents[-MAX_INCIDENTS:]:
        actions = ", ".join(one.actions) + ("" if one.applied else " (observed)")
        layers, reason = incidents.name_layers(one.layers, 1), explain(one).lines["Signal"]
        described = (one.id, one.first_step, one.rule, layers, reason, actions, one.cause, one.outcome)
        samples.add("incident_start_timestamp_seconds", (run, *map(label, described)), one.start_time)
        samples.add("incident_end_timestamp_seconds", (run, one.id), one.end_time)
        samples.add("incident_lost_steps", (run, one.id), one.steps_lost)


def ranks_of(info: Json) -> list[Json]:
    ranks = info.get("ranks")
    return [rank for rank in ranks if isinstance(rank, dict)] if isinstance(ranks, list) else []


def _add_ranks(samples: Samples, run: str, signals: dict[str, list[float]], info: Json) -> None:
    size = max(map(len, signals.values()), default=0)
    arrays = {name: np.array(v) for name, v in signals.items() if name in _RANKS.values() and len(v) == size}
    if not size or not arrays:
        return
    hosts = {str(rank.get("rank")): label(rank.get("host")) for rank in ranks_of(info)}
    oddness = np.max([_oddness(name, values) for name, values in arrays.items()], axis=0)
    for rank in np.argsort(-oddness, kind="stable")[:MAX_RANKS].tolist():
        for metric, name in _RANKS.items():
            if name in arrays and not np.isnan(arrays[name][rank]):  # a pipeline stage may have no loss
                samples.add(metric, (run, str(rank), hosts.get(str(rank), "")), arrays[name][rank])


def _oddness(name: str, values: Array) -> Array:
    """Each rank's distance from the median rank, relative to it. A flagged rank outranks all others."""
    if name == "flagged":
        return np.where(values > 0, np.inf, 0.0)
    finite = values[np.isfinite(values)]
    median = np.median(finite) if len(finite) else 0.0
    distance: Array = np.nan_to_num(np.abs(values - median) / (abs(median) + 1e-12))
    return distance
