"""The pages that the daemon has besides a run's own: the list of runs, and errors."""

from collections.abc import Sequence
from html import escape
from urllib.parse import quote

from fp8guard.record.jsonfiles import Json

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.3rem } a { color: inherit; font-weight: 600 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .55rem .9rem .55rem 0; border-bottom: 1px solid #8884 }
th { font-weight: 500; opacity: .7 } td:first-child, td:last-child { overflow-wrap: anywhere }
.status { padding: .1rem .6rem; border-radius: 1rem; color: #fff; background: #b42318 }
.healthy { background: #1a7f37 } .incident { background: #b54708 } .finished { background: #57606a }
"""
_ATTENTION = ("incident", "stalled", "healthy", "dead", "stopped", "unreadable", "finished")


def _page(body: str) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta http-equiv="refresh" content="5">'
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
        f"<title>fp8guard</title><style>{_STYLE}</style><h1>fp8guard</h1>{body}</html>"
    )


def message_page(message: str) -> str:
    return _page(f"<p>{escape(message)}</p>")


def runs_page(runs: Sequence[Json]) -> str:
    """`runs` are the entries of /status.json. Live runs come first, those in trouble at the top."""
    rows = []
    for run in sorted(runs, key=lambda run: (_ATTENTION.index(run["status"]), run["run"])):
        loss = run.get("signals", {}).get("loss", "")
        link = quote(run["place"], safe="", errors="surrogateescape")
        cells = [
            f'<a href="runs/{link}/">{escape(run["run"])}</a>',
            f'<span class="status {run["status"]}">{run["status"]}</span>',
            "" if run.get("step") is None else f"{run['step']:,}",
            f"{loss:.4g}" if isinstance(loss, float) else escape(str(loss)),
            str(run.get("incidents", "")),
            escape(run["message"]),
        ]
        rows.append(f"<tr><td>{'</td><td>'.join(cells)}</td></tr>")
    head = "".join(f"<th>{name}</th>" for name in ("Run", "Status", "Step", "Loss", "Incidents", ""))
    return _page(f"<table><tr>{head}</tr>{''.join(rows)}</table>")
