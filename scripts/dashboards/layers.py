"""Error, underflow, overflow and precision, layer by layer."""

from dataclasses import dataclass

from grafana_foundation_sdk.models.dashboard import Dashboard

from fp8guard.daemon.catalogue import LAYER_SIGNALS
from fp8guard.rules.catalog import CHECK_SIGNALS, SIGNALS
from scripts.dashboards.frame import Line, board, link, variable
from scripts.dashboards.panels import Column, Panel, heatmap, lines, stat, table, timeline
from scripts.dashboards.promql import NEEDS_STORED_SCALE, finite, peak, run, stepping

UID = "fp8guard-layers"
_LAYER = 'layer=~"$layer"'
_ROW = "{{index}} {{layer}}"  # the index puts rows in the model's order
_LINES = 10
_ROWS = 32  # more would leave no room for their names
_STORED_SCALE = ("overflow_ratio", "scale")


@dataclass(frozen=True)
class _Style:
    title: str
    unit: str = "short"
    log: bool = False


# A signal of the catalogue that is not here is drawn too, under its own name.
_STYLES = {
    "amax": _Style("amax", "sci", log=True),
    "scale": _Style("Scale", "sci", log=True),
    "overflow_ratio": _Style("Overflow ratio", log=True),
    "overflow_fraction": _Style("Clipped elements", "percentunit"),
    "underflow_fraction": _Style("Elements rounded to zero", "percentunit"),
    "quantization_error": _Style("Error of the cast", "percentunit"),
    "kurtosis": _Style("Kurtosis", log=True),
}


def _tensors(name: str) -> str:
    return run(name, _LAYER, 'tensor=~"$tensor"')


def _in_range(name: str, kind: str = "max", by: str = "layer, tensor") -> str:
    return f"{kind} by ({by}) ({kind}_over_time({_tensors(name)}[$__range] @ end()))"


def _rows(name: str) -> str:
    """The layers are chosen once for the whole range, so that their rows are unbroken."""
    values = f"max by (index, layer) ({stepping(peak(_tensors(name)))})"
    return finite(f"{values}\nand topk({_ROWS}, {_in_range(name, by='index, layer')})")


def _heatmap(title: str, about: str, query: str, unit: str, worst: float) -> Panel:
    about = f"{about} The {_ROWS} worst layers of the time range. A blank is no reading, as in BF16."
    return heatmap(title, about, _ROW, query, unit, worst)


def _worst(name: str) -> Panel:
    signal = SIGNALS[name]
    title = name.removeprefix("layer_").replace("_", " ").capitalize()
    style = _STYLES.get(name) or _Style(title, "percentunit" if "%" in signal.evidence else "short")
    kind, pick, extreme = (
        ("max", "topk", "highest") if signal.worst == "high" else ("min", "bottomk", "lowest")
    )
    values = (
        f"{kind} by (layer, tensor) ({stepping(f'{kind}_over_time({_tensors(name)}[$__rate_interval])')})"
    )
    query = finite(f"{values}\nand {pick}({_LINES}, {_in_range(name, kind)})")
    about = f"{signal.meaning} The {_LINES} {extreme} tensors of the time range."
    return lines(style.title, about, {"{{layer}} {{tensor}}": query}, style.unit, log=style.log)


def _in_threes(names: list[str]) -> list[Line]:
    panels = [_worst(name) for name in names]
    return [(9, panels[start : start + 3]) for start in range(0, len(panels), 3)]


def _counts() -> list[Panel]:
    counts = [
        stat(
            f"Layers in {name.upper()}",
            f"Guarded layers that run in {name.upper()}.",
            "max({})".format(run("layers", f'precision="{name}"')),
            limits=limits,
        )
        for name, limits in (("fp8", None), ("bf16", {1: "orange"}))
    ]
    omitted = stat(
        "Layers not shown",
        "Only the worst layers have series. `fp8guard serve --max-layers` sets how many.",
        f"max({run('omitted_layers')})",
    )
    return [*counts, omitted]


def _ranking() -> Panel:
    def column(title: str, name: str, unit: str, serious: float | None = None) -> Column:
        limits = {serious: "red"} if serious else None
        return Column(title, query=finite(_in_range(name)), unit=unit, limits=limits)

    columns = [
        Column("Layer", "layer", link=link(UID, layer="${__value.raw:percentencode}")),
        Column("Tensor", "tensor", width=110),
        column("Error", "quantization_error", "percentunit"),
        column("Underflow", "underflow_fraction", "percentunit", 0.6),
        column("Clipped", "overflow_fraction", "percentunit"),
        column("amax", "amax", "sci"),
        column("Overflow ratio", "overflow_ratio", "short", 16),
    ]
    about = "Each tensor's peaks over the time range. Click a layer to see it alone."
    return table("Worst readings", about, columns, sort="Error")


def _precision() -> list[Panel]:
    def lowest(window: str) -> str:
        return f"min_over_time({run('layer_fp8', _LAYER)}{window})"

    history = timeline(
        "Precision",
        "The layers that ran outside FP8 in the time range.",
        _ROW,
        f"min by (index, layer) ({stepping(lowest('[$__rate_interval]'))})\n"
        f"and min by (index, layer) ({lowest('[$__range] @ end()')}) == 0",
        {1: ("FP8", "blue"), 0: ("BF16", "orange")},
    )
    now = table(
        "In BF16 now",
        "`fp8guard ctl DIR fp8 LAYER` returns one to FP8.",
        [
            Column("Layer", "layer", link=link(UID, layer="${__value.raw:percentencode}")),
            Column(
                "Precision",
                query=f"min by (layer) ({run('layer_fp8', _LAYER)}) == 0",
                states={0: ("BF16", "orange")},
                width=110,
            ),
        ],
        sort="Layer",
        empty="None",
    )
    return [history.no_value("No layer has left FP8"), now]


def build() -> Dashboard:
    """What every recipe has comes first."""
    error = _heatmap(
        "Quantization error",
        "Relative error of the cast; red is 30% or more. Four bits have a larger one than eight.",
        _rows("quantization_error"),
        "percentunit",
        0.3,
    )
    underflow = _heatmap(
        "Underflow",
        "Share of sampled elements that rounded to zero; red is 60% or more. Healthy gradients can lose "
        "half, so select input and weight to see those alone.",
        _rows("underflow_fraction"),
        "percentunit",
        0.6,
    )
    overflow = _heatmap(
        "Overflow, in doublings",
        "log2 of the overflow ratio, so 0 is no clipping and 1 is twice the format's maximum. Red is a ratio "
        "of 16 or more, where the default rules skip.",
        f"log2(clamp_min({_rows('overflow_ratio')}, 1))",
        "short",
        4,
    )
    others = [name for name in LAYER_SIGNALS if name not in _STORED_SCALE]
    scales = [panel.no_value(NEEDS_STORED_SCALE) for panel in (overflow, *map(_worst, _STORED_SCALE))]
    return board(
        UID,
        "Layers",
        __doc__,
        {
            "": [(3, _counts()), (14, [error, underflow]), (10, [_ranking()]), (7, _precision())],
            "Checks of the result": _in_threes([name for name in others if name in CHECK_SIGNALS]),
            "Tensors": _in_threes([name for name in others if name not in CHECK_SIGNALS]),
            "Recipes with a stored scale": [(14, scales)],
        },
        [variable("layer", run("layer_incidents_total")), variable("tensor", run("underflow_fraction"))],
    )
