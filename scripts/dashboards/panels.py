"""The kinds of panel, in one style."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, prometheus, statetimeline
from grafana_foundation_sdk.builders import heatmap as heatmaps
from grafana_foundation_sdk.builders import stat as stats
from grafana_foundation_sdk.builders import table as tables
from grafana_foundation_sdk.builders import timeseries as series
from grafana_foundation_sdk.builders import trend as trends
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

DATASOURCE = kinds.DataSourceRef(type_val="prometheus", uid="${datasource}")
_DECIMALS = {"sci": 2}  # left to itself, this unit prints sixteen

Panel = Any  # the SDK's panel builders share their methods but no base class
Limits = Mapping[float, str]
"""The colour from each value upwards."""
States = Mapping[Any, tuple[str, str]]
"""The text and the colour of each value."""


@dataclass(frozen=True)
class Column:
    title: str
    field: str = ""
    """The label to show, for a column without a query."""
    query: str = ""
    unit: str = ""
    width: int = 0
    states: States | None = None
    limits: Limits | None = None
    link: str = ""


def _panel(
    builder: Panel, title: str, about: str, unit: str, queries: Sequence[prometheus.Dataquery]
) -> Panel:
    targets = [
        query.ref_id(chr(ord("A") + index)).datasource(DATASOURCE) for index, query in enumerate(queries)
    ]
    if unit in _DECIMALS:
        builder.decimals(_DECIMALS[unit])
    return builder.title(title).description(about).datasource(DATASOURCE).unit(unit).targets(targets)


def _ranges(queries: Mapping[str, str]) -> list[prometheus.Dataquery]:
    return [prometheus.Dataquery().expr(text).legend_format(name).range() for name, text in queries.items()]


def _thresholds(limits: Limits, base: str) -> dashboard.ThresholdsConfig:
    steps = [model.Threshold(color=base), *(model.Threshold(*step) for step in limits.items())]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)


def _mappings(states: States) -> list[model.ValueMapping]:
    results = {str(value): model.ValueMappingResult(text, color) for value, (text, color) in states.items()}
    return [model.ValueMap(results)]


def _legend(shown: bool) -> common.VizLegendOptions:
    legend = common.VizLegendOptions().display_mode(kinds.LegendDisplayMode.LIST)
    return legend.placement(kinds.LegendPlacement.BOTTOM).show_legend(shown)


def _tooltip(mode: kinds.TooltipDisplayMode) -> common.VizTooltipOptions:
    return common.VizTooltipOptions().mode(mode).sort(kinds.SortOrder.DESCENDING)


def stat(
    title: str,
    about: str,
    query: str,
    unit: str = "none",
    *,
    limits: Limits | None = None,
    states: States | None = None,
    label: str = "",
) -> Panel:
    """The present value, or with `label` that label's text. An old value would pass for a healthy run."""
    target = (
        prometheus.Dataquery().expr(query).legend_format(f"{{{{{label}}}}}" if label else title).instant()
    )
    return (
        _panel(stats.Panel(), title, about, unit, [target])
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(kinds.BigValueGraphMode.NONE)
        .color_mode(kinds.BigValueColorMode.BACKGROUND_SOLID if states else kinds.BigValueColorMode.VALUE)
        .text_mode(kinds.BigValueTextMode.NAME if label else kinds.BigValueTextMode.VALUE)
        .thresholds(_thresholds(limits or {}, "gray" if states else "text"))
        .mappings(_mappings(states) if states else [])
        .no_value("no data")
    )


def lines(
    title: str,
    about: str,
    queries: Mapping[str, str],
    unit: str = "none",
    *,
    log: bool = False,
    limits: Limits | None = None,
) -> Panel:
    """`queries` are keyed by their legends."""
    panel = (
        _panel(series.Panel(), title, about, unit, _ranges(queries))
        .legend(_legend(True))
        .tooltip(_tooltip(kinds.TooltipDisplayMode.MULTI))
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
        .line_width(1)
    )
    if log:
        panel.scale_distribution(_log_scale())
    if limits:
        style = common.GraphThresholdsStyleConfig().mode(kinds.GraphThresholdsStyleMode.DASHED)
        panel.thresholds(_thresholds(limits, "transparent")).thresholds_style(style)
    return panel


def by_step(title: str, about: str, step: str, query: str, unit: str, *, log: bool = False) -> Panel:
    """One line for each run. `step` and `query` are by run, and their readings of one time make a point."""
    queries = (f"{step} and on (run) {query}", f"{query} < +Inf")
    targets = [prometheus.Dataquery().expr(text).format(PromQueryFormat.TABLE).range() for text in queries]
    # The panel takes one table, whose first column must rise. Each run has rows of its own in it.
    steps = {
        "merge": {},
        "filterByValue": {
            "type": "exclude",
            "match": "any",
            "filters": [{"fieldName": f"Value #{name}", "config": {"id": "isNull"}} for name in "AB"],
        },
        "organize": {"excludeByName": {}, "indexByName": {}, "renameByName": {"Value #A": "Step"}},
        "sortBy": {"sort": [{"field": "Step"}]},
        "groupingToMatrix": {
            "rowField": "Step",
            "columnField": "run",
            "valueField": "Value #B",
            "emptyValue": "null",
        },
    }
    panel = (
        _panel(trends.Panel(), title, about, unit, targets)
        .transformations(_transformations(steps))
        .max_data_points(2000)
        .legend(_legend(True))
        .tooltip(_tooltip(kinds.TooltipDisplayMode.MULTI))
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC_BY_NAME))
        .span_nulls(True)
        .line_width(1)
    )
    axis = {"unit": "locale", "decimals": 0, "custom.scaleDistribution": {"type": "linear"}}
    panel.override_by_name("Step", [model.DynamicConfigValue(*setting) for setting in axis.items()])
    return panel.scale_distribution(_log_scale()) if log else panel


def _log_scale() -> common.ScaleDistributionConfig:
    return common.ScaleDistributionConfig().type(kinds.ScaleDistribution.LOG).log(10)


def _transformations(steps: Mapping[str, Any]) -> list[model.DataTransformerConfig]:
    return [model.DataTransformerConfig(name, options=options) for name, options in steps.items()]


def rates(title: str, about: str, queries: Mapping[str, str]) -> Panel:
    """Counts of events, which are mostly zero."""
    panel = lines(title, about, queries, "short").line_interpolation(kinds.LineInterpolation.STEP_BEFORE)
    return panel.fill_opacity(30).min(0).axis_soft_max(1)


def heatmap(title: str, about: str, legend: str, query: str, unit: str, worst: float) -> Panel:
    """One row for each series, from blue at 0 to red at `worst`."""
    colors = heatmaps.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("RdYlBu").steps(64)
    return (
        _panel(heatmaps.Panel(), title, about, unit, _ranges({legend: query}))
        .max_data_points(120)
        .calculate(False)
        .rows_frame(heatmaps.RowsHeatmapOptions().layout(kinds.HeatmapCellLayout.UNKNOWN).value(title))
        .color(colors.min(0).max(worst))
        .filter_values(heatmaps.FilterValueRange().le(-1))  # by default a healthy 0 looks like no reading
        .cell_values(heatmaps.CellValues().unit(unit))
        .cell_gap(0)
        .y_axis(heatmaps.YAxisConfig().axis_placement(kinds.AxisPlacement.LEFT).reverse(True))
        .tooltip(heatmaps.HeatmapTooltip().mode(kinds.TooltipDisplayMode.SINGLE))
        .show_legend()
    )


def timeline(title: str, about: str, legend: str, query: str, states: States) -> Panel:
    return (
        _panel(statetimeline.Panel(), title, about, "none", _ranges({legend: query}))
        .mappings(_mappings(states))
        # Under the default scheme, thresholds, Grafana would name the states by threshold instead.
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("gray"))
        .merge_values(True)
        .show_value(kinds.VisibilityMode.AUTO)
        .legend(_legend(False))
        .tooltip(_tooltip(kinds.TooltipDisplayMode.SINGLE))
        .per_page(32)
    )


def table(title: str, about: str, columns: Sequence[Column], sort: str, empty: str = "no data") -> Panel:
    """Joins the columns' queries on the labels that they share. Rows go by `sort`, largest first."""
    queries = [column.query for column in columns if column.query]
    values = iter(["Value"] if len(queries) == 1 else [f"Value #{letter}" for letter in "ABCDEFGHIJ"])
    titles = {next(values) if column.query else column.field: column.title for column in columns}
    targets = [prometheus.Dataquery().expr(text).format(PromQueryFormat.TABLE).instant() for text in queries]
    steps = {
        "merge": {},
        "filterFieldsByName": {"include": {"names": list(titles)}},
        "organize": {
            "excludeByName": {},
            "indexByName": {field: index for index, field in enumerate(titles)},
            "renameByName": titles,
        },
    }
    panel = (
        _panel(tables.Panel(), title, about, "none", targets)
        .transformations(_transformations(steps))
        .sort_by([common.TableSortByFieldState().display_name(sort).desc(True)])
        .no_value(empty)
        .cell_options(kinds.TableAutoCellOptions())
    )
    for column in columns:
        panel.override_by_name(column.title, _properties(column))
    panel.build().options.footer = None  # the SDK's default, which Grafana's schema no longer has
    return panel


def _properties(column: Column) -> list[model.DynamicConfigValue]:
    properties = {
        "noValue": "-",
        "unit": column.unit or ("none" if column.query else "string"),  # a run called 1e-3 is no number
        "decimals": _DECIMALS.get(column.unit),
        "custom.width": column.width,
        "mappings": column.states and _mappings(column.states),
        "thresholds": column.limits and _thresholds(column.limits, "text").build(),
        "custom.cellOptions": (column.states or column.limits) and {"type": "color-text"},
        "links": column.link and [{"title": "Open", "url": column.link}],
    }
    return [model.DynamicConfigValue(name, value) for name, value in properties.items() if value]
