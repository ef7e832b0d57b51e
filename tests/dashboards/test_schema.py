"""The dashboards against the types and ids that Grafana publishes in @grafana/schema and @grafana/data."""

import copy
import json
from pathlib import Path

import pytest

from fp8guard.dashboards import bundle
from tests.support.monitoring import panels, require

jsonschema = pytest.importorskip("jsonschema")

DERIVED = Path(__file__).parents[2] / "build/grafana/schema.json"
DASHBOARDS = {dashboard["uid"]: dashboard for dashboard in bundle.dashboards()}
# The Prometheus data source adds these to an annotation, and the core schema does not know its plugins.
PROMETHEUS_ANNOTATION = ("expr", "step", "tagKeys", "textFormat", "titleFormat", "useValueForTime")


@pytest.fixture(scope="module")
def grafana():
    require(DERIVED.exists(), "`node scripts/grafana_schema/derive.mjs` to have run")
    return json.loads(DERIVED.read_text())


def problems(grafana, dashboard):
    types = grafana["types"]

    def check(schema, value):
        return [error.message[:300] for error in jsonschema.Draft7Validator(schema).iter_errors(value)]

    def known(kind, *ids):
        return [f"{each!r} is not among Grafana's {kind}" for each in ids if each not in grafana[kind]]

    core = copy.deepcopy(dashboard)
    for note in core["annotations"]["list"]:
        for key in PROMETHEUS_ANNOTATION if note["datasource"]["type"] == "prometheus" else ():
            note.pop(key)
    found = check(types["dashboard"], core)
    for panel in panels(dashboard):
        kind, options, defaults = panel["type"], panel["options"], panel["fieldConfig"]["defaults"]
        found += check(types[f"{kind}.options"], options)
        if "custom" in defaults:
            found += check(types[f"{kind}.custom"], defaults["custom"])
        found += known("units", defaults["unit"], options.get("cellValues", defaults)["unit"])
        found += known("reducers", *options.get("reduceOptions", {}).get("calcs", ()))
        found += known("transformations", *(step["id"] for step in panel.get("transformations", ())))
        for override in panel["fieldConfig"]["overrides"]:
            found += known("matchers", override["matcher"]["id"])
            for each in override["properties"]:
                name, value = each["id"], each["value"]
                owner = types[f"{kind}.custom" if name.startswith("custom.") else "field"]
                found += check({**owner, "required": []}, {name.removeprefix("custom."): value})
                found += known("units", value) if name == "unit" else []
    return found


@pytest.mark.parametrize("uid", DASHBOARDS)
def test_the_dashboard_fits_grafanas_schema_and_ids(grafana, uid):
    assert problems(grafana, DASHBOARDS[uid]) == []


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ('"graphTooltip"', '"graphTooltips"'),
        ('"gridPos"', '"gridPosition"'),
        ('"iconColor"', '"iconColour"'),
        ('"mode": "absolute"', '"mode": "fixed"'),
        ('"calculate": false', '"calculate": "no"'),
        ('"mergeValues"', '"mergeValue"'),
        ('"type": "log"', '"type": "logarithmic"'),
        ('"unit": "sci"', '"unit": "scientific"'),
        ('"value": "percentunit"', '"value": "ratio"'),
        ('"lastNotNull"', '"latest"'),
        ('"id": "organize"', '"id": "organise"'),
        ('"id": "byName"', '"id": "byTitle"'),
        ('"custom.width"', '"custom.breadth"'),
        ('"color-text"', '"colour-text"'),
    ],
)
def test_a_planted_mistake_is_caught(grafana, right, wrong):
    text = json.dumps(DASHBOARDS["fp8guard-layers"])
    assert right in text
    assert problems(grafana, json.loads(text.replace(right, wrong, 1)))
