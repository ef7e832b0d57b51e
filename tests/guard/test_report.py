import json

import pytest

from fp8guard.cli.main import main
from fp8guard.record import RunReader
from fp8guard.record.store import Limits
from fp8guard.report import run as report
from fp8guard.report.charts import ROWS
from fp8guard.report.run import page_data
from tests.support.daemons import serving
from tests.support.runs import SyntheticRun, build_run


def data_of(path, **window):
    return json.loads(json.dumps(page_data(RunReader(path), **window), allow_nan=False))


def peak(heatmap, row):
    return max(value for value in heatmap["values"][row] if value is not None)


@pytest.mark.parametrize("limits", [Limits(), Limits(exact_steps=256, merged_rows=64, segment_bytes=4096)])
def test_one_step_peaks_survive_thinning(tmp_path, limits):
    with SyntheticRun(tmp_path / "run", layers=2, limits=limits) as run:
        run.advance(1234)
        run.record({"loss": 77.0}, {"overflow_ratio": {3: 500}})
        run.record({"loss": float("nan")})
        run.advance(3000)
    (view,) = data_of(run.path)["views"]
    loss = view["lines"]["loss"]
    assert len(loss["x"]) <= 2000
    assert loss["x"][loss["y"].index(77)] == pytest.approx(1234, abs=loss["width"])
    assert loss["nonfinite"] == [pytest.approx(1235, abs=loss["width"])]
    assert peak(view["overflow"], 1) == 500 and peak(view["overflow"], 0) <= 1


def test_among_many_layers_the_bad_ones_get_their_own_rows(tmp_path):
    with SyntheticRun(tmp_path / "run", layers=1000) as run:
        run.advance(2)
        run.record(tensors={"overflow_ratio": {3 * layer: 2 + layer for layer in range(40)}})
        run.act("kurtosis-rising", ["alert"], [run.layers[777]])
        run.recorder.update(bf16_layers=run.layers[:100])
        run.advance(2)
    (view,) = data_of(run.path)["views"]
    overflow = view["overflow"]
    assert overflow["labels"] == [*run.layers[26:40], run.layers[777], "worst of 985 others"]
    assert overflow["blamed"].index(True) == 14 and peak(overflow, -1) == 27
    assert overflow["others"][2] == run.layers[25]
    assert len(view["precision"]) == ROWS
    assert view["precision"][-1] == {"label": "85 more layers", "spans": [[3, 5]]}


def test_gradient_underflow_has_its_own_map_and_leads_when_blamed(tmp_path):
    with SyntheticRun(tmp_path / "run", layers=2) as run:
        run.record(tensors={"underflow_fraction": {2: 0.95}})
        run.advance(1)
        assert not data_of(run.path)["gradients_first"]
        run.act("mine", ["bf16"], ["a"], "underflow_fraction 0.95 > 0.9", tensors=["a/grad_output"])
    data = data_of(run.path)
    assert data["gradients_first"]
    assert peak(data["views"][0]["gradient_underflow"], 0) == 0.95
    assert peak(data["views"][0]["underflow"], 0) < 0.1


def test_recipes_without_a_ratio_show_the_clipped_share(tmp_path):
    with SyntheticRun(tmp_path / "run", layers=1) as run:
        run.record(tensors={"overflow_ratio": dict.fromkeys(range(3), float("nan"))})
    assert data_of(run.path)["views"][0]["overflow"]["signal"] == "overflow_fraction"


@pytest.mark.parametrize(
    ("window", "shown"),
    [
        ({"start": 10, "stop": 20}, [10, 20]),
        ({"stop": 10**9}, [0, 30]),
        ({"start": 99}, [30, 30]),
        ({"start": 9, "stop": 2}, [9, 9]),
    ],
)
def test_a_window_is_cut_to_the_run(tmp_path, window, shown):
    (view,) = data_of(build_run(tmp_path / "run", steps=30), **window)["views"]
    assert [view["start"], view["stop"]] == shown
    assert view["lines"]["loss"]["x"] == list(range(*shown))


def test_the_list_is_capped_but_every_incident_is_marked(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "INCIDENTS_LISTED", 2)
    data = data_of(build_run(tmp_path / "run"))
    assert [card["number"] for card in data["incidents"]] == [3, 2] and data["unlisted"] == 1
    assert [mark["step"] for mark in data["views"][0]["marks"]] == [60, 140, 220]


@pytest.mark.parametrize(
    ("options", "tone", "words"),
    [
        ({"faults": {}}, "good", "No incidents"),
        ({"mode": "observe"}, "warn", "3 incidents, only observed"),
        ({"status": "failed"}, "bad", "ended with an error"),
        ({"status": "stopped"}, "bad", "was stopped"),
        ({"steps": 62}, "warn", "1 incident."),
        ({"steps": 0}, "good", "before its first step"),
    ],
)
def test_verdict(tmp_path, options, tone, words):
    verdict = data_of(build_run(tmp_path / "run", **options))["verdict"]
    assert verdict["tone"] == tone and words in verdict["message"]


def test_an_alert_that_has_cooled_down_is_not_health(tmp_path):
    with SyntheticRun(tmp_path / "run") as run:
        run.act("fp8-inactive", ["alert"], reason="fp8_inactive")
        run.advance(80, fp8_inactive=1)
        data = data_of(run.path)
    assert data["verdict"]["title"] == "Needs a look" and "recovered" not in data["verdict"]["message"]
    assert "0 of 8" in [figure["value"] for figure in data["figures"]]


def test_command_writes_one_file(tmp_path, capsys):
    run = build_run(tmp_path / "run", steps=5)
    assert main(["report", str(run), "-o", str(tmp_path / "new" / "a.html")]) == 0
    assert main(["report", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[1]) == {"report": str(run / "report.html")}
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["a.html"]
    assert "plotly.js v" in (run / "report.html").read_text(encoding="utf-8")


def test_command_names_what_is_wrong_and_overwrites_nothing(tmp_path, capsys):
    run, old = build_run(tmp_path / "run", steps=5), tmp_path / "old.html"
    old.write_text("kept")
    assert main(["report", str(tmp_path / "absent"), "-o", str(old)]) == 2
    assert "absent" in capsys.readouterr().err and old.read_text() == "kept"
    for target in (tmp_path, old / "a.html", run / "events.jsonl"):
        assert main(["report", str(run), "-o", str(target)]) == 2
        assert f"cannot write the report to {target}" in capsys.readouterr().err
    assert RunReader(run).events()


def test_a_long_journal_keeps_its_ends_and_says_what_is_left_out(tmp_path):
    with SyntheticRun(tmp_path / "run") as run:
        for _ in range(30):
            run.fault("nan")
    (card,) = data_of(run.path)["incidents"]
    first, *middle, last = card["journal"]
    assert first.startswith("step 0:") and last.startswith("step 29:") and len(middle) == 11
    assert sum("18 more lines" in line for line in middle) == 1


def test_the_steps_lost_are_the_sum_of_the_cards(tmp_path, capsys):
    data = data_of(run := build_run(tmp_path / "run"))
    lost = [int(dict(card["lines"])["Lost"].replace("No", "0").split()[0]) for card in data["incidents"]]
    (tile,) = [figure for figure in data["figures"] if figure["label"] == "Steps lost"]
    assert int(tile["value"]) == sum(lost) == 14
    assert main(["status", str(run)]) == 0 and "14: 2 skipped, 12 rolled back" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["explain", "report", "checkpoints", "ctl"])
def test_a_command_takes_the_folder_that_holds_one_run_and_refuses_to_choose(tmp_path, capsys, command):
    arguments = [command, str(tmp_path), *["checkpoint", "--timeout", "0"] * (command == "ctl")]
    build_run(tmp_path / "_fp8guard", steps=5)
    code, printed = main(arguments), capsys.readouterr()
    assert "_fp8guard has no live trainer" in printed.err if command == "ctl" else code == 0
    build_run(tmp_path / "_fp8guard-2", steps=5)
    assert main(arguments) == 2 and "holds 2 runs" in capsys.readouterr().err


def test_runaway_logits_have_a_line_a_figure_and_the_first_map(tmp_path, capsys):
    logit = "layer_attention_logit"
    with SyntheticRun(tmp_path / "run", layers=2) as run:
        run.act("mine", ["alert"], run.layers[:1], signals=[logit], subject=logit, value=138, threshold=100)
        for step in range(100):
            run.record(tensors={logit: {1: 200 + step, 4: 50} if step % 10 == 0 else {}})
        run.fault("overflow")
        run.advance(60)
    data = data_of(run.path)
    assert data["views"][0]["lines"][logit]["y"] == list(range(200, 300, 10))
    assert (data["first_map"], data["map_leads"]) == (logit, True)
    assert {figure["label"]: figure["value"] for figure in data["figures"]}["Attention logit"] == "290"
    assert main(["status", str(run.path)]) == 0 and "largest logit 290" in capsys.readouterr().out


@pytest.mark.parametrize(("waits", "words"), [(None, "while the next one runs"), ("it <must>", "it <must>")])
def test_every_view_says_whether_the_guard_waits(tmp_path, capsys, waits, words):
    with SyntheticRun(tmp_path) as run:
        run.recorder.update(waits=waits)
        run.advance(2)
    assert main(["status", str(tmp_path)]) == 0
    assert words in capsys.readouterr().out and words in data_of(tmp_path)["judging"]
    with serving(tmp_path) as daemon:
        assert daemon.scrape().value("judges_late") == (waits is None)


def test_dense_sampling_at_the_start_leaves_no_later_holes_but_an_outage_does(tmp_path):
    with SyntheticRun(tmp_path, layers=1) as run:
        for step in range(200):
            sampled = step < 15 or (step <= 100 and step % 10 == 0) or step == 199
            run.record(tensors={"layer_update_ratio": {1: 0.01} if sampled else {}})
    (view,) = data_of(tmp_path, signal="layer_update_ratio")["views"]
    assert 10 <= view["maps"]["layer_update_ratio"]["reach"] < 99
