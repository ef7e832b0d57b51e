"""A run as one page: live from the daemon, or as a file that needs no server."""

import math
import os
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fp8guard.errors import GuardError
from fp8guard.incidents.explanation import Explanation, explain, explain_run
from fp8guard.incidents.explanation.actions import decisive, is_replayed, tensors_of
from fp8guard.incidents.explanation.banner import (
    judging,
    key_figures,
    replay_figures,
    replay_verdict,
    verdict,
)
from fp8guard.incidents.health import Health
from fp8guard.incidents.incident import Incident, targets
from fp8guard.incidents.reader import RunReader
from fp8guard.incidents.words import counted, sentence
from fp8guard.record import directory
from fp8guard.record.jsonfiles import Json, jsonable, number, publish
from fp8guard.record.table import Array
from fp8guard.report.charts import BINS, Charts, Detail, is_sampled
from fp8guard.report.page import run_page
from fp8guard.rules.catalog import SIGNALS

INCIDENTS_LISTED = 200
CLOSE_UPS = 20
REPORT_LAYERS = 64
_LAYERS_OF_AN_INCIDENT = 4
_JOURNAL_LINES = 12
_MARGIN = 32  # the record keeps every tensor for this many steps around an incident
_HAVE_MAPS = ("overflow_ratio", "overflow_fraction", "underflow_fraction")


def page_data(
    reader: RunReader,
    start: int | None = None,
    stop: int | None = None,
    *,
    layer: str | None = None,
    signal: str | None = None,
) -> Json:
    """All that the page shows, as strict JSON data. Its charts cover `start <= step < stop`.

    They include every signal of `layer`, and a heatmap of `signal`.
    """
    data, charts = _without_charts(reader)
    first, end = data["steps"]
    low = first if start is None else min(max(start, first), end)
    high = end if stop is None else max(min(stop, end), low)
    signals = [name for name in (signal or data["first_map"],) if name in charts.signals]
    return {**data, "views": charts.live(Detail(low, high, signals, [layer] if layer else []))}


def page_html(reader: RunReader, live: bool) -> str:
    """A live page polls "data.json" for `page_data`. Any other carries layers and close-ups of incidents."""
    if live:
        return run_page(page_data(reader), live=True)
    data, charts = _without_charts(reader)
    (start, stop), cards = data["steps"], data["incidents"][:CLOSE_UPS]
    named = list(dict.fromkeys(layer for card in data["incidents"] for layer in card["layers"]))
    named = named[: REPORT_LAYERS // 2]
    whole = Detail(start, stop, data["maps"], named, REPORT_LAYERS - len(named))
    close_ups = [_close_up(card, data) for card in cards] if stop - start > BINS else []
    return run_page({**data, "views": charts.offline(whole, close_ups)}, live=False)


def write_report(run_dir: str | os.PathLike[str], path: str | os.PathLike[str]) -> None:
    """Write the run's page as one file."""
    page, path = page_html(RunReader(run_dir), live=False), Path(path)
    if (
        path.is_file()
        and path.suffix not in (".html", ".htm")
        and Path(run_dir).resolve() in path.resolve().parents
    ):
        raise GuardError(f"cannot write the report to {path}: it is part of the run. Name another file.")
    write_page(page, path)


def write_page(html: str, path: Path) -> None:
    """An earlier file stays as it was unless this succeeds."""
    page = html.encode()
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_bytes(page)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            publish(path.resolve(), [page])
    except OSError as error:
        raise GuardError(
            f"cannot write the report to {path}: {error.strerror}. Name another file."
        ) from error


def _without_charts(reader: RunReader) -> tuple[Json, Charts]:
    health, incidents = reader.health(worst_layers=1), reader.incidents(by_hand=True)
    steps, state, earlier = reader.step_range(), reader.state(), reader.earlier_incidents()
    listed, charts = explain_run(reader, incidents[-INCIDENTS_LISTED:], health), Charts(reader, incidents)
    replay, concerned = state.get("replay"), {id_ for one in health.concerns for id_ in one.incidents}
    older = [one for one in incidents[:-INCIDENTS_LISTED] if one.id in concerned]
    told = [*explain_run(reader, older, health), *listed]
    points = reader.run_series("loss").steps if replay else None
    first = len(incidents) - len(listed) + 1
    cards = [
        _card(place, one, _around(one.incident, steps, points)) for place, one in enumerate(listed, first)
    ]
    maps = [name for name in charts.signals if name not in _HAVE_MAPS]
    audits = [event for event in reader.run_events() if event.get("kind") == "audit"]
    data = {
        "run": reader.name,
        "about": _about(reader.info() | state, "replay" if replay else health.mode),
        "time": time.time(),
        "verdict": replay_verdict(replay, incidents, told) if replay else verdict(health, incidents, told),
        "figures": replay_figures(replay, health) if replay else key_figures(health),
        "rate_note": _rate_note(health, listed),
        "checkpoints": jsonable(health.checkpoints),
        "idle_rules": replay["idle_rules"] if replay else [],
        "steps": [steps.start, steps.stop],
        "restarts": replay["restarts"] if replay else [],
        "layers": health.layers,
        "layer_names": charts.layers,
        "signals": {name: _signal(name) for name in charts.signals},
        "maps": maps,
        "first_map": _first_map(maps, cards),
        "map_leads": any(card["standing"] and card["signal"] in maps for card in cards),
        "judging": sentence(said) if (said := judging(health)) else "",
        "gradients_first": _blames_gradients(incidents),
        "incidents": cards[::-1],
        "unlisted": first - 1,
        "earlier": None if earlier is None else [explain(one).summary for one in earlier[-INCIDENTS_LISTED:]],
        "audit": {"step": audits[-1]["step"], "plan": audits[-1].get("plan")} if audits else None,
    }
    return data, charts


def _close_up(card: Json, data: Json) -> Detail:
    start, stop = card["around"]
    signals = [name for name in data["maps"] if name in (card["signal"], data["first_map"])]
    return Detail(start, stop, signals, card["layers"])


def _signal(name: str) -> Json:
    known = SIGNALS.get(name)
    return {
        "meaning": known.meaning.replace("`", "") if known else "",
        "sampled": is_sampled(name),
        "worst": known.worst if known else "high",
    }


def _first_map(maps: Sequence[str], cards: Sequence[Json]) -> str | None:
    """That of a standing alert or of the latest incident that the other maps miss, or else a sampled one."""
    ordered = [*(card for card in cards if card["standing"]), *reversed(cards)]
    blamed = (card["signal"] for card in ordered if card["signal"] in maps)
    return next(iter([*blamed, *filter(is_sampled, maps), *maps]), None)


def _around(incident: Incident, steps: range, points: Array | None) -> tuple[int, int]:
    """A log may have a point only every many steps, so there the margin counts its `points`."""
    low, high = incident.first_step - _MARGIN, incident.last_step + _MARGIN
    if points is not None and len(points):
        at = np.add(np.searchsorted(points, (incident.first_step, incident.last_step)), (-_MARGIN, _MARGIN))
        low, high = points[np.clip(at, 0, len(points) - 1)].tolist()
    start = min(max(steps.start, low), steps.stop)
    return start, max(start, min(steps.stop, high + 1))


def _card(place: int, explanation: Explanation, around: tuple[int, int]) -> Json:
    incident = explanation.incident
    lines = (
        e for e in (decisive(incident), *incident.events) if incident.layers[:1] == tuple(e["layers"][:1])
    )
    line: Json = next((e for e in lines if e["layers"] and e["signals"]), {"signals": [], "subject": None})
    limit = number(line.get("threshold")) if line["subject"] in line["signals"] else math.nan
    acted_on = (layer for event in incident.events for layer in targets(event))
    return {
        "id": incident.id,
        "number": place,
        "title": explanation.title,
        "lines": list(explanation.lines.items()),
        "journal": _journal(incident),
        "standing": explanation.standing,
        "outcome": incident.outcome,
        "ending": explanation.ending,
        "time": None if is_replayed(incident) else incident.start_time,
        "around": around,
        "layers": list(dict.fromkeys([*incident.layers, *acted_on]))[:_LAYERS_OF_AN_INCIDENT],
        "origin": incident.origin,
        "signal": line["subject"] if math.isfinite(limit) else next(iter(line["signals"]), None),
        "limit": limit if math.isfinite(limit) else None,
    }


def _journal(incident: Incident) -> list[str]:
    lines = [str(line["message"]) for line in incident.events if line.get("message")]
    if (hidden := len(lines) - _JOURNAL_LINES) <= 1:
        return lines
    end = _JOURNAL_LINES // 3
    where = "fp8guard replay --json" if is_replayed(incident) else f"the run's {directory.JOURNAL}"
    return [
        *lines[: _JOURNAL_LINES - end],
        f"\u2026 {hidden:,} more lines: see {where} \u2026",
        *lines[-end:],
    ]


def _rate_note(health: Health, told: Sequence[Explanation]) -> str:
    """Why the rate that was applied differs from the schedule's, and how to undo that."""
    for concern in health.concerns:
        if concern.kind == "rate-cut":
            advice = (one.lines.get("Change", "") for one in told if one.incident.id in concern.incidents)
            return " ".join([concern.text, *advice])
    cuts = [one for one in told if one.incident.applied and "lr" in one.incident.actions]
    return f"The latest cut: {cuts[-1].summary}" if cuts else ""


def _blames_gradients(incidents: Sequence[Incident]) -> bool:
    events = (event for one in reversed(incidents) for event in one.events)
    latest = next((event for event in events if "underflow_fraction" in event["signals"]), {})
    return any(name.endswith("/grad_output") for name in tensors_of(latest)[:1])


def _about(info: Json, mode: str | None) -> list[str]:
    size = info.get("world_size")
    facts = [
        {"observe": "observing only", "enforce": "enforcing", "replay": "a replayed log"}.get(
            mode or "", mode
        ),
        info.get("recipe"),
        info.get("rules") and f"rules: {info['rules']}",
        isinstance(size, int) and size > 1 and counted(size, "rank"),
    ]
    return [str(fact) for fact in facts if fact]
