"""An audit as a sentence, a table and a plot."""

import math
from typing import Literal

import numpy as np

from fp8guard.auditing.findings import HARMLESS_CASTS, STANDARD_ERRORS, Findings, Gap
from fp8guard.record.summary import printable
from fp8guard.report.page import Banner, Line, Plot, Tile, plots_page

_ROWS = 12
_ROWS_BESIDE_PLAN = 3
_HEADLINES: dict[str, tuple[Literal["good", "warn"], str]] = {
    "no_gap": ("good", "No measurable gap"),
    "plan": ("warn", "Some layers should leave low precision"),
    "nothing_fits": ("warn", "The budget is too small"),
}


def _loss(gap: Gap) -> str:
    return f"{gap.loss:+.3g} +- {gap.loss_error:.2g}"


def summary(found: Findings) -> str:
    if found.verdict == "no_gap":
        return (
            f"No measurable gap to high precision (loss {_loss(found.before)}), so no layer needs to leave "
            "low precision."
        )
    if found.verdict == "nothing_fits":
        least = min(layer.flops for layer in found.layers if layer.harm)
        return (
            f"There is a gap, but no layer fits a budget of {found.budget:.1%}: the least takes {least:.1%}."
        )
    return (
        f"Keep {len(found.keep)} of {len(found.layers)} layers in high precision, "
        f"for {found.flops_share:.1%} of their FLOPs (budget {found.budget:.1%})."
    )


def _evidence(found: Findings) -> list[str]:
    loss = "beyond" if found.before.loss_is_measurable else "not above"
    casts = "within" if found.cast_error <= HARMLESS_CASTS else "beyond"
    lines = [
        f"The loss gap is {loss} {STANDARD_ERRORS} standard errors, on {found.batches} "
        f"batch{'es' * (found.batches > 1)} with an exact loss of {found.exact_loss:.4g}.",
        f"The casts change the layers' own outputs or gradients by {found.cast_error:.1%}, {casts} the "
        f"{HARMLESS_CASTS:.0%} that 8-bit rounding explains.",
    ]
    by_reason: dict[str, list[str]] = {}
    for name, why in found.unscored.items():
        by_reason.setdefault(why, []).append(name)
    for why, names in by_reason.items():
        more = f" and {len(names) - 1} more" if names[1:] else ""
        lines.append(f"Not scored: {names[0]}{more}, since {why}.")
    return lines + [f"Note: {note}." for note in found.notes]


def _aligned(rows: list[tuple[str, ...]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]).rstrip() for name, *rest in rows]


def _gaps(found: Findings) -> list[tuple[str, ...]]:
    gaps = {"as it is": found.before, "with the plan": found.after}
    return [
        (title, _loss(gap), f"{gap.gradient:.1%} +- {gap.gradient_error:.1%}")
        for title, gap in gaps.items()
        if gap
    ]


def _layers(found: Findings) -> list[tuple[str, ...]]:
    keep = set(found.keep)
    kept = [layer for layer in found.layers if layer.name in keep]
    others = [layer for layer in found.layers if layer.name not in keep][:_ROWS_BESIDE_PLAN]
    rows: list[tuple[str, ...]] = [("layer", "FLOPs", "loss harm", "gradient harm", "")]
    for layer in (*kept[:_ROWS], *others):
        shares = (f"{share:.1%}" for share in (layer.flops, layer.loss, layer.gradient))
        rows.append((printable(layer.name), *shares, "keep" * (layer.name in keep)))
    if rest := kept[_ROWS:]:
        shares = (f"{share:.1%}" for share in np.sum([(x.flops, x.loss, x.gradient) for x in rest], 0))
        rows.insert(1 + _ROWS, (f"{len(rest)} more", *shares, "keep"))
    return rows


def table(found: Findings) -> str:
    gaps = _aligned([("gap to high precision", "loss", "gradient"), *_gaps(found)])
    return "\n".join(
        [summary(found), "", *_aligned(_layers(found)), "", *gaps, "", *map(printable, _evidence(found))]
    )


def plot_page(found: Findings) -> str:
    budgets, left = 100 * np.array(found.curve).T
    lines = [Line("predicted", budgets, left)]
    if (after := found.after) is not None:
        before, x = found.before, [100 * found.flops_share]
        if before.loss_is_measurable and 0 < before.loss < math.inf:
            lines.append(Line("measured: loss gap", x, [100 * after.loss / before.loss]))
        if 0 < before.gradient < math.inf:
            lines.append(
                Line("measured: squared gradient gap", x, [100 * (after.gradient / before.gradient) ** 2])
            )
    lines.append(Line("budget", [100 * found.budget] * 2, [0, 100], "guide"))
    plot = Plot("Remaining gap (%)", lines, "budget (% of the low-precision FLOPs)")
    tiles = [Tile(f"Loss gap {title}", loss) for title, loss, _ in _gaps(found)]
    tiles += [Tile(f"Gradient gap {title}", gradient) for title, _, gradient in _gaps(found)]
    banner = Banner(*_HEADLINES[found.verdict], summary(found), [("Evidence", " ".join(_evidence(found)))])
    return plots_page("Precision audit", [plot], banner=banner, figures=tiles, table=_layers(found))
