"""A run as one page: live from the daemon, or as a file that needs no server."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from fp8guard.charts import BINS, Charts
from fp8guard.dashboards.page import run_page
from fp8guard.errors import GuardError
from fp8guard.explanation import Explanation, explain_run
from fp8guard.explanation.actions import tensors_of
from fp8guard.explanation.banner import key_figures, replay_figures, replay_verdict, verdict
from fp8guard.explanation.words import counted
from fp8guard.record import Incident, RunReader
from fp8guard.record.jsonfiles import Json, publish

INCIDENTS_LISTED = 200
CLOSE_UPS = 20
_JOURNAL_LINES = 12
_MARGIN = 32  # the record keeps every tensor for this many steps around an incident


def page_data(reader: RunReader, start: int | None = None, stop: int | None = None) -> Json:
    """All that the page shows, as strict JSON data. Its charts cover `start <= step < stop`."""
    return _data(reader, start, stop, close_ups=0)


def page_html(reader: RunReader, live: bool) -> str:
    """A live page polls "data.json" for `page_data`. Any other carries close-ups of its incidents."""
    return run_page(_data(reader, None, None, close_ups=0 if live else CLOSE_UPS), live=live)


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


def _data(reader: RunReader, start: int | None, stop: int | None, *, close_ups: int) -> Json:
    health, incidents, steps = (
        reader.health(worst_layers=1),
        reader.incidents(by_hand=True),
        reader.step_range(),
    )
    listed = explain_run(reader, incidents[-INCIDENTS_LISTED:])
    charts = Charts(reader, incidents)
    low = steps.start if start is None else min(max(start, steps.start), steps.stop)
    high = steps.stop if stop is None else max(min(stop, steps.stop), low)
    views = [charts.between(low, high)]
    if close_ups and len(steps) > BINS:
        views += charts.close_ups([_around(incident, steps) for incident in incidents[-close_ups:]])
    replay, latest = reader.state().get("replay"), listed[-1] if listed else None
    first = len(incidents) - len(listed) + 1
    return {
        "run": reader.name,
        "about": _about(reader.info() | reader.state(), health.mode),
        "time": time.time(),
        "verdict": replay_verdict(replay, incidents, latest)
        if replay
        else verdict(health, incidents, latest),
        "figures": replay_figures(replay, health) if replay else key_figures(health),
        "steps": [steps.start, steps.stop],
        "layers": health.layers,
        "views": views,
        "gradients_first": _blames_gradients(incidents),
        "incidents": [_card(number, one, steps) for number, one in enumerate(listed, first)][::-1],
        "unlisted": first - 1,
    }


def _around(incident: Incident, steps: range) -> tuple[int, int]:
    start = min(max(steps.start, incident.first_step - _MARGIN), steps.stop)
    return start, max(start, min(steps.stop, incident.last_step + _MARGIN + 1))


def _card(number: int, explanation: Explanation, steps: range) -> Json:
    incident = explanation.incident
    return {
        "id": incident.id,
        "number": number,
        "title": explanation.title,
        "lines": list(explanation.lines.items()),
        "journal": [str(line["message"]) for line in incident.events[:_JOURNAL_LINES] if line.get("message")],
        "outcome": incident.outcome,
        "time": incident.start_time,
        "around": _around(incident, steps),
    }


def _blames_gradients(incidents: Sequence[Incident]) -> bool:
    events = (event for one in reversed(incidents) for event in one.events)
    latest = next((event for event in events if "underflow_fraction" in event["signals"]), {})
    return any(name.endswith("/grad_output") for name in tensors_of(latest)[:1])


def _about(info: Json, mode: str | None) -> list[str]:
    size = info.get("world_size")
    facts = [
        {"observe": "observing only", "enforce": "enforcing"}.get(mode or "", mode),
        info.get("recipe"),
        info.get("rules") and f"rules: {info['rules']}",
        isinstance(size, int) and size > 1 and counted(size, "rank"),
    ]
    return [str(fact) for fact in facts if fact]
