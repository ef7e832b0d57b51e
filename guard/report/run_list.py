"""The pages that the daemon has besides a run's own: the list of runs, and errors."""

from collections import Counter
from collections.abc import Sequence
from html import escape
from urllib.parse import quote

from fp8guard.incidents.health import PAUSED, troubled_first
from fp8guard.incidents.words import counted, listed
from fp8guard.record.jsonfiles import Json
from fp8guard.report.page import text_page

_TRAINING = ("healthy", "incident")
_FIGURES = ("Step", "Loss", "Tokens/s", "Incidents")


def _header(title: str) -> str:
    return f'<header><span class="brand">fp8guard</span><h1>{title}</h1></header>'


def _banner(tone: str, title: str, message: str) -> str:
    text = f'<h2 id="status">{title}</h2><p id="message">{escape(message)}</p>'
    return f'<section id="verdict" class="{tone}"><div>{text}</div></section>'


def message_page(message: str) -> str:
    return text_page("fp8guard", _header("") + _banner("quiet", "Nothing to show", message))


def runs_page(runs: Sequence[Json]) -> str:
    """`runs` are the entries of /status.json. Those in trouble come first."""
    runs = sorted(runs, key=troubled_first)
    tones = [_tone(run) for run in runs]
    troubled = len(runs) - tones.count("good")
    title = f"{counted(troubled, 'run')} need{'s' * (troubled == 1)} a look" if troubled else "All is well"
    states = Counter("training" if run["status"] in _TRAINING else run["status"] for run in runs)
    counts = [
        f"{'all' if count == len(runs) > 1 else f'{count:,}'} {state}" for state, count in states.items()
    ]
    message = f"{counted(len(runs), 'run')}: {listed(counts)}."
    tone = next(tone for tone in ("bad", "warn", "good") if tone in tones)
    head = "".join(f"<th>{name}</th>" for name in ("Run", "Status", *_FIGURES, ""))
    table = f'<main class="card"><table class="runs"><tr>{head}</tr>{"".join(map(_row, runs))}</table></main>'
    return text_page(f"{title} \u00b7 fp8guard", _header("Runs") + _banner(tone, title, message) + table)


def _tone(run: Json) -> str:
    return str(run.get("tone", "bad"))  # an unreadable run has none


def _title(run: Json) -> str:
    return str(run.get("title") or run["status"].capitalize())


def _row(run: Json) -> str:
    signals, link = run.get("signals", {}), quote(run["place"], safe="", errors="surrogateescape")
    speed = signals.get("tokens_per_second") if run["status"] in _TRAINING else None
    values = (
        (run.get("step"), ","),
        (signals.get("loss"), ".4g"),
        (speed, ",.0f"),
        (run.get("incidents"), ","),
    )
    figures = (
        "<td></td>" if value is None else f'<td data-label="{label}">{_figure(value, style)}</td>'
        for label, (value, style) in zip(_FIGURES, values, strict=True)
    )
    tone = "quiet" if _title(run) in ("Finished", PAUSED) else _tone(run)
    return (
        f'<tr><td><a href="runs/{link}/">{escape(run["run"])}</a></td>'
        f'<td><span class="status {tone}">{_title(run)}</span></td>'
        f"{''.join(figures)}<td>{escape(run['message'])}</td></tr>"
    )


def _figure(value: float | str, style: str) -> str:
    """Strict JSON gives a non-finite number as a string."""
    return escape(value) if isinstance(value, str) else format(value, style)
