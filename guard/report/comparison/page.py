"""A comparison as a page."""

from typing import Literal

import numpy as np

from fp8guard.report.comparison.curves import Curves
from fp8guard.report.comparison.gaps import Comparison, Figure, paired
from fp8guard.report.comparison.presentation import FIGURES, findings, labels, table
from fp8guard.report.page import Banner, Line, Plot, Tile, plots_page

_HEADLINES: dict[str, tuple[Literal["good", "warn", "bad", "quiet"], str]] = {
    "same": ("good", "Identical"),
    "within_noise": ("good", "No consistent gap"),
    "b_better": ("good", "B is better"),
    "b_worse": ("warn", "B is worse"),
    "nonfinite": ("bad", "A run has diverged"),
    "too_short": ("quiet", "Too short to tell"),
}
_MEANS = 40


def plot_page(a: Curves, b: Curves, result: Comparison) -> str:
    verdict, *details = findings(result)
    notes = [*labels(result), *([("Details", " ".join(details))] if details else [])]
    banner = Banner(*_HEADLINES[result.verdict], verdict, notes)
    plots = [plot for plot in _plots(a, b, result) if plot.lines]
    return plots_page("B against A", plots, banner=banner, figures=_tiles(result), table=table(result))


def _tiles(result: Comparison) -> list[Tile]:
    loss = result.loss
    relative = "" if loss.relative_gap is None else f"{loss.relative_gap:+.2%}, "
    tiles = [Tile("Final loss gap", f"{loss.gap:+.3g}", f"{relative}from {loss.a:.5g} to {loss.b:.5g}")]
    if loss.margin:
        tiles.append(Tile("Margin", f"{loss.margin:.2g}", "the least gap that would show"))
    if val := result.validation:
        tiles.append(
            Tile("Validation perplexity", f"{val.relative_perplexity_gap:+.2%}", f"at step {val.step:,}")
        )
    for signal, (title, unit, style) in FIGURES.items():
        figure: Figure = getattr(result, signal)
        if figure.a and figure.b and figure.ratio:
            change = f"from {figure.a / unit:{style}} to {figure.b / unit:{style}}"
            tiles.append(Tile(_heading(title), f"{figure.ratio - 1:+.1%}", change))
    return tiles


def _heading(title: str) -> str:
    return "Step time (s)" if title == "s/step" else title[:1].upper() + title[1:]


@np.errstate(all="ignore")
def _plots(a: Curves, b: Curves, result: Comparison) -> list[Plot]:
    def both(signal: str, unit: float = 1.0) -> list[Line]:
        curves = [(side, run.signals[signal]) for side, run in (("A", a), ("B", b)) if signal in run.signals]
        return [Line(side, curve.steps, curve.values / unit) for side, curve in curves]

    return [
        Plot("Training loss", both("loss")),
        Plot("Loss gap, B minus A", _gap(a, b, result)),
        Plot("Validation perplexity", [Line(one.name, one.x, np.exp(one.y)) for one in both("val_loss")]),
        *(
            Plot(_heading(title.removeprefix("peak ")), both(signal, unit))
            for signal, (title, unit, _) in FIGURES.items()
        ),
    ]


def _gap(a: Curves, b: Curves, result: Comparison) -> list[Line]:
    pair = paired(a.signals["loss"], b.signals["loss"])
    gap, size = pair.b - pair.a, len(pair.steps) // _MEANS
    lines = [Line("each step", pair.steps, gap, "faint" if size > 1 else None)]
    if size > 1:
        steps, means = (each[len(each) % size :].reshape(-1, size).mean(1) for each in (pair.steps, gap))
        lines.append(Line(f"mean of {size:,}", steps, means))
    first, last = result.loss.first_step, result.loss.last_step
    if margin := result.loss.margin:
        band = [margin, margin, np.nan, -margin, -margin]
        lines.append(Line("margin", [first, last, last, first, last], band, "guide"))
    return lines
