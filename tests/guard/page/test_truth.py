"""Every view says the same of a run: its page, the list, `status`, `explain`, metrics and notifications."""

import html
import json
import os
import re
import time

import pytest

from fp8guard.cli.main import main
from fp8guard.daemon.notifier import Notifier
from fp8guard.daemon.settings import Settings
from fp8guard.daemon.watch import Runs
from fp8guard.daemon.webhook import Webhook
from fp8guard.record import RunReader
from fp8guard.record.checkpoints import Checkpoint, CheckpointRecord
from fp8guard.report.run import page_data
from tests.support import browsers, mishaps
from tests.support.daemons import eventually, serving, webhook
from tests.support.runs import SyntheticRun, build_run

chromium = browsers.chromium
NEVER = 1e9  # seconds, so that a slow machine stalls no live run
# The title, and what every view that shows the run's message must say.
VERDICTS = {
    "raised_loss": ("Finished, needs a look", "The loss stayed high after step 100", "did not bring it back"),
    "three_faults": ("Finished, needs a look", "are wrong, so the old ones still apply"),
    "fp8_off": ("Needs a look", "No layer ran in FP8"),
    "crashed": ("Dead", "MemoryError: tried to allocate 2 GiB"),
    "killed": ("Dead", "It was last seen", "It left no error"),
    "rate_cut": ("Finished, needs a look", "cut the learning rate to 25%", "because of the rule cut"),
    "observed": ("Finished, needs a look",),
    "rate_restored": ("Finished",),
    "preempted": (
        "Stopped",
        "at step 30 by SIGTERM",
        "Resume from the checkpoint of step 31",
        "/checkpoints/",
    ),
    "flipped_weight": ("Finished",),
    "second_run": ("Finished", "at step 24"),
    "commanded": ("Finished",),
    "a_healthy_one": ("Healthy", "Training normally"),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for name in sorted(VERDICTS.keys() - {"fp8_off", "a_healthy_one"}):
        getattr(mishaps, name)(root / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fp8guard.incidents.health.STALL_SECONDS", NEVER)
        with mishaps.fp8_off(root / "fp8_off"), SyntheticRun(root / "a_healthy_one") as healthy:
            healthy.advance(5)
            yield root


@pytest.fixture(scope="module")
def daemon(root):
    with serving(root) as client:
        yield client


@pytest.fixture(scope="module")
def scrape(daemon):
    return daemon.scrape()


@pytest.fixture(scope="module")
def notified(root):
    """The webhook's message for each run that has one."""
    with webhook() as hook:
        runs = Runs(Settings(root=root))
        runs.refresh()
        Notifier(Webhook(hook.url), runs).poll(final=True)
        return {text.split(": ")[1]: html.unescape(text) for text in hook.messages}


@pytest.fixture(scope="module")
def page_of(chromium, daemon):
    """Turns one live page to each run, since loading plotly takes seconds, and checks its verdict."""
    with browsers.pages(chromium) as open_page:
        page = open_page(f"{daemon.url}runs/a_healthy_one/")

        def turn(name):
            page.evaluate("(name) => history.replaceState(null, '', `../${name}/`)", name)
            page.evaluate("() => { chosen.layer = null; return refresh(); }")
            page.locator("#name", has_text=name).wait_for()
            title, *facts = VERDICTS[name]
            tone = {"Finished": "good", "Healthy": "good", "Dead": "bad", "Stopped": "bad"}.get(title, "warn")
            assert (page.inner_text("#status"), page.get_attribute("#verdict", "class")) == (title, tone)
            assert [fact for fact in facts if fact not in page.inner_text("#message")] == []
            return page

        yield turn


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in arguments else " ".join(printed.split())

    return run


def listed(daemon):
    """The list's rows as text, by name and in its order."""
    rows = re.findall(r'<tr><td><a href="runs/(\w+)/">(.*?)</tr>', daemon.request("")[1])
    return {name: html.unescape(re.sub(r"<.*?>", " ", row)) for name, row in rows}


def cards(page):
    """The incidents' cards as text, oldest first."""
    return page.locator(".incident").all_text_contents()[::-1]


@pytest.mark.parametrize("name", VERDICTS)
def test_the_terminal_the_list_and_the_metrics_give_one_verdict(name, root, daemon, scrape, command):
    title, *facts = VERDICTS[name]
    for text in (command("status", root / name), command("explain", root / name), listed(daemon)[name]):
        assert [fact for fact in (title, *facts) if fact.lower() not in text.lower()] == []
    assert scrape.value("run_needs_look", run=name) == (title not in ("Finished", "Healthy"))


def test_the_page_says_that_the_loss_stayed_high_and_why_it_was_accepted(page_of):
    assert cards(page_of("a_healthy_one")) == []
    (card,) = cards(page_of("raised_loss"))
    assert "loss stayed high" in card and "accepted it because" in card and "ecovered" not in card


def test_notifications_give_that_verdict(notified):
    for name in VERDICTS.keys() - {"a_healthy_one"}:
        title, *facts = VERDICTS[name]
        assert notified[name].startswith(f"fp8guard: {name}: {title.lower()}\n")
        # A live run is told of through its alert, and a closed one through its message.
        assert [fact for fact in facts if fact not in notified[name]] == [], name


def test_troubled_runs_come_first(root, daemon, scrape, command):
    order = list(listed(daemon))
    assert order[:5] == ["fp8_off", "crashed", "killed", "preempted", "observed"]
    assert order[5:8] == ["raised_loss", "rate_cut", "three_faults"]
    printed = command("status", root)
    assert sorted(order, key=printed.index) == order
    assert scrape.value("run_status", run="fp8_off", status="healthy") == 0
    assert scrape.value("run_concerns", run="fp8_off", kind="blind") == 1


def test_an_alert_that_still_stands_is_not_shown_as_quiet(page_of):
    assert page_of("fp8_off").inner_text(".incident .outcome") == "not mended"


def test_a_loss_that_stays_high_is_no_recovery(root, scrape, command):
    (incident,) = command("explain", root / "raised_loss", "--json")["incidents"]
    before, after, older, present = map(float, re.findall(r"\d\.\d+", incident["explanation"]["outcome"]))
    assert after - before == pytest.approx(1.6, abs=0.1) and older == pytest.approx(present, abs=0.2)
    assert incident["outcome"] == "raised"
    assert incident["explanation"]["change"].endswith("say so next time with guard.expect_change().")
    assert scrape.find("incident_start_timestamp_seconds", run="raised_loss", outcome="raised")


def test_the_corrupt_layer_comes_before_its_victims(root, scrape, command, notified):
    run = root / "flipped_weight"
    (incident,) = command("explain", run, "--json")["incidents"]
    assert incident["title"] == "Step 20: weight-jump in first"
    assert incident["layers"][0] == incident["origin"] == "first"
    worst = command("status", run, "--json")["worst_layers"]
    assert [(layer["layer"], layer["origin"]) for layer in worst[:1]] == [("first", True)]
    (sample,) = scrape.find("incident_start_timestamp_seconds", run="flipped_weight")
    assert sample.labels["layer"].startswith("first")
    assert incident["title"] in notified["flipped_weight"]


def test_the_page_marks_the_corrupt_layer_and_opens_it(page_of):
    page = page_of("flipped_weight")
    assert page.locator("#overflow .ytick").all_text_contents()[0] == "\u25b6first\xa0"
    assert page.locator(".incident .chip").first.inner_text() == "\u25b6 first"
    page.click(".incident > summary")
    page.locator("[data-signal=amax] .plot .scatterlayer").first.wait_for()
    assert page.input_value("#layer-name") == "first"
    curves = page.evaluate("document.querySelector('[data-signal=amax] .plot').data")
    weight = next(curve for curve in curves if curve.get("name") == "weight")
    assert weight["y"][weight["x"].index(20)] == pytest.approx(2e37)
    assert "rollback" in page.text_content("[data-signal=scale] .plot")


def test_three_faults_are_three_stories(root, scrape, command, notified):
    told = command("explain", root / "three_faults", "--json")["incidents"]
    assert [(one["rule"], one["cause"]) for one in told] == [
        ("rules-invalid", None),
        ("nonfinite", "data"),
        ("loss-spike", "weights"),
    ]
    assert "unknown signal `los`" in told[0]["explanation"]["signal"]
    assert all(one["title"] in notified["three_faults"] for one in told)
    # Two rules asked for the one skip, and the rollback dropped another update.
    assert [line["action"] for line in RunReader(root / "three_faults").events()].count("skip") == 2
    assert "skip x2" in command("status", root / "three_faults") and told[1]["actions"] == {"skip": 1}
    assert scrape.value("actions_total", run="three_faults", action="skip") == 2


def test_the_page_tells_three_stories_in_sentences(page_of):
    page = page_of("three_faults")
    typo, nan, ruin = cards(page)
    assert "`los`" in typo and "Data:" in nan and "Weights:" in ruin and "Weights:" not in nan
    assert "2 skipped" in page.inner_text("#figures")
    assert not re.search(r"[<>]|loss_excess", " ".join(page.locator(".incident dd").all_text_contents()))


def test_an_earlier_run_is_set_apart(root, scrape, command, notified):
    told = command("explain", root / "second_run", "--json")
    assert (told["incidents"], [one["rule"] for one in told["earlier_incidents"]]) == ([], ["nonfinite"])
    status = command("status", root / "second_run", "--json")
    assert (status["incidents"], status["actions"], status["totals"]["steps"]) == (0, {}, 25)
    assert scrape.value("incidents_total", run="second_run") == 0
    assert not scrape.find("rule_actions_total", run="second_run")
    assert "nonfinite" not in notified["second_run"]


def test_the_page_sets_an_earlier_run_apart(page_of):
    page = page_of("second_run")
    assert cards(page) == [] and browsers.marks(page) == []
    assert "An earlier run in this directory: 1 incidentStep 12: nonfinite" in page.text_content("#earlier")


def test_a_dead_run_ages_and_has_no_speed(root, daemon, scrape, command):
    first = listed(daemon)["killed"]
    eventually(lambda: listed(daemon)["killed"] != first, seconds=90)
    assert "8,192" in listed(daemon)["a_healthy_one"] and "8,192" not in first
    assert "tokens/s" not in command("status", root / "killed")
    assert scrape.value("tokens_per_second", run="killed") is None


def test_the_page_of_a_dead_run_ages_and_has_no_speed(page_of):
    figures = page_of("killed").inner_text("#figures")
    assert " ago" in figures and "Step time" not in figures
    assert "MemoryError" in page_of("crashed").inner_text("#message")


def test_commands_are_told_but_are_no_incidents(root, command, notified):
    told = command("explain", root / "commanded", "--json")["incidents"]
    titles = [one["title"].partition(": ")[2] for one in told]
    assert titles == ["rollback, by hand", "bf16 for normed, by hand"]
    assert all(title in notified["commanded"] for title in titles)
    assert titles[1] in command("status", root / "commanded")
    assert command("status", root / "commanded", "--json")["incidents"] == 0


def test_the_page_gives_a_command_a_mark_and_a_card(root, page_of):
    page = page_of("commanded")
    rollback, bf16 = cards(page)
    assert "Rolled back to step" in rollback and "Moved normed to BF16 (by hand)" in bf16
    steps = [line["step"] for line in RunReader(root / "commanded").events() if line["action"]]
    assert [mark["step"] for mark in browsers.marks(page)] == steps


def test_the_page_shows_an_audit(root, page_of):
    (plan,) = [line["plan"] for line in RunReader(root / "commanded").events() if line.get("kind") == "audit"]
    page = page_of("commanded")
    assert plan["summary"] in page.inner_text("#audit")
    assert set(page.locator("#audit .link").all_inner_texts()) == {layer["name"] for layer in plan["layers"]}
    assert not page_of("second_run").is_visible("#audit")


def rate_lines(page):
    page.click("#line-tabs >> text=Learning rate")
    traces = page.evaluate("document.getElementById('line').data")
    return [one["y"] for one in traces if one.get("name") in ("lr", "schedule")]


def test_a_cut_rate_is_drawn_beside_its_schedule_with_the_reason_and_advice(root, page_of, scrape, command):
    page = page_of("rate_cut")
    applied, schedule = rate_lines(page)
    assert (applied, schedule) == ([0.01] * 5 + [0.0025] * 15, [0.01] * 20)
    assert "because of the rule cut" in page.inner_text("#line-note")
    assert page.inner_text("#line-note").endswith("A resume keeps the cut, and a new run does not.")
    rates = [scrape.value(name, run="rate_cut") for name in ("learning_rate", "scheduled_learning_rate")]
    assert rates == [0.0025, 0.01] and "lr 0.0025" in command("status", root / "rate_cut")


def test_restoring_the_rate_leaves_a_mark_and_a_card(page_of):
    page = page_of("rate_restored")
    applied, _ = rate_lines(page)
    _, restored = browsers.marks(page)
    assert applied[restored["step"] :][:2] == [0.0025, 0.01]
    assert "Returned the learning rate to its schedule (by hand)" in cards(page)[1]


def test_the_page_says_why_a_layer_in_bf16_has_no_readings(page_of):
    page = page_of("commanded")
    page.click("#incident-2 .chip")
    page.locator("#layer-note", has_text="ran in BF16").wait_for()
    page.click("#reset")


def test_a_page_links_back_to_the_list(page_of, daemon):
    link = page_of("crashed").locator("#back")
    assert link.is_visible() and link.evaluate("(link) => link.href") == daemon.url


def test_a_run_inside_another_is_listed(tmp_path, command):
    build_run(tmp_path / "demo", steps=5)
    build_run(tmp_path / "demo" / "collapse", steps=5, status="failed")
    for folder in (tmp_path, tmp_path / "demo"):
        assert "collapse DEAD" in command("status", folder)
        with serving(folder) as client:
            page = client.request("")[1]
            assert "1 run needs a look" in page and "collapse</a>" in page
            assert len(client.scrape().find("run_info")) == 2


def test_every_view_lists_the_checkpoints_and_names_the_newest_good_one(tmp_path, command):
    run = build_run(tmp_path / "run", steps=5)
    record = CheckpointRecord.read(run)
    verdicts = {10: "good", 20: "good", 30: "bad", 40: "suspect", 50: "good"}
    for step, verdict in verdicts.items():
        path = str(tmp_path / f"checkpoint-{step}")
        facts = (path, "huggingface", step, "a", time.time(), step, {"step": step}, verdict, f"why {step}")
        record.checkpoints.append(Checkpoint(*facts))
        if step != 50:  # which has been deleted
            os.mkdir(path)
    record.write()
    status = command("status", run)
    assert re.search(
        r"newest good: step 20, saved \d+ s ago step 40 is suspect: why 40 step 30 is bad", status
    )
    with serving(run) as client:
        scrape = client.scrape()
    assert (scrape.value("good_checkpoint_step"), scrape.value("checkpoint_step")) == (20, 40)
    assert scrape.find("checkpoint_timestamp_seconds", step="30", verdict="bad", reason="why 30")
    assert [each["step"] for each in page_data(RunReader(run))["checkpoints"]] == [40, 30, 20, 10]
    build_run(run, steps=5, started=time.time())  # a new run, to which they do not belong
    assert "checkpoint " not in command("status", run)


def test_the_page_lists_the_checkpoints(page_of):
    page = page_of("preempted")
    assert page.locator(".checkpoint").first.inner_text().startswith("Step 31")
    assert "Newest good checkpoint" in page.inner_text("#figures")
    assert not page_of("crashed").is_visible("#checkpoints")


def test_marks_of_an_observed_run_say_what_would_have_been_done(page_of):
    page = page_of("observed")
    assert "would have skipped" in browsers.hover_text(page, "line", 60, 0.05)
    page.click("#incident-1 > summary")
    page.locator("[data-signal=amax] .plot .scatterlayer").first.wait_for()
    traces = page.evaluate("document.querySelector('[data-signal=amax] .plot').data")
    (hovers,) = [one["hovertext"] for one in traces if one.get("name") == "actions"]
    assert len(hovers) == 2 and all("would have" in text for text in hovers)
