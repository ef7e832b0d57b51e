import json

import pytest

from fp8guard.cli.main import main
from fp8guard.incidents.explanation import explain, explain_run
from fp8guard.incidents.explanation.advice import _AFTER_THE_END
from fp8guard.record import RunReader
from fp8guard.report.run import page_data
from fp8guard.rules.catalog import SIGNALS
from tests.support.runs import SyntheticRun, build_run


def told(tmp_path, *verdicts, status="finished", **options):
    """Explain one incident, made of a step for each (rule, actions, layers, reason, fields)."""
    run = SyntheticRun(tmp_path / "run", **options)
    run.advance(10, loss=3.0)
    for rule, actions, layers, reason, fields in verdicts:
        run.act(rule, actions, layers, reason, **fields)
        run.record({"loss": 9.0}, incident=True)
    if status == "finished":
        run.advance(60, loss=2.5)
    run.close(status)
    (explanation,) = explain_run(RunReader(run.path))
    return explanation


def test_an_incident_in_full(tmp_path):
    found = {"cause": "weights", "evidence": "rerun: loss 9", "host": "n1", "tensors": ["up/input"]}
    found |= {"value": 40, "threshold": 16}
    lost = {
        "restored_step": 4,
        "steps_lost": 6,
        "tokens_lost": 24576,
        "host": "n1",
        "value": 9,
        "threshold": 6,
    }
    explanation = told(
        tmp_path,
        ("overflow", ["skip", "rescale"], ["up"], "overflow_ratio 40 > 16", found),
        ("loss-diverged", ["rollback"], [], "loss 9 > 6", lost),
        ranks=4,
    )
    assert explanation.text.splitlines()[:-1] == [
        "Steps 10 to 11: overflow in up, then loss-diverged",
        "Signal: Values outgrew their scale in the input of up (overflow ratio 40, limit 16), "
        "on rank 3 (n1).",
        "Then: At step 11, the loss was unusually high (loss 9, limit 6), on rank 3 (n1).",
        "Action: Skipped 1 update, reset the scales of up and rolled back to step 4.",
        "Cause: Weights: the batch is healthy on the last trusted snapshot.",
        "Evidence: Rerun: loss 9.",
        "Lost: 8 steps: 2 skipped updates (8,192 tokens), 1 of them by a rollback, "
        "and 6 steps rolled back (24,576 tokens).",
        "Outcome: Recovered by step 12. The loss was 3 before and 2.5 after.",
    ]
    assert "lower the learning rate" in explanation.lines["Change"]
    assert explain(explanation.incident).lines["Outcome"] == "Recovered by step 12."


@pytest.mark.parametrize("order", [1, -1])
def test_the_cause_is_that_of_the_strongest_action_and_the_others_follow(tmp_path, order):
    data = ("nonfinite", ["skip"], [], "nonfinite", {"cause": "data", "batch": 7, "evidence": "loss nan"})
    weights = ("spike", ["rollback"], [], "loss 9 > 6", {"cause": "weights", "evidence": "loss 9"})
    explanation = told(tmp_path, *[data, weights][::order])
    skipped, rolled_back = [10, 11][::order]
    assert explanation.incident.cause == "weights"
    assert explanation.lines["Cause"].startswith(
        f"Weights: the batch is healthy on the last trusted snapshot (step {rolled_back}). Data: "
    )
    assert explanation.lines["Cause"].endswith(f"(step {skipped}, batch 7).")
    assert explanation.lines["Evidence"] == "Loss 9."
    assert "lower the learning rate" in explanation.lines["Change"]


@pytest.mark.parametrize(
    ("reason", "fields", "advice"),
    [
        ("next_range_bits 2 < 8", {}, "One extreme batch"),
        ("next_overflow_ratio 3 > 1.5", {}, "stopped following"),
        ("amax is infinite", {"value": float("inf")}, "An Inf reached"),
        ("amax 9e9 > 4", {"tensors": ["up/weight"]}, "writes to the weights"),
        ("underflow_fraction 0.9 > 0.6", {}, "block scales"),
        ("loss 9 > 6", {"cause": "precision"}, "block scales"),
        ("loss 9 > 6", {"cause": "transient"}, "XID"),
        ("loss 9 > 6", {"cause": "data", "batch": 41}, "Inspect that batch"),
        ("loss 9 > 6", {}, "replay="),
    ],
)
def test_advice_goes_by_cause_and_signal_whatever_the_rule_is_called(tmp_path, reason, fields, advice):
    explanation = told(tmp_path, ("mine", ["skip"], [], reason, fields))
    assert advice in explanation.lines["Change"]
    assert ("(batch 41)" in explanation.text) == ("batch" in fields)


def test_advice_is_for_the_fault_and_not_its_symptom(tmp_path):
    explanation = told(
        tmp_path,
        ("overflow", ["skip"], ["down"], "overflow_ratio inf > 16", {}),
        ("corrupt-state", ["rollback"], [], "corrupt_state (up.weight holds 2e+37)", {}),
    )
    assert "up.weight" in explanation.lines["Then"] and "writes to the weights" in explanation.lines["Change"]


def test_a_nan_is_placed_where_it_began(tmp_path):
    explanation = told(tmp_path, ("nonfinite", ["skip"], [], "nonfinite", {"first_bad_layer": "up"}))
    assert explanation.title == "Step 10: nonfinite in up"


def test_observing_claims_no_deed_no_loss_and_no_recovery(tmp_path):
    explanation = told(tmp_path, ("a", ["skip", "bf16"], ["up"], "x", {"steps_lost": 5}), mode="observe")
    lines = explanation.lines
    assert {"outcome": "quiet", "recovered_step": None}.items() <= explanation.to_json().items()
    assert lines["Action"] == "Only observing; would have skipped 1 update and moved up to BF16."
    assert "Lost" not in lines and "may remain" in lines["Outcome"] and "enforce" in lines["Change"]


def test_an_action_in_place_of_another_says_why(tmp_path):
    why = {"escalated": True, "instead_of": "cannot rollback: there is no trusted snapshot"}
    lines = told(tmp_path, ("a", ["alert"], [], "x", why)).lines
    assert lines["Action"] == "Raised an alert (the guard cannot rollback: there is no trusted snapshot)."


def test_a_stop_names_its_rule(tmp_path):
    verdicts = ("a", ["rollback"], [], "x", {}), ("b", ["stop"], [], "y 2 > 1", {})
    lines = told(tmp_path, *verdicts, status="stopped").lines
    assert "y 2 > 1" in lines["Then"] and lines["Outcome"].startswith("Not recovered")


def test_a_skip_counts_once_however_many_rules_ask_and_however_it_is_folded(tmp_path):
    folded = {"count": 4, "first_step": 8, "steps": [[8, 11]]}
    explanation = told(tmp_path, ("a", ["skip", "skip"], [], "x", {}), ("b", ["skip"], [], "x", folded))
    assert explanation.lines["Action"] == "Skipped 4 updates."


def test_losses_from_after_a_restart_are_not_taken_for_a_recovery(tmp_path):
    build_run(tmp_path / "run", steps=65, status="failed", started=1000.0)
    build_run(tmp_path / "run", steps=50, first_step=40, faults={})
    (explanation,) = explain_run(RunReader(tmp_path / "run"))
    assert explanation.lines["Outcome"].startswith("Not known") and "loss" not in explanation.lines["Outcome"]


def test_command_and_page_tell_the_same(tmp_path, capsys):
    run = build_run(tmp_path / "run")
    assert main(["explain", str(run), "--json"]) == 0
    incidents = json.loads(capsys.readouterr().out)["incidents"]
    assert [(one["first_step"], one["cause"]) for one in incidents] == [
        (60, None),
        (140, "precision"),
        (220, "weights"),
    ]
    assert main(["explain", str(run)]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    for incident, card in zip(incidents, page_data(RunReader(run))["incidents"][::-1], strict=True):
        assert incident["explanation"] == {label.lower(): text for label, text in card["lines"]}
        assert all(text in printed for text in (card["title"], *incident["explanation"].values()))


def test_odd_journal_lines_neither_crash_it_nor_drive_the_terminal(tmp_path, capsys):
    run = build_run(tmp_path / "run", steps=5)
    odd = {"step": 3, "rule": "\x1b[2J", "layers": ["a\nb\ud800"], "tensors": 5, "steps": "x", "cause": [1]}
    with (run / "events.jsonl").open("a") as journal:
        for action in ("skip", "rollback", "levitate"):
            print(json.dumps({**odd, "action": action, "restored_step": "?", "targets": 1}), file=journal)
        print("{torn", file=journal)
    assert main(["explain", str(run)]) == 0
    printed = capsys.readouterr().out
    assert r"\x1b[2J in a\nb" in printed and "\x1b" not in printed and "damaged" in printed
    assert main(["report", str(run)]) == 0


def test_nobody_is_told_to_start_a_clip_that_the_guard_has_started(tmp_path):
    verdict = ("mine", ["clip-attention"], ["up"], "x", {"signals": ["layer_attention_logit"]})
    assert told(tmp_path / "a", verdict).lines["Change"].startswith("Nothing, while the clip")


@pytest.mark.parametrize("status", ["finished", "failed", "stopped"])
@pytest.mark.parametrize(
    "action, fields, command, instead",
    [
        ("alert", {"signals": ["layer_attention_logit"]}, "clip-attention", "Resume with a rule"),
        ("lr", {"lasting_cut": {"factor": 0.5}}, "restore-lr", "A resume keeps the cut"),
    ],
)
def test_only_a_live_run_is_advised_a_command(tmp_path, capsys, status, action, fields, command, instead):
    run = SyntheticRun(tmp_path / "a b")
    run.advance(10)
    run.act("mine", [action], ["up"], "x", **fields)
    run.advance(1)
    assert f"`fp8guard ctl '{run.path}' {command}`" in explain_run(RunReader(run.path))[0].lines["Change"]
    run.close(status)
    assert main(["explain", str(run.path)]) == main(["status", str(run.path)]) == 0
    for shown in (capsys.readouterr().out, json.dumps(page_data(RunReader(run.path)))):
        assert instead in shown and "fp8guard ctl" not in shown


def test_no_signal_advises_a_command_after_the_end():
    assert [n for n, s in SIGNALS.items() if "ctl " in _AFTER_THE_END.get(s.advice, s.advice)] == []
