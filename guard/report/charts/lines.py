"""Run signals as lines, and the marks above them."""

from collections.abc import Sequence

import numpy as np

from fp8guard.incidents.incident import Incident
from fp8guard.record.jsonfiles import Json
from fp8guard.record.series import RunSeries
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


def marks(incidents: Sequence[tuple[int, Incident]], width: int) -> list[Json]:
    """One mark for the numbered incidents of each `width` steps, after the most urgent of them."""
    groups: dict[object, list[tuple[int, Incident]]] = {}
    for number, incident in incidents:
        key = incident.first_step // width if len(incidents) > POINTS else number
        groups.setdefault(key, []).append((number, incident))
    found = []
    for group in groups.values():
        number, one = max(group, key=lambda pair: _URGENCY.index(pair[1].outcome))
        mark = {"number": number, "step": one.first_step, "rule": one.rule, "actions": list(one.actions)}
        urgency = _URGENCY.index(one.outcome)
        found.append({**mark, "outcome": one.outcome, "urgency": urgency, "others": len(group) - 1})
    return found


def repeats(events: Sequence[Json], incidents: Sequence[Incident], start: int, stop: int) -> list[Json]:
    """Alerts that were only journalled, because their rule had spoken not long before."""
    told = {id(event) for one in incidents for event in one.events}
    width = max(1, (stop - start) // POINTS)
    found = {
        event["step"] // width: {"step": event["step"], "rule": str(event.get("repeats"))}
        for event in events
        if event.get("kind") == "repeat" and start <= event["step"] < stop and id(event) not in told
    }
    return list(found.values())
