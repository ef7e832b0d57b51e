"""Run signals as lines, and the marks above them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fp8guard.incidents.explanation.actions import describe
from fp8guard.incidents.explanation.story import ending_of
from fp8guard.incidents.incident import Incident
from fp8guard.incidents.words import sentence
from fp8guard.record.jsonfiles import Json
from fp8guard.record.series import RunSeries, TensorSeries
from fp8guard.report.page import thinned

POINTS = 1000
_URGENCY = ("commanded", "recovered", "quiet", "unresolved", "raised", "ongoing", "stopped")


def line(series: RunSeries, start: int, stop: int, stretches: int) -> Json:
    """The lowest and the highest point of each stretch, each at its own step."""
    inside = slice(np.searchsorted(series.last_steps, start), np.searchsorted(series.steps, stop))
    first, last, low, high = (a[inside] for a in (series.steps, series.last_steps, series.low, series.high))
    # A point that the record has merged becomes its two extremes, so that the line covers all its steps did.
    keep = np.stack([(low != high) & (first != last), np.ones(len(low), bool)], axis=1)
    x, y = np.stack([first, last], axis=1)[keep], np.stack([low, high], axis=1)[keep]
    drawn = thinned(x, y, stretches)
    broken = first[series.nonfinite[inside]]
    _, distinct = np.unique(broken // max(1, (stop - start) // POINTS), return_index=True)
    width = -(-(stop - start) // stretches) if len(drawn["x"]) < len(x) else 1
    return {
        **drawn,
        "nonfinite": broken[distinct].tolist(),
        "width": max(width, int((last - first).max(initial=0)) + 1),
    }


def worst_line(series: TensorSeries) -> Json:
    """The highest reading of any tensor, wherever one was sampled."""
    peaks = np.fmax.reduce(series.values, axis=1, initial=np.nan)
    seen, widths = ~np.isnan(peaks), series.last_steps - series.steps + 1
    return {
        **thinned(series.steps[seen], peaks[seen]),
        "nonfinite": series.steps[np.isinf(peaks)].tolist(),
        "width": int(widths.max(initial=1)),
    }


def applied(rate: RunSeries, factor: RunSeries) -> RunSeries | None:
    """The schedule's `rate` after the guard's cuts, or None if there was none."""
    if not (factor.low < 1).any():
        return None
    low, high = (np.interp(rate.steps, factor.steps, values) for values in (factor.low, factor.high))
    return replace(rate, low=rate.low * low, high=rate.high * high)


def marks(incidents: Sequence[tuple[int, Incident]], width: int) -> list[Json]:
    """One mark for the numbered incidents of each `width` steps, after the most urgent of them."""
    groups: dict[object, list[tuple[int, Incident]]] = {}
    for number, incident in incidents:
        key = incident.first_step // width if len(incidents) > POINTS else number
        groups.setdefault(key, []).append((number, incident))
    found = []
    for group in groups.values():
        number, one = max(group, key=lambda pair: _URGENCY.index(pair[1].outcome))
        mark = {"number": number, "step": one.first_step, "rule": one.rule, "ending": ending_of(one)}
        mark["action"] = sentence(describe(one))
        urgency = _URGENCY.index(one.outcome)
        found.append({**mark, "outcome": one.outcome, "urgency": urgency, "others": len(group) - 1})
    return found


def notes(events: Sequence[Json], incidents: Sequence[Incident], start: int, stop: int) -> list[Json]:
    """What has no incident: alerts that were only journalled, restarts, and a rate that returns by itself."""
    told = {id(event) for one in incidents for event in one.events}
    width = max(1, (stop - start) // POINTS)
    found = {
        event["step"] // width: {"step": event["step"], "text": text}
        for event in events
        if start <= event["step"] < stop and id(event) not in told and (text := _note(event))
    }
    return list(found.values())


def _note(event: Json) -> str:
    if (kind := event.get("kind")) == "repeat":
        return f"{event.get('repeats')} again, with no new alert"
    shown = kind == "resume" or (kind in ("lr", "expect-change") and event.get("source") != "operator")
    return str(event.get("message", "")).removeprefix(f"step {event['step']}: ") if shown else ""
