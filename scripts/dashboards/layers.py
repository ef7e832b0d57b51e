"""Overflow, underflow and precision, layer by layer."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from scripts.dashboards.frame import board, link, variable
from scripts.dashboards.panels import Column, Panel, heatmap, lines, stat, table, timeline
from scripts.dashboards.promql import peak, run

UID = "fp8guard-layers"
_LAYER = 'layer=~"$layer"'
_ROW = "{{index}} {{layer}}"  # the index puts rows in the model's order
_LINES = 10


def _tensors(name: str) -> str:
    return run(name, _LAYER, 'tensor=~"$tensor"')


def _by_layer(name: str) -> str:
    return f"max by (index, layer) ({peak(_tensors(name))})"


def _in_range(name: str, kind: str = "max") -> str:
    return f"{kind} by (layer, tensor) ({kind}_over_time({_tensors(name)}[$__range] @ end()))"


def _worst(title: str, about: str, name: str, unit: str, *, log: bool = False, kind: str = "max") -> Panel:
    """The tensors are chosen once for the whole range, so that their lines are unbroken."""
    values = f"{kind} by (layer, tensor) ({kind}_over_time({_tensors(name)}[$__rate_interval]))"
    pick, extreme = ("topk", "highest") if kind == "max" else ("bottomk", "lowest")
    query = f"{values}\nand {pick}({_LINES}, {_in_range(name, kind)})"
    about = f"{about} The {_LINES} {extreme} tensors of the time range."
    return lines(title, about, {"{{layer}} {{tensor}}": query}, unit, log=log)


def build() -> Dashboard:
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
    overflow = heatmap(
        "Overflow ratio",
        "amax x scale / the format's maximum. Above 1 values were clipped; red is 16 or more, where the "
        "default rules skip. A blank is no reading, as for a layer in BF16.",
        _ROW,
        f"clamp_max({_by_layer('overflow_ratio')}, 1e12)",  # an Inf would be drawn as a blank
        "short",
        worst=16,
    )
    underflow = heatmap(
        "Underflow",
        "Share of sampled elements that rounded to zero; red is 60% or more. Healthy gradients can lose "
        "half, so select input and weight to see those alone.",
        _ROW,
        _by_layer("underflow_fraction"),
        "percentunit",
        worst=0.6,
    )
    precision = timeline(
        "Precision",
        "When each layer ran outside FP8.",
        _ROW,
        f"min by (index, layer) (min_over_time({run('layer_fp8', _LAYER)}[$__rate_interval]))",
        {1: ("FP8", "blue"), 0: ("BF16", "orange")},
    )
    ranking = table(
        "Worst readings",
        "Each tensor's peaks over the time range. Click a layer to see it alone.",
        [
            Column("Layer", "layer", link=link(UID, layer="${__value.raw:percentencode}")),
            Column("Tensor", "tensor", width=110),
            Column("Overflow ratio", query=_in_range("overflow_ratio"), unit="short", limits={16: "red"}),
            Column("Clipped", query=_in_range("overflow_fraction"), unit="percentunit"),
            Column(
                "Underflow", query=_in_range("underflow_fraction"), unit="percentunit", limits={0.6: "red"}
            ),
            Column("amax", query=_in_range("amax"), unit="sci"),
        ],
        sort="Overflow ratio",
    )
    detail = [
        _worst("amax", "Largest absolute value.", "amax", "sci", log=True),
        _worst("Scale", "A fall means an outlier in the amax history.", "scale", "sci", log=True, kind="min"),
    ]
    sampled = [
        _worst(
            "Clipped elements",
            "Share of sampled elements that saturated.",
            "overflow_fraction",
            "percentunit",
        ),
        _worst("Quantization error", "Relative error of the cast.", "quantization_error", "percentunit"),
        _worst("Kurtosis", "3 for a normal tensor. Outliers raise it.", "kurtosis", "short", log=True),
    ]
    return board(
        UID,
        "Layers",
        __doc__,
        {
            "": [(3, [*counts, omitted]), (14, [overflow, underflow]), (14, [precision, ranking])],
            "Tensors": [(9, detail), (9, sampled)],
        },
        [variable("layer", run("layer_fp8")), variable("tensor", run("amax"))],
    )
