"""What the dashboards share: variables, links, annotations and the grid."""

from collections.abc import Mapping, Sequence
from itertools import count

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as model

from scripts.dashboards import promql
from scripts.dashboards.panels import DATASOURCE, Panel

TAG = "fp8guard"
_GRID = 24

Line = tuple[int, Sequence[Panel]]
"""A height, and the panels that share the width equally."""


def link(uid: str, run: str = "${run:percentencode}", **variables: str) -> str:
    """A link from a table's cell that keeps the time range and the selection."""
    kept = "&".join(f"${{{name}:queryparam}}" for name in ("datasource", "job", "instance"))
    chosen = "".join(f"&var-{name}={value}" for name, value in {"run": run, **variables}.items())
    return f"/d/{uid}?${{__url_time_range}}&{kept}{chosen}"


def _variable(name: str, query: str) -> dashboard.QueryVariable:
    built = dashboard.QueryVariable(name).label(name.capitalize()).datasource(DATASOURCE).query(query)
    return built.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)


def variable(name: str, selector: str, *, label: str = "", many: bool = True) -> dashboard.QueryVariable:
    """The values of a label, by default `name`. With `many`, any number of them, and at first all."""
    built = _variable(name, f"label_values({selector}, {label or name})").sort(model.VariableSort.NATURAL_ASC)
    if many:
        built.multi(True).include_all(True).all_value(".+").current(
            model.VariableOption(True, "All", "$__all")
        )
    return built


def _run_variable() -> dashboard.QueryVariable:
    """The run that stepped last comes first, so that is the one a dashboard opens on."""
    stepped, known = (
        f"max by (run) (last_over_time({promql.daemon(name)}[$__range]))"
        for name in ("last_step_timestamp_seconds", "run_readable")
    )
    built = _variable("run", f"query_result(sort_desc({stepped} or {known}))")
    return built.regex('/run="(.*)"/').sort(model.VariableSort.DISABLED)


def _annotations() -> list[dashboard.AnnotationQuery]:
    # Grafana renders a title and a text as HTML, so the names that users choose go in tags.
    from_metrics = (
        dashboard.AnnotationQuery()
        .name("Incidents")
        .datasource(DATASOURCE)
        .icon_color("red")
        .expr(promql.incidents())
        .use_value_for_time(True)
        .step("15s")
        .title_format("Step {{step}}: {{outcome}}")
        .text_format("{{actions}}")
        .tag_keys("rule,layer,cause")
    )
    # Off at first, since it marks the same incidents again.
    from_daemon = (
        dashboard.AnnotationQuery()
        .name("Daemon notes")
        .datasource(kinds.DataSourceRef(type_val="grafana", uid="-- Grafana --"))
        .icon_color("orange")
        .enable(False)
        .target(
            dashboard.AnnotationTarget()
            .type("tags")
            .tags([TAG, "name:${run:percentencode}"])
            .match_any(False)
            .limit(500)
        )
    )
    return [from_metrics, from_daemon]


def board(
    uid: str,
    title: str,
    about: str,
    sections: Mapping[str, Sequence[Line]],
    variables: Sequence[dashboard.QueryVariable] = (),
    *,
    of_one_run: bool = True,
) -> model.Dashboard:
    """A section named "" has no heading."""
    siblings = dashboard.DashboardLink(TAG).type(model.DashboardLinkType.DASHBOARDS).tags([TAG])
    built = (
        dashboard.Dashboard(f"fp8guard / {title}")
        .uid(uid)
        .description(about)
        .tags([TAG])
        .readonly()
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .time("now-1h" if of_one_run else "now-7d", "now")
        .refresh("30s" if of_one_run else "5m")
        .link(siblings.include_vars(True).keep_time(True))
        .annotations(_annotations() if of_one_run else [])
        .variables(
            [
                dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"),
                variable("job", "fp8guard_daemon_info"),
                variable("instance", 'fp8guard_daemon_info{job=~"$job"}'),
                *([_run_variable()] if of_one_run else []),
                *variables,
            ]
        )
    )
    ids = count(1)
    for heading, lines in sections.items():
        if heading:
            built.with_row(dashboard.Row(heading).id(next(ids)))
        for height, panels in lines:
            for panel in panels:
                built.with_panel(panel.id(next(ids)).height(height).span(_GRID // len(panels)))
    return built.build()
