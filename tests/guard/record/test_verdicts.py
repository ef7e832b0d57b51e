"""What makes one story, how it ends, and for how long it stands against the run."""

import json
import math

import numpy as np
import pytest

from fp8guard.incidents.explanation import explain_run
from fp8guard.incidents.explanation.banner import key_figures
from fp8guard.record import Recorder, RunReader
from tests.support.daemons import serving
from tests.support.runs import SyntheticRun, build_run

SPIKE = ("loss-spike", ["alert"], [], "loss 4 > 3")


def concerns(run):
    return [concern.kind for concern in RunReader(run.path).health().concerns]


def outcomes(run):
    return [one.outcome for one in RunReader(run.path).incidents()]


def test_a_slow_return_is_waited_for_and_a_lasting_rise_stands_until_it_ends(tmp_path):
    with SyntheticRun(tmp_path) as run:
        reader = RunReader(tmp_path)
        for high_steps, outcome in ((30, "recovered"), (60, "raised")):
            run.advance(60, loss=2.0)
            run.act("spike", ["skip"])
            run.advance(10, loss=4.0)
            run.recover()
            run.advance(10, loss=4.0)
            assert reader.incidents()[-1].outcome == "ongoing"
            run.advance(high_steps - 20, loss=4.0)
            assert bool(reader.health().concerns) == (outcome == "raised")
            run.advance(20, loss=2.0)
            assert (reader.incidents()[-1].outcome, reader.health().status) == (outcome, "healthy")


def test_saying_that_a_rise_was_meant_settles_it(tmp_path):
    with SyntheticRun(tmp_path) as run:
        run.advance(20, loss=2.0)
        run.act(*SPIKE, accepted=True, no_trial="no trusted snapshot is in memory")
        run.advance(5, loss=4.0)
        assert "could not try older weights: no trusted snapshot" in RunReader(tmp_path).health().message
        run.recorder.event(run.step, None, None, kind="expect-change", source="operator")
        run.advance(60, loss=4.0)
        assert (outcomes(run), concerns(run)) == (["raised"], [])


def test_an_announced_change_is_not_blamed_on_the_incident_before_it(tmp_path):
    with SyntheticRun(tmp_path, started=1e9) as run:
        run.advance(20, loss=2.0)
        run.fault("nan")
        run.advance(1, loss=2.0)
        run.recorder.event(run.step, None, None, kind="expect-change", source="user")
        run.advance(60, loss=4.0)
    assert outcomes(run) == ["recovered"]


@pytest.mark.parametrize("kind", ["noisy", "mostly zero", "negative", "falling"])
def test_a_skip_in_an_unusual_but_healthy_run_leaves_no_high_loss(tmp_path, kind):
    rng, steps = np.random.default_rng(0), np.arange(3000)
    losses = {
        "noisy": rng.lognormal(0, 0.6, 3000),
        "mostly zero": rng.exponential(1, 3000) * (rng.random(3000) < 0.3),
        "negative": rng.normal(-0.02, 0.1, 3000),
        "falling": 10 / np.sqrt(1 + steps) + rng.normal(0, 0.05, 3000),
    }[kind]
    recorder = Recorder(tmp_path, info={}, tensors=[], warn=pytest.fail)
    for step, loss in enumerate(losses):
        if step % 100 == 20:
            recorder.event(step, "nonfinite", "skip")
        recorder.record(step, {"loss": math.nan if step % 100 == 20 else loss}, {}, incident=False)
    recorder.close("finished")
    assert [one.outcome for one in RunReader(tmp_path).incidents()] == ["recovered"] * 30


def test_a_warning_is_its_own_story_and_stands_while_its_rule_cools_down(tmp_path):
    with SyntheticRun(tmp_path) as run:
        run.advance(20)
        stamped = {"cause": "data", "first_bad_layer": "other"}  # as on every line of a diagnosed step
        run.act("outliers", ["alert"], [run.layers[1]], "kurtosis 900 > 500", cooldown=200, **stamped)
        run.fault("nan")
        run.advance(200)
        found = RunReader(tmp_path).incidents()
        assert [(one.rule, one.cause, one.layers) for one in found] == [
            ("outliers", None, (run.layers[1],)),
            ("nonfinite", "transient", ()),
        ]
        assert f"outliers in {run.layers[1]} (step 20)" in RunReader(tmp_path).health().message
        run.recorder.update(bf16_layers=[run.layers[1]])
        run.advance(1)
        assert concerns(run) == []
        run.recorder.update(bf16_layers=[])
        run.advance(1)
        assert concerns(run) == ["alert"]
        run.advance(60)
        assert concerns(run) == []


def test_an_alert_on_the_loss_joins_only_what_follows_closely(tmp_path):
    with SyntheticRun(tmp_path) as run:
        for gap in (3, 20):
            run.advance(60)
            run.act(*SPIKE)
            run.advance(gap)
            run.fault("overflow")
    assert [one.rules for one in RunReader(tmp_path).incidents()] == [
        ("loss-spike", "overflow"),
        ("loss-spike",),
        ("overflow",),
    ]


def test_a_corrupt_layer_comes_before_the_victims_that_were_journalled_first(tmp_path):
    with SyntheticRun(tmp_path) as run:
        corrupt, *victims = run.layers[2:5]
        run.advance(5)
        run.act("overflow", ["skip"], victims, "overflow_ratio inf > 16", first_bad_layer=corrupt)
        run.act("corrupt-state", ["rollback"], [], "corrupt_state (holds 2e+37)", first_bad_layer=corrupt)
        run.record({}, {"overflow_ratio": {9: math.inf, 12: math.inf}}, incident=True)
    reader = RunReader(tmp_path)
    assert explain_run(reader)[0].title == f"Step 5: corrupt-state in {corrupt}"
    assert reader.incidents()[0].layers == (corrupt, *victims)
    worst = reader.health().worst_layers[:3]
    assert [(one.layer, one.origin) for one in worst] == [
        (corrupt, True),
        *((name, False) for name in victims),
    ]


def test_wrong_rules_stand_until_they_are_mended(tmp_path):
    with SyntheticRun(tmp_path) as run:
        run.act("rules-invalid", ["alert"], source="guard")
        run.advance(60)
        assert concerns(run) == ["rules-invalid"]
        run.recorder.event(run.step, None, None, kind="rules")
        assert concerns(run) == []


@pytest.mark.parametrize("released", [False, True])
def test_a_new_run_stays_apart_after_it_is_resumed(tmp_path, released):
    build_run(tmp_path, steps=100)
    build_run(tmp_path, steps=40, faults={10: ("nan", 0)}, started=2e9)
    if released:
        state = json.loads((tmp_path / "state.json").read_text())
        (tmp_path / "state.json").write_text(
            json.dumps({k: v for k, v in state.items() if k != "run_started"})
        )
    for first_step in (30, 60):
        build_run(tmp_path, steps=40, first_step=first_step, faults={})
    reader = RunReader(tmp_path)
    assert [one.first_step for one in reader.incidents()] == [10]
    assert [one.first_step for one in reader.earlier_incidents()] == [60]
    assert reader.health().actions == {"skip": 1}


def test_a_step_that_is_skipped_again_after_a_restart_counts_again(tmp_path):
    for first_step in (0, 5):
        build_run(tmp_path, steps=30, first_step=first_step, faults={10: ("nan", 0)})
    reader = RunReader(tmp_path)
    assert (reader.health().actions, reader.earlier_incidents()) == ({"skip": 2}, None)


@pytest.mark.parametrize(
    ("reason", "fields", "said"),
    [
        (
            "range_bits 2 < 4",
            {"value": 2, "threshold": 4, "tensors": ["up/fc1/grad_output"]},
            "The scale was far too small for the values in the output gradient of up/fc1 "
            "(range bits 2, limit 4).",
        ),
        (
            "amax 1e-09 < 0.001",
            {"value": 1e-9, "threshold": 1e-3},
            "The rule mine fired in up (amax 1e-09, limit 0.001).",
        ),
        ("isinf(amax)", {"value": math.inf}, "Values were unusually large in up (amax infinite)."),
        (
            "zscore(reward, 64) 9.001 > 9",
            {"value": 9.001, "threshold": 9, "signals": ["reward"], "subject": "zscore(reward, 64)"},
            "The rule mine fired on reward in up (reading 9.001, limit 9).",
        ),
    ],
)
def test_a_signal_is_told_as_a_sentence_that_is_true_of_it(tmp_path, reason, fields, said):
    with SyntheticRun(tmp_path) as run:
        run.act("mine", ["skip"], ["up"], reason, **fields)
    assert explain_run(RunReader(tmp_path))[0].lines["Signal"] == said


def sample(run, steps, signal, value):
    """As a check does, which comes to the second layer's weight on one step in 24."""
    for _ in range(steps):
        run.record(tensors={signal: {4: value if run.step % 24 == 0 else math.nan}})
    run.recorder.flush()


@pytest.mark.parametrize(
    ("signal", "limit", "bad", "worse", "good"),
    [
        ("layer_attention_logit", 100, 138, 2800, 40),
        ("layer_expert_usage", 0.3, 0.25, 0.125, 0.9),
        ("layer_zero_gradients", 1, 1, 1, 0),
    ],
)
def test_an_alert_stands_for_as_long_as_its_signal_is_out_of_bounds(
    tmp_path, signal, limit, bad, worse, good
):
    with SyntheticRun(tmp_path, layers=2) as run:
        sample(run, 48, signal, bad)
        found = {"signals": [signal], "subject": signal, "value": bad, "threshold": limit}
        run.act("mine", ["alert"], [run.layers[1]], cooldown=100, **found)
        sample(run, 300, signal, worse)
        health = RunReader(tmp_path).health()
        assert health.title == "Needs a look" and f" is {worse:,}" in health.message
        assert explain_run(RunReader(tmp_path))[0].ending == "not mended"
        run.recorder.update(bf16_layers=[run.layers[1]])  # which does not help
        sample(run, 24, signal, good)  # nor does one odd sample
        assert concerns(run) == ["alert"]
        sample(run, 48, signal, good)
        assert concerns(run) == []
        assert explain_run(RunReader(tmp_path))[0].lines["Outcome"] == "The signal is back within bounds."


def test_an_alert_on_growth_ends_where_the_signal_began_even_beyond_the_plain_limit(tmp_path):
    found = {"signals": ["amax"], "subject": "amax", "value": 9000, "threshold": 100}
    with SyntheticRun(tmp_path, layers=2) as run:
        run.act("amax-rising", ["alert"], [run.layers[1]], cooldown=100, **found)
        for _ in range(160):
            run.record(tensors={"amax": {3: 200}})
    assert concerns(run) == []


def test_the_first_ranks_calm_readings_do_not_end_an_alert_from_its_replica(tmp_path):
    found = {"signals": ["kurtosis"], "subject": "kurtosis", "value": 900, "threshold": 500}
    with SyntheticRun(tmp_path, ranks=2) as run:
        run.act("outliers", ["alert"], [run.layers[1]], cooldown=100, **found)
        run.advance(100)
    assert concerns(run) == ["alert"]


def test_a_gpu_that_computes_wrongly_stands_until_the_job_restarts(tmp_path):
    with SyntheticRun(tmp_path, ranks=4) as run:
        run.act("mine", ["alert"], [run.layers[1]], signals=["layer_rank_error"], host="n1")
        run.advance(100)
    assert "Rank 3 on n1 has computed wrong results" in RunReader(tmp_path).health().message
    with serving(tmp_path) as daemon:
        assert daemon.scrape().value("rank_faulty", rank="3", host="n1") == 1
    build_run(tmp_path, first_step=100, steps=5)
    assert concerns(run) == []


def test_an_alert_on_a_signal_of_the_users_own_stands_likewise(tmp_path):
    with SyntheticRun(tmp_path) as run:
        run.act("drift", ["alert"], signals=["kl"], subject="kl", value=3, threshold=2)
        run.advance(100, kl=4)
        assert concerns(run) == ["alert"]
        run.advance(10, kl=1)
        assert concerns(run) == []


def test_a_repeat_keeps_an_alert_standing_whose_signal_is_not_recorded(tmp_path):
    with SyntheticRun(tmp_path) as run:
        run.act("mine", ["alert"], cooldown=100)
        run.advance(100)
        run.recorder.event(run.step, None, None, kind="repeat", repeats="mine")
        run.advance(100)
        assert concerns(run) == ["alert"]
        run.advance(60)
        assert concerns(run) == []


@pytest.mark.parametrize("released", [False, True])
def test_only_a_large_overflow_counts(tmp_path, released):
    with SyntheticRun(tmp_path, layers=1) as run:
        for step in range(200):
            readings = {"overflow_ratio": {0: 9 if step == 50 else 1.1}, "overflow_fraction": {0: 3e-5}}
            run.record({"large_overflow": None} if released else {}, readings)
    health = RunReader(tmp_path).health()
    assert health.totals["overflow_steps"] == 1 and health.clipped_share == pytest.approx(1e-5)
    (tile,) = [figure for figure in key_figures(health) if "Overflow" in figure["label"]]
    assert tile["value"] == "0.5%" and "0.001% of sampled values clip" in tile["note"]
    with serving(tmp_path) as daemon:
        scrape = daemon.scrape()
    assert (scrape.value("overflow_step_ratio"), scrape.value("overflow_steps_total")) == (0.005, 1)
