"""`fp8guard rules`, and the test files that it runs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fp8guard.cli.main import main
from fp8guard.record import Recorder
from fp8guard.rules import load_rules, parse_rules
from fp8guard.rules.testing.series import SeriesError, expand
from tests.support.rule_runs import TENSORS, frame


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_rule("loss > 3")

    def run(*arguments):
        code = main(["rules", *arguments])
        return code, "".join(capsys.readouterr())

    return run


def write_rule(when, more=""):
    Path("r.yaml").write_text(f"rules:\n  - name: high\n    when: {when}\n    action: skip\n    {more}\n")


def write_test(given, expect):
    Path("r.test.yaml").write_text(f"tests:\n  - name: one\n    input: {given}\n    expect: {expect}\n")


def test_check(command):
    assert command("check", "r.yaml") == (0, "r.yaml: ok, 1 rule\n")
    write_rule("los > 3")
    code, output = command("check", "r.yaml", "olmo")
    assert code == 1 and "r.yaml:3:11: rule `high`: unknown signal `los`" in output and "olmo: ok" in output
    [error] = json.loads(command("check", "r.yaml", "--json")[1])["files"][0]["errors"]
    assert (error["file"], error["line"], error["column"], error["rule"]) == ("r.yaml", 3, 11, "high")


def test_warnings_fail_only_a_strict_check(command):
    write_rule("reward < 0")
    code, output = command("check", "r.yaml")
    assert code == 0 and "warning: r.yaml:3:11" in output
    assert command("check", "--strict", "r.yaml")[0] == 1


def test_check_tries_layer_patterns_on_a_recorded_run(command):
    recorder = Recorder("run", info={}, tensors=TENSORS, warn=pytest.fail)
    recorder.record(0, {"loss": 1.0}, frame(0, amax=[1, 1, 1]).tensors, incident=False)
    recorder.close("finished")
    write_rule("amax > 3", 'layers: ["a.*", "*.mlp"]')
    output = command("check", "r.yaml", "--run-dir", "run")[1]
    assert "`*.mlp` matches no FP8 layer" in output and "1 warning" in output


def test_show_packs_and_schema(command):
    assert parse_rules(command("show", "palm")[1]) == load_rules("palm")
    assert parse_rules(command("show", "palm", "--json")[1]) == load_rules("palm")
    assert Path(json.loads(command("packs", "--json")[1])["olmo"]).is_file()
    assert "RuleSection" in json.loads(command("schema")[1])["$defs"]


def test_a_failure_shows_expected_against_got(command):
    write_test("{loss: 1 4 5}", "{step: 0..1, rule: high, action: skip}")
    assert command("test", "r.yaml") == (
        1,
        """\
FAILED one (r.test.yaml:2)
  expected:
  - step 0: high -> skip
    step 1: high -> skip
  got:
    step 1: high -> skip  [loss 4 > 3]
  + step 2: high -> skip  [loss 5 > 3]
0 passed, 1 failed
""",
    )
    [outcome] = json.loads(command("test", "r.test.yaml", "--json")[1])["tests"]
    assert ([f["step"] for f in outcome["missing"]], [f["step"] for f in outcome["unexpected"]]) == ([0], [2])


@pytest.mark.parametrize(("expected", "code"), [("skip, layers: b", 0), ("skip, layers: a", 1), ("alert", 1)])
def test_actions_and_layers_must_match(command, expected, code):
    write_rule("amax > 3")
    write_test("{amax: {a/input: 1, b/weight/fc1: 4}}", f"{{step: 0, rule: high, action: {expected}}}")
    assert command("test", "r.yaml")[0] == code


@pytest.mark.parametrize(
    ("given", "expect", "message"),
    [
        ("{los: 1}", "[]", "r.test.yaml:3:13: no rule reads `los`. Did you mean `loss`?"),
        ("{loss: 1 2y3}", "[]", "r.test.yaml:3:21: cannot read `2y3`"),
        ("{amax: {up: 1}}", "[]", "name a tensor as"),
        ("{loss: 1}", "{step: 0, rule: hihg, action: skip}", "Did you mean `high`?"),
        ("{loss: 1}", "{step: 5..2, rule: high, action: skip}", "a range such as"),
        ("{loss: 1}", "", "`expect` is empty"),
    ],
)
def test_mistakes_in_a_test_file(command, given, expect, message):
    write_test(given, expect)
    code, output = command("test", "r.test.yaml")
    assert code == 2 and message in output


def test_rules_without_tests_do_not_pass(command):
    code, output = command("test", "r.yaml")
    assert code == 2 and "r.test.yaml" in output


def test_series():
    assert expand("1 _x2 2+0.5x3 1e-3-1e-3x2 (7 (8)x2)x2") == [
        1,
        None,
        None,
        2,
        2.5,
        3,
        1e-3,
        0,
        7,
        8,
        8,
        7,
        8,
        8,
    ]
    for text in ("(1 2", "1)", "1x", "1+1", "1x999999999", "((1x1000)x1000)x1000"):
        with pytest.raises(SeriesError):
            expand(text)


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path):
    (rules := tmp_path / "rules.yaml").write_text(
        "rules: [{name: Zoë, when: loss > 5, action: skip}]", encoding="utf-8"
    )
    (log := tmp_path / "log.csv").write_text("step,loss\n0,1.0\n1,9.0\n2,1.0\n")
    command = [sys.executable, "-m", "fp8guard", "replay", log, "--rules", rules]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert done.stderr == b"" and rb"step 1 [Zo\xeb]" in done.stdout
