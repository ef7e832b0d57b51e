"""Opt-in: a real Grafana, named in FP8GUARD_TEST_GRAFANA_URL, with a token in FP8GUARD_GRAFANA_TOKEN.

The dashboards go under other uids into a folder of their own, and everything is deleted afterwards.
"""

import os
import time
import uuid

import pytest

from fp8guard.dashboards import bundle
from fp8guard.dashboards.grafana import TOKEN_VARIABLE, Grafana
from tests.support.monitoring import queries

URL = os.environ.get("FP8GUARD_TEST_GRAFANA_URL")
pytestmark = pytest.mark.skipif(not URL, reason="FP8GUARD_TEST_GRAFANA_URL names no Grafana")


def call(method, path):
    import requests

    headers = {"Authorization": f"Bearer {os.environ[TOKEN_VARIABLE].strip()}"}
    url = f"{URL.rstrip('/')}/api/{path}"
    return requests.request(method, url, headers=headers, timeout=30, allow_redirects=False)


@pytest.fixture
def name():
    return f"fp8guard-test-{uuid.uuid4().hex[:8]}"


def test_grafana_keeps_the_dashboards(name):
    grafana = Grafana(URL)
    try:
        assert [grafana.put_folder(name, name) for _ in range(2)] == ["created", "unchanged"]
        for index, shipped in enumerate(bundle.dashboards()):
            dashboard = {**shipped, "uid": f"{name}-{index}"}
            assert grafana.put_dashboard(dashboard, name) == "created"
            assert grafana.put_dashboard(dashboard, name) in ("unchanged", "updated")  # it may migrate them
            stored = call("GET", f"dashboards/uid/{dashboard['uid']}").json()
            assert stored["meta"]["folderUid"] == name
            assert list(queries(stored["dashboard"])) == list(queries(dashboard))
    finally:
        call("DELETE", f"folders/{name}")


def test_grafana_keeps_one_annotation_for_a_key(name):
    grafana, start = Grafana(URL), int(time.time()) - 60
    try:
        grafana.annotate(name, "ongoing", [name], start)
        grafana.annotate(name, "recovered", [name], start, start + 30)
        found = call("GET", f"annotations?tags={name}").json()
        assert [(each["text"], each["timeEnd"] - each["time"]) for each in found] == [("recovered", 30_000)]
    finally:
        for each in call("GET", f"annotations?tags={name}").json():
            call("DELETE", f"annotations/{each['id']}")
