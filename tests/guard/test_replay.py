"""`fp8guard replay`."""

import json
import math
import random
import subprocess
import sys

import numpy as np
import pytest

from fp8guard.cli.main import main
from fp8guard.logs import Log, Point
from fp8guard.record import Recorder
from fp8guard.replay import replay
from fp8guard.rules import load_rules
from fp8guard.rules.engine import Engine
from tests.support.logs import command_json, saved
from tests.support.runs import build_run


def log_of(folder, *runs):
    lines = [f"step {10 * step} | loss {loss}\n" for losses in runs for step, loss in enumerate(losses)]
    return saved(folder, "".join(lines))


def quiet(level, count):
    return (level + np.random.default_rng(0).normal(0, 0.02, count)).tolist()


def fired(result):
    return [(event["index"], event["step"], event["rule"], event["action"]) for event in result["events"]]


def test_a_spike_is_listed_by_index_and_step(tmp_path, capsys):
    result = command_json(capsys, "replay", log_of(tmp_path, [*quiet(3, 40), 6, *quiet(3, 9)]))
    assert (result["points"], fired(result)) == (50, [(40, 400, "loss-spike", "alert")])
    assert "overflow" in result["idle_rules"] and "loss-spike" not in result["idle_rules"]


def test_it_starts_afresh_where_the_step_goes_back(tmp_path, capsys):
    result = command_json(capsys, "replay", log_of(tmp_path, quiet(2, 40), [*quiet(9, 40), "nan"]))
    assert (result["restarts"], fired(result)) == ([40], [(80, 400, "nonfinite", "skip")])


def test_it_goes_on_after_a_stop_and_lists_each_action(tmp_path, capsys):
    rules = saved(tmp_path, "rules: [{name: high, when: loss > 5, action: [alert, stop]}]", "rules.yaml")
    result = command_json(capsys, "replay", log_of(tmp_path, [1, 6, 1, 7, 1]), "--rules", rules)
    assert result["points"] == 5
    assert [(index, action) for index, _, _, action in fired(result)] == [
        (index, action) for index in (1, 3) for action in ("alert", "stop")
    ]


def test_rules_read_the_logs_own_signals_and_a_missing_one_is_named(tmp_path, capsys):
    text = "signals: [z_loss, drift]\nrules:\n- {name: z, when: z_loss > 1, action: alert}\n"
    rules = saved(tmp_path, text + "- {name: d, when: drift > 1, action: alert}", "rules.yaml")
    log = saved(tmp_path, "step,loss,train/z_loss\n1,2,0.5\n2,2,1.5\n")
    result = command_json(capsys, "replay", log, "--rules", rules)
    assert (fired(result), result["idle_rules"]) == ([(1, 2, "z", "alert")], ["d"])
    assert result["notes"] == ["rule `d` reads `drift`, which the log lacks."]


def test_the_text_folds_repeats(tmp_path, capsys):
    assert main(["replay", str(log_of(tmp_path, [3, "nan", "nan", "nan", 3]))]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Read 5 points (console log)."
    assert lines[2:4] == ["  steps 10-30 [nonfinite] nonfinite -> skip x3", "Would have fired: skip x3."]


def test_a_run_directory_replays_its_tensor_signals(tmp_path, capsys):
    recorder = Recorder(
        tmp_path, info={}, tensors=[("up", "input", ""), ("down", "input", "")], warn=pytest.fail
    )
    for step in range(20):
        ratios = np.array([1, 500 if step == 12 else 1], np.float32)
        recorder.record(step, {"loss": 2.0}, {"overflow_ratio": ratios, "amax": ratios}, incident=False)
    recorder.close("finished")
    result = command_json(capsys, "replay", tmp_path, "--report", tmp_path / "replay.html")
    assert (result["points"], fired(result)) == (20, [(12, 12, "overflow", "skip")])
    assert result["events"][0]["layers"] == ["down"]
    assert "overflow in down" in (tmp_path / "replay.html").read_text()


def test_the_report_shows_every_run_of_a_log(tmp_path, capsys):
    log = log_of(tmp_path, [*quiet(3, 40), 6.5], [*quiet(3, 40), 7.5])
    assert command_json(capsys, "replay", log, "-o", tmp_path / "out" / "r.html") == command_json(
        capsys, "replay", log
    )
    page = (tmp_path / "out" / "r.html").read_text()
    assert "loss_excess 3.5" in page and "loss_excess 4.5" in page and "a log of 2 runs" in page


def test_the_report_never_replaces_the_log(tmp_path, capsys):
    log = log_of(tmp_path, [3, 2, 1])
    before = log.read_text()
    assert main(["replay", str(log), "-o", str(log)]) == 2
    assert "would destroy" in capsys.readouterr().err
    assert log.read_text() == before


def test_a_runs_journal_is_not_taken_for_a_log(tmp_path, capsys):
    run = build_run(tmp_path / "run")
    assert main(["replay", str(run / "events.jsonl")]) == 2
    assert f"Give its directory: {run}" in capsys.readouterr().err
    assert main(["replay", str(log_of(run, [3, 2, 1]))]) == 0


def test_it_reads_a_pipe_without_torch():
    script = "import sys; sys.modules['torch'] = None; from fp8guard.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "replay", "-", "--json"]
    done = subprocess.run(command, input=b"step,loss\n1,2\n2,1\n", capture_output=True, check=True)
    assert json.loads(done.stdout)["points"] == 2


EVERY_STATISTIC = """
extends: default
let: {gap: "loss - median(loss, 9, 2)", smooth: "max(gap, 5)"}
rules:
  - {name: a, when: "loss > mean(loss, 20) + 3.5 * std(loss, 20)", action: skip}
  - {name: b, when: "gap > 2 * quantile(smooth, 600, 0.9, 30) or loss < min(loss, 700) - 0.1", action: alert}
  - {name: c, when: "abs(val_loss - previous(val_loss, 2)) > 9 * mad(val_loss, 6, 2)", for: 2, action: alert}
  - {name: d, when: "step % 1500 == 0 or not isfinite(grad_norm)", action: alert}
"""


@pytest.mark.parametrize("seed", range(2))
def test_quiet_stretches_are_judged_at_once_as_they_would_be_step_by_step(tmp_path, monkeypatch, seed):
    rng, points, level = random.Random(seed), [], 3.0
    for index in range(5000):
        level += rng.choice([0.6, -0.3]) * (rng.random() < 0.0003)
        odd = rng.choice([2.0, 0.5, math.nan, math.inf]) if rng.random() < 0.001 else 0.0
        run = {
            "loss": round(level + odd + rng.gauss(0, 0.03), 2),
            "lr": 1e-3,
            "nonfinite": float(math.isnan(odd)),
        }
        run |= {"grad_norm": odd + rng.random()} if index % 3 else {}
        run |= {"val_loss": level + rng.gauss(0, 0.01)} if index % 50 == 0 else {}
        points.append(Point(index % 4000, run, restart=index == 4000))
    log = Log("test", {name: name for point in points for name in point.run}, lambda: iter(points))
    (tmp_path / "rules.yaml").write_text(EVERY_STATISTIC)
    rules, singly, step = load_rules(tmp_path / "rules.yaml"), [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine, frame: singly.append(frame) or step(engine, frame))
    at_once = replay(log, rules)
    assert len(singly) < 4000 and len({event.rule for event in at_once.events}) >= 5
    monkeypatch.setattr(Engine, "step_while_quiet", lambda *_: 0)
    assert replay(log, rules) == at_once
