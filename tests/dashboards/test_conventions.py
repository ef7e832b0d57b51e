"""The rules of Grafana's dashboard-linter, a few of our own, and that the JSON is not stale."""

import importlib.util
import itertools
import json
import re

import pytest

from fp8guard.daemon.catalogue import LAYER_SIGNALS, METRICS
from fp8guard.dashboards import bundle
from fp8guard.incidents.health import STATUSES
from fp8guard.rules.catalog import CAUSES, RUN_SIGNALS
from tests.support.monitoring import interpolate, panels, queries, require

DASHBOARDS = {dashboard["uid"]: dashboard for dashboard in bundle.dashboards()}
DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}
each_dashboard = pytest.mark.parametrize("dashboard", DASHBOARDS.values(), ids=DASHBOARDS)


def selectors(dashboard, query):
    """Each vector selector of a query, with the function that it is given to and its window."""
    require(importlib.util.find_spec("promql_parser"), "promql-parser")
    import promql_parser as promql

    def walk(node, function=None):
        if isinstance(node, promql.MatrixSelector):
            yield node.vector_selector, function, node.range.total_seconds()
        elif isinstance(node, promql.VectorSelector):
            yield node, function, None
        elif isinstance(node, promql.Call):
            for argument in node.args:
                yield from walk(argument, node.func.name)
        else:
            for child in filter(None, (getattr(node, name, None) for name in ("expr", "lhs", "rhs"))):
                yield from walk(child)

    values = {variable["name"]: f"<{variable['name']}>" for variable in dashboard["templating"]["list"]}
    values |= {"__rate_interval": "61s", "__range": "1h", "__from": 0, "__to": 1}
    found = list(walk(promql.parse(interpolate(query.expr, values))))
    assert len(found) == query.expr.count("fp8guard_")
    return found


def test_the_committed_json_is_what_the_builder_writes():
    require(importlib.util.find_spec("grafana_foundation_sdk"), "grafana-foundation-sdk")
    from scripts.dashboards.output import FOLDER, rendered

    committed = {path.name: path.read_text() for path in FOLDER.iterdir()}
    is_fresh = committed == rendered()
    assert is_fresh, "stale: run `python -m scripts.dashboards`"


@each_dashboard
def test_it_is_read_only_and_linked_to_the_others(dashboard):
    assert dashboard["editable"] is False
    assert len(dashboard["uid"]) <= 40 and "id" not in dashboard
    (link,) = dashboard["links"]
    assert link["type"] == "dashboards" and link["keepTime"] and link["includeVars"]
    assert "placement" not in link
    assert [uid for uid, other in DASHBOARDS.items() if other["tags"] == link["tags"]] == list(DASHBOARDS)
    assert set(re.findall(r"/d/([\w-]+)", json.dumps(dashboard))) <= DASHBOARDS.keys()


@each_dashboard
def test_variables(dashboard):
    variables = {variable["name"]: variable for variable in dashboard["templating"]["list"]}
    source = variables.pop("datasource")
    assert (source["type"], source["query"], source["label"]) == ("datasource", "prometheus", "Data source")
    for name, variable in variables.items():
        assert (variable["type"], variable["datasource"]) == ("query", DATASOURCE)
        assert variable["refresh"] == 2  # when the time range changes
        assert variable["label"] == name.capitalize()
    for name in ("job", "instance"):
        assert variables[name]["multi"] and variables[name]["allValue"] == ".+"


@each_dashboard
def test_panels_have_a_title_a_description_a_unit_and_targets(dashboard):
    for panel in panels(dashboard):
        assert panel["title"] and panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
        assert all(each["datasource"] == DATASOURCE for each in (panel, *panel["targets"]))
        assert len({target["refId"] for target in panel["targets"]}) == len(panel["targets"]) > 0
    for key in ("id", "title"):
        assert len({panel[key] for panel in dashboard["panels"]}) == len(dashboard["panels"])


@each_dashboard
def test_panels_tile_the_grid(dashboard):
    cells = [
        cell
        for box in (panel["gridPos"] for panel in dashboard["panels"])
        for cell in itertools.product(
            range(box["y"], box["y"] + box["h"]), range(box["x"], box["x"] + box["w"])
        )
    ]
    assert sorted(cells) == list(itertools.product(range(len(cells) // 24), range(24)))


@each_dashboard
def test_queries(dashboard):
    multi = {f"<{variable['name']}>" for variable in dashboard["templating"]["list"] if variable["multi"]}
    for query in queries(dashboard):
        for selector, function, window in selectors(dashboard, query):
            metric, matchers = METRICS[selector.name], selector.matchers.matchers
            values = {matcher.name: matcher.value for matcher in matchers}
            assert (values.pop("job"), values.pop("instance")) == ("<job>", "<instance>"), query.place
            assert values.keys() <= set(metric.labels), query.place
            assert set(values.get("signal", "loss").split("|")) <= {*RUN_SIGNALS, "<signal>"}, query.place
            for matcher in matchers:
                if matcher.value.startswith("<"):  # a run's name is text, not a pattern
                    operator = "MatchOp.Re" if matcher.value in multi else "MatchOp.Equal"
                    assert str(matcher.op) == operator, query.place
            assert metric.is_counter == (function in ("rate", "irate", "increase")), query.place
            assert function not in ("rate", "irate") or window == 61, query.place


@each_dashboard
def test_peaks_survive_zooming_out(dashboard):
    for query in queries(dashboard):
        for selector, function, _ in selectors(dashboard, query):
            assert "Peak" not in METRICS[selector.name].help or function == "max_over_time", query.place


def test_the_layers_dashboard_has_every_signal_and_leads_with_those_of_every_recipe():
    shown = [
        str(panel["targets"]) for panel in panels(DASHBOARDS["fp8guard-layers"]) if panel["type"] != "table"
    ]
    first = {
        name: next(i for i, text in enumerate(shown) if f"fp8guard_{name}{{" in text)
        for name in LAYER_SIGNALS
    }
    order = sorted(first, key=first.get)
    assert order[:2] == ["quantization_error", "underflow_fraction"] and order[-2:] == [
        "overflow_ratio",
        "scale",
    ]


def test_every_status_and_cause_has_a_name_and_a_colour():
    def named(uid):
        return set(re.findall(r'"color": "\w+", "text": "(\w+)"', json.dumps(DASHBOARDS[uid])))

    assert set(STATUSES) <= named("fp8guard-run")
    assert set(CAUSES) <= named("fp8guard-incidents")
