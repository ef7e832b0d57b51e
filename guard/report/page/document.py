"""Put data, styles and scripts into one HTML document. Users' text travels only as JSON."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from html import escape
from importlib import resources
from string import Template
from typing import Any, Literal

from numpy.typing import ArrayLike

from fp8guard.report.page.points import thinned

_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"


@dataclass(frozen=True)
class Line:
    name: str
    x: ArrayLike
    y: ArrayLike
    """Of any length: peaks survive the thinning. A non-finite value is a gap."""
    role: Literal["guide", "faint"] | None = None
    """A guide is a level to judge the others by, and a faint line is noise behind its own mean."""


@dataclass(frozen=True)
class Plot:
    title: str
    lines: Sequence[Line]
    x_title: str = "step"


@dataclass(frozen=True)
class Banner:
    tone: Literal["good", "warn", "bad", "quiet"]
    title: str
    message: str
    notes: Sequence[tuple[str, str]] = ()
    """A label and a text each."""


@dataclass(frozen=True)
class Tile:
    """A key figure."""

    label: str
    value: str
    note: str = ""


def run_page(data: Mapping[str, Any], *, live: bool) -> str:
    """The page of one run, from `fp8guard.report.run.page_data`. Only a live page may reach its server."""
    policy = _POLICY + ("; connect-src 'self'" if live else "")
    scripts = ("names.js", "charts.js", "heatmaps.js", "layer.js", "audit.js", "summary.js", "run.js")
    return _document("run", scripts, {**data, "live": live}, policy)


def plots_page(
    title: str,
    plots: Sequence[Plot],
    notes: Sequence[str] = (),
    *,
    banner: Banner | None = None,
    figures: Sequence[Tile] = (),
    table: Sequence[Sequence[str]] = (),
) -> str:
    """An offline page of line plots, laid out like a run's. The first row of `table` is its head."""
    drawn = [
        {
            "title": plot.title,
            "x_title": plot.x_title,
            "lines": [
                {"name": line.name, "role": line.role, **thinned(line.x, line.y)} for line in plot.lines
            ],
        }
        for plot in plots
    ]
    above = {"banner": banner and asdict(banner), "figures": list(map(asdict, figures)), "notes": list(notes)}
    return _document(
        "plots", ("plots.js",), {"title": title, **above, "plots": drawn, "table": table}, _POLICY
    )


def text_page(title: str, body: str) -> str:
    """A page without scripts, which reloads itself. `body` is HTML, in which users' text has been escaped."""
    return Template(_asset("text.html")).substitute(title=escape(title), style=_asset("page.css"), body=body)


def _document(body: str, scripts: Sequence[str], data: Mapping[str, Any], policy: str) -> str:
    return Template(_asset("document.html")).substitute(
        policy=policy,
        style=_asset("page.css"),
        body=_asset(f"{body}.html"),
        # With no "<" left, no text can close the script element or open a comment in it.
        data=json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"),
        plotly=_plotly(),
        scripts="\n".join(map(_asset, ("common.js", *scripts))),
    )


def _asset(name: str) -> str:
    return (resources.files(__package__) / name).read_text(encoding="utf-8")


@functools.cache
def _plotly() -> str:
    from plotly.offline import get_plotlyjs

    return str(get_plotlyjs())
