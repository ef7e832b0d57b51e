"""Put data, styles and scripts into one HTML document. Users' text travels only as JSON."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from string import Template
from typing import Any

from numpy.typing import ArrayLike

from fp8guard.dashboards.page.points import thinned

_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"


@dataclass(frozen=True)
class Line:
    name: str
    x: ArrayLike
    y: ArrayLike
    """Of any length: peaks survive the thinning. A non-finite value is a gap."""


@dataclass(frozen=True)
class Plot:
    title: str
    lines: Sequence[Line]
    x_title: str = "step"


def run_page(data: Mapping[str, Any], *, live: bool) -> str:
    """The page of one run, from `fp8guard.report.page_data`. Only a live page may reach its server."""
    policy = _POLICY + ("; connect-src 'self'" if live else "")
    return _document("run", ("charts.js", "run.js"), {**data, "live": live}, policy)


def plots_page(title: str, plots: Sequence[Plot], notes: Sequence[str] = ()) -> str:
    """An offline page with a few lines of text above line plots."""
    drawn = [
        {
            "title": plot.title,
            "x_title": plot.x_title,
            "lines": [{"name": line.name, **thinned(line.x, line.y)} for line in plot.lines],
        }
        for plot in plots
    ]
    return _document("plots", ("plots.js",), {"title": title, "notes": list(notes), "plots": drawn}, _POLICY)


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
