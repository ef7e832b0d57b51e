"""The API client and `fp8guard grafana push`, against a local server that gives the documented replies."""

import json
import logging
import sys
import traceback

import pytest

from fp8guard.cli.main import main
from fp8guard.dashboards import bundle
from fp8guard.dashboards.grafana import TOKEN_VARIABLE, Grafana, GrafanaError
from tests.support.grafana import TOKEN, fake_grafana

UIDS = {"fp8guard-run", "fp8guard-layers", "fp8guard-incidents", "fp8guard-gpus", "fp8guard-compare"}


@pytest.fixture(autouse=True)
def _environment(monkeypatch, no_sleep):
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    monkeypatch.delenv("FP8GUARD_GRAFANA_URL", raising=False)


@pytest.fixture
def server():
    with fake_grafana() as grafana:
        yield grafana


@pytest.fixture
def push(server, capsys):
    def run(*options):
        assert main(["grafana", "push", "--url", server.url, "--json", *options]) == 0
        return {item["uid"]: item["outcome"] for item in json.loads(capsys.readouterr().out)["items"]}

    return run


def annotate(server, key="a/1", text="overflow", end=None):
    Grafana(server.url).annotate(key, text, ["fp8guard", "run:a"], 1700000000.25, end)


def test_push_creates_everything_once(server, push):
    assert push() == dict.fromkeys({"fp8guard", *UIDS}, "created")
    assert {each["meta"]["folderUid"] for each in server.dashboards.values()} == {"fp8guard"}
    writes = server.writes()
    assert set(push().values()) == {"unchanged"}
    assert server.writes() == writes


def test_push_restores_a_changed_dashboard_and_leaves_a_provisioned_one(server, push):
    push()
    server.dashboards["fp8guard-run"]["dashboard"]["panels"] = []
    server.dashboards["fp8guard-gpus"]["meta"] = {"provisioned": True, "folderUid": "elsewhere"}
    outcomes = push()
    assert (outcomes["fp8guard-run"], outcomes["fp8guard-gpus"]) == ("updated", "provisioned")
    assert server.dashboards["fp8guard-run"]["dashboard"]["panels"]


def test_push_moves_the_dashboards_to_another_folder(server, push):
    push()
    assert push("--folder", "team") == {"team": "created", **dict.fromkeys(UIDS, "updated")}
    assert {each["meta"]["folderUid"] for each in server.dashboards.values()} == {"team"}


def test_push_selects_its_datasource_and_keeps_what_an_administrator_added(server, push):
    uid = bundle.datasource("")["uid"]
    assert push("--prometheus-url", "http://127.0.0.1:1")[uid] == "created"
    chooser = server.dashboards["fp8guard-run"]["dashboard"]["templating"]["list"][0]
    assert chooser["current"]["value"] == uid
    server.datasources[uid]["jsonData"] = added = {"timeInterval": "30s", "tlsAuth": True}
    assert push("--prometheus-url", "http://127.0.0.1:1")[uid] == "unchanged"
    assert push("--prometheus-url", "http://127.0.0.1:2")[uid] == "updated"
    assert (server.datasources[uid]["url"], server.datasources[uid]["jsonData"]) == (
        "http://127.0.0.1:2",
        added,
    )


def test_an_editor_can_push_but_is_told_that_a_datasource_needs_admin(server, push, capsys):
    server.admin = False
    assert set(push().values()) == {"created"}
    assert main(["grafana", "push", "--url", server.url, "--prometheus-url", "http://127.0.0.1:1"]) == 2
    assert "Admin" in capsys.readouterr().err


def test_a_folder_that_the_token_may_not_see_is_named(server, push, capsys):
    push()
    server.faults["GET"] = [403]
    assert main(["grafana", "push", "--url", server.url]) == 2
    assert "exists, but this token may not see it" in capsys.readouterr().err


@pytest.mark.parametrize(("seconds", "code", "pauses"), [(30, 0, [30]), (3600, 2, [])])
def test_push_tells_of_a_pause_and_sits_out_only_a_short_one(server, capsys, no_sleep, seconds, code, pauses):
    server.faults["GET"] = [(429, {"message": "slow down"}, {"Retry-After": str(seconds)})]
    assert (main(["grafana", "push", "--url", server.url]), no_sleep) == (code, pauses)
    assert f" {seconds} s" in capsys.readouterr().err


def test_push_takes_the_url_from_the_environment_and_keeps_its_path(monkeypatch, capsys):
    with fake_grafana("/tools/grafana") as server:
        monkeypatch.setenv("FP8GUARD_GRAFANA_URL", server.url + "/")
        assert main(["grafana", "push"]) == 0
    assert set(server.dashboards) == UIDS
    assert f"{server.url}/d/fp8guard-run" in capsys.readouterr().out


@pytest.mark.parametrize("fault", [409, 412, 429, 503])
def test_push_outlasts_a_passing_fault(server, push, fault):
    server.faults["POST"] = [fault, None, fault]
    push()
    assert {uid: each["dashboard"]["version"] for uid, each in server.dashboards.items()} == dict.fromkeys(
        UIDS, 1
    )


def test_an_annotation_is_updated_in_place_even_by_another_process(server):
    annotate(server)
    annotate(server, key="b/1")
    annotate(server, text="recovered", end=1700000009.0)
    first, second = server.annotations
    assert (first["text"], first["time"], first["timeEnd"]) == ("recovered", 1700000000250, 1700000009000)
    assert (second["text"], second["timeEnd"]) == ("overflow", second["time"])
    assert {"fp8guard", "run:a"} < set(first["tags"])


def test_a_lost_reply_makes_no_second_annotation(server):
    server.faults["POST"] = ["lost"]
    with pytest.raises(GrafanaError, match="no answer"):
        annotate(server)
    annotate(server)
    assert len(server.annotations) == 1


def test_an_annotation_stays_text(server):
    annotate(server, key="a&b=c #1", text="<b>mlp</b> & co")
    annotate(server, key="a&b=c #1", text="<b>mlp</b> & co")
    assert [each["text"] for each in server.annotations] == ["&lt;b&gt;mlp&lt;/b&gt; &amp; co"]


@pytest.mark.parametrize(("fault", "tries"), [(503, 3), ("lost", 1), (400, 1), (401, 1), (403, 1)])
def test_retries_are_bounded_and_only_for_what_may_pass(server, fault, tries):
    server.faults["GET"] = [fault] * 10
    with pytest.raises(GrafanaError):
        annotate(server)
    assert len(server.requests) == tries


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_no_redirect_is_followed(server, status):
    with fake_grafana() as elsewhere:
        server.faults["POST"] = [(status, "", {"Location": f"{elsewhere.url}/api/annotations"})]
        with pytest.raises(GrafanaError, match=f"redirected to {elsewhere.url}"):
            annotate(server)
    assert elsewhere.requests == []


def test_a_local_grafana_is_not_reached_through_a_proxy(server, monkeypatch):
    with fake_grafana() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "other.invalid")
        annotate(server)
    assert (proxy.requests, len(server.annotations)) == ([], 1)


@pytest.mark.parametrize(
    ("status", "body", "said"),
    [
        (401, {"message": f"bad key {TOKEN}"}, TOKEN_VARIABLE),
        (400, f"<pre>Authorization: Bearer {TOKEN}</pre>", "400"),
        (200, f"<html>Sign in, {TOKEN}</html>", "not answered with Grafana's JSON"),
        (200, {"some": "other service"}, "not answered with Grafana's JSON"),
        (404, "No message here", "Grafana's root"),
    ],
)
def test_errors_name_the_cause_and_never_the_token(server, caplog, status, body, said):
    caplog.set_level(logging.DEBUG)
    server.faults["GET"] = [(status, body, {})]
    with pytest.raises(GrafanaError, match=said) as caught:
        annotate(server)
    assert TOKEN not in "".join(traceback.format_exception(caught.value)) + caplog.text


@pytest.mark.parametrize(
    ("token", "options", "said"),
    [
        ("", ["--url", "URL"], "is not set"),
        ("secret\nmore", ["--url", "URL"], "token alone"),
        ("secret", ["--url", "URL"], "401"),
        (TOKEN, [], "--url"),
        (TOKEN, ["--url", "127.0.0.1:1"], "such as http://"),
        (TOKEN, ["--url", "http://127.0.0.1:port"], "such as http://"),
        (TOKEN, ["--url", "http://admin:secret@127.0.0.1:1"], "no user or password"),
        (TOKEN, ["--url", "URL", "--folder", "a/b"], "--folder"),
        (TOKEN, ["--url", "URL", "--prometheus-url", "http://a:secret@127.0.0.1:1"], "--prometheus-url"),
    ],
)
def test_push_explains_bad_input(server, monkeypatch, capsys, token, options, said):
    monkeypatch.setenv(TOKEN_VARIABLE, token)
    assert main(["grafana", "push", *(server.url if each == "URL" else each for each in options)]) == 2
    error = capsys.readouterr().err
    assert said in error and "secret" not in error
    assert server.writes() == []


def test_a_missing_extra_is_named(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "grafana_api.grafana_api", None)
    with pytest.raises(GrafanaError, match=r"fp8guard\[grafana\]"):
        Grafana(server.url)
