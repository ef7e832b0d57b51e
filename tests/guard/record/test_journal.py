"""The journal under endless repeats, and the incidents and health that are read from it."""

import json
import shutil
import time

import pytest

from fp8guard.cli.main import main
from fp8guard.record import RunReader
from tests.support.runs import SyntheticRun, build_run


def steps_of(events, action):
    ranges = (e.get("steps", [[e["step"], e["step"]]]) for e in events if e["action"] == action)
    return [step for spans in ranges for first, last in spans for step in range(first, last + 1)]


def test_endless_repeats_are_folded_and_no_step_of_any_action_is_lost(tmp_path):
    skips = [step for step in range(20_000) if step % 1000]
    with SyntheticRun(tmp_path) as run:
        for run.step in range(20_000):
            run.act(
                "noisy", ["alert", "skip"] if run.step % 1000 else ["alert", "rollback"], [f"l{run.step % 3}"]
            )
    assert (tmp_path / "events.jsonl").stat().st_size < 1.5 * 2**20
    reader = RunReader(tmp_path)
    events = reader.events()
    assert reader.health().actions == {"alert": 20_000, "skip": len(skips) + 20, "rollback": 20}
    assert steps_of(events, "skip") == skips
    assert steps_of(events, "alert") == list(range(20_000))
    assert not any("count" in event for event in events if event["action"] == "rollback")
    assert all(sorted(event["layers"]) == ["l0", "l1", "l2"] for event in events if event.get("count", 0) > 3)
    (incident,) = reader.incidents()
    assert (incident.first_step, incident.last_step) == (0, 19_999)


def test_repeats_still_being_folded_are_counted_once_through_a_kill(tmp_path):
    with SyntheticRun(tmp_path / "live") as run:
        for _ in range(1000):
            run.act("noisy", ["alert"])
            run.record()
        run.recorder.flush()
        assert RunReader(run.path).state()["folds"]
        assert RunReader(run.path).health().status == "incident"
        killed = shutil.copytree(run.path, tmp_path / "killed")
    assert RunReader(killed).health().actions == {"alert": 1000}
    for _ in range(2):
        SyntheticRun(killed, first_step=1000).close()
        lines = [json.loads(line) for line in (killed / "events.jsonl").read_text().splitlines()]
        assert steps_of(lines, "alert") == list(range(1000))


def test_incidents_say_what_happened(tmp_path):
    overflow, underflow, spike = RunReader(build_run(tmp_path, ranks=16)).incidents()
    assert overflow.summary == (
        "step 60: overflow in blocks.0.mlp.up (overflow_ratio 3.1e+05 > 16); skip, rescale; recovered"
    )
    assert (overflow.recovered_step, overflow.rank) == (70, 15)
    assert (underflow.cause, underflow.actions) == ("precision", {"bf16": 1})
    assert (spike.steps_lost, spike.tokens_lost) == (12, 12 * 4096)


def test_status_follows_an_incident_from_start_to_end(tmp_path):
    with SyntheticRun(tmp_path) as run:
        reader = RunReader(tmp_path)
        run.advance(5)
        run.act("operator", ["rollback"], source="operator", steps_lost=3)
        assert (reader.health().status, reader.health().steps_lost) == ("healthy", 3)
        run.fault("overflow", 3)
        run.advance(20)
        run.fault("nan")
        health = reader.health()
        assert (health.status, health.incidents) == ("incident", 1)
        assert health.last_incident.actions == {"skip": 2, "rescale": 1}
        assert (health.worst_layers[0].layer, health.worst_layers[0].blamed) == (run.layers[3], True)
        run.advance(60)
        assert reader.health().status == "healthy"
        assert reader.incidents()[0].id == health.last_incident.id
        run.act("hopeless", ["stop"])
        run.close("stopped")
    assert reader.health().message == "The run was stopped at step 86 by rule hopeless."
    assert [one.outcome for one in reader.incidents()] == ["recovered", "stopped"]


def test_an_incident_ends_with_its_process(tmp_path):
    build_run(tmp_path, steps=62, status="failed")
    build_run(tmp_path, first_step=50, steps=50)
    assert [one.outcome for one in RunReader(tmp_path).incidents()] == ["unresolved", "recovered"]


@pytest.mark.parametrize(("mode", "action"), [("observe", "skip"), ("enforce", "alert")])
def test_an_incident_that_nothing_mended_is_not_called_recovered(tmp_path, mode, action):
    with SyntheticRun(tmp_path, mode=mode) as run:
        run.act("fp8-inactive", [action])
        run.advance(60)
    incident = RunReader(tmp_path).health().last_incident
    assert (incident.outcome, incident.recovered_step) == ("quiet", None)
    assert incident.summary.endswith("; quiet")


def test_a_lost_state_is_not_taken_for_a_run_without_steps(tmp_path):
    build_run(tmp_path, steps=5)
    (tmp_path / "state.json").write_text("{")
    assert "at an unknown step" in RunReader(tmp_path).health().message


def test_observed_actions_are_not_counted_as_taken(tmp_path):
    health = RunReader(build_run(tmp_path, mode="observe")).health()
    assert (health.actions, health.steps_lost, health.last_incident.applied) == ({}, 0, False)
    assert health.observed_actions == {"skip": 1, "rescale": 1, "bf16": 1, "rollback": 1}


@pytest.mark.parametrize(("step_seconds", "status"), [(1, "stalled"), (100, "healthy")])
def test_a_stall_is_judged_against_the_pace_of_the_run(tmp_path, step_seconds, status):
    with SyntheticRun(
        tmp_path, started=time.time() - 200 - 3 * step_seconds, step_seconds=step_seconds
    ) as run:
        run.advance(3)
        assert RunReader(tmp_path).health().status == status
        assert RunReader(tmp_path, stall_seconds=150).health().status == "stalled"


@pytest.mark.parametrize(("age", "status"), [(2, "healthy"), (120, "dead")])
def test_on_another_host_the_heartbeat_decides(tmp_path, age, status):
    state = json.loads((build_run(tmp_path, faults={}) / "state.json").read_text())
    state.update(status="running", host="elsewhere", heartbeat=time.time() - age)
    (tmp_path / "state.json").write_text(json.dumps(state))
    assert RunReader(tmp_path).health().status == status


def test_loss_spikes_are_counted_whatever_the_rules_say(tmp_path):
    with SyntheticRun(tmp_path) as run:
        run.advance(2000)
        assert RunReader(tmp_path).health().totals["loss_spikes"] == 0
        for loss in (1e6, 3.0):
            run.advance(2, loss=loss)
            run.advance(100)
    assert RunReader(tmp_path).health().totals["loss_spikes"] == 2


def test_status_command(tmp_path, capsys):
    with SyntheticRun(tmp_path / "a", layers=["ok", "bad\x1b[2J\nlayer"]) as run:
        run.fault("underflow", 1)
        run.fault("nan")
        assert main(["status", str(run.path)]) == 0
        text = capsys.readouterr().out
        assert text.startswith("a: INCIDENT.")
        assert r"1 in FP8, 1 in BF16: bad\x1b[2J\nlayer" in text
        assert "bf16 x1, skip x1" in text
        assert "\x1b" not in text
        main(["status", str(run.path), "--json"])
        assert json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["signals"]["loss"] == "nan"
    (build_run(tmp_path / "sweep/b", steps=1) / "run.json").write_text('{"format": 9}')
    main(["status", str(tmp_path), "--json"])
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert [(one["run"], one["status"]) for one in runs] == [("a", "finished"), ("sweep/b", "unreadable")]
    assert main(["status", str(tmp_path / "absent")]) == 2
