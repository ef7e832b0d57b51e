"""The pages as a reader meets them, in headless Chromium."""

import math
import re

import pytest

from fp8guard.dashboards.page import Line, Plot, plots_page
from fp8guard.record import Recorder
from fp8guard.report import write_report
from tests.support import browsers
from tests.support.browsers import HOSTILE, drag, hover_text, point_at, x_range
from tests.support.daemons import eventually, serving
from tests.support.runs import FAULTS, SyntheticRun, build_run

chromium, open_page = browsers.chromium, browsers.open_page
CHARTS = ("line", "overflow", "underflow", "precision")


@pytest.fixture
def open_report(open_page, tmp_path):
    def open_(run_dir):
        write_report(run_dir, tmp_path / "report.html")
        return open_page((tmp_path / "report.html").as_uri())

    return open_


def fetched(page):
    return [url for url in page.requests if not url.startswith(("data:", "blob:"))]


def test_report_answers_at_a_glance_and_zooms_to_single_steps(open_report, tmp_path):
    page = open_report(build_run(tmp_path / "run", steps=1000, faults={**FAULTS, 700: ("nan", 0)}))
    assert page.inner_text("#status") == "Finished"
    assert "4 incidents, all recovered" in page.inner_text("#message")
    assert "Skipped 1 update" in page.inner_text("#findings")
    assert "7 of 8" in page.inner_text("#figures")
    assert page.locator("#precision .ytick").all_text_contents() == ["blocks.1.attention.proj\xa0"]
    assert "NaN or Inf" in hover_text(page, "line", 700, 0.16)
    assert re.fullmatch(
        r"blocks.0.mlp.upsteps 60 to 64.* 3.10e\+5", hover_text(page, "overflow", 62, 2.5 / 8)
    )

    assert not page.is_visible("#incident-1 dl")
    page.mouse.click(*point_at(page, "line", 60, 0.05), delay=200)
    page.click("#incident-1 button")
    assert [x_range(page, chart) for chart in CHARTS] == [[27.5, 92.5]] * 4
    assert "step 60overflow_ratio 3.10e+5" in hover_text(page, "overflow", 60, 2.5 / 8)

    page.click("#reset")
    page.click("text=Gradient norm")
    assert page.get_attribute("#log", "aria-pressed") == "true"  # the spike is 100 times the rest
    assert page.evaluate("Math.max(...document.getElementById('line').data[0].y)") == 55
    drag(page, "underflow", 400, 600)
    eventually(lambda: x_range(page, "line") == pytest.approx([400, 600], abs=3))
    page.mouse.dblclick(*point_at(page, "line", 500))
    eventually(lambda: x_range(page, "precision") == [-0.5, 999.5])

    page.set_viewport_size({"width": 400, "height": 800})  # a phone has fewer pixels than the map has cells
    eventually(lambda: page.locator("#overflow .point").count() == 1)
    eventually(lambda: page.evaluate("document.documentElement.scrollWidth") == 400)
    assert fetched(page) == [page.url]


def test_names_stay_text(open_report, tmp_path):
    with SyntheticRun(tmp_path / "<img src=x>", layers=[HOSTILE, "<i>b</i>"]) as run:
        run.advance(20)
        run.act(HOSTILE, ["alert"], [HOSTILE], HOSTILE, cause=HOSTILE, evidence=HOSTILE)
        run.fault("underflow", 1)
        run.advance(20)
    page = open_report(run.path)
    assert page.inner_text("#name") == "<img src=x>"
    assert page.inner_text("#incidents").count(HOSTILE) >= 5
    assert "<i>b</i>\xa0" in page.locator("#overflow .ytick").all_text_contents()
    assert page.locator("#precision .ytick").all_text_contents() == ["<i>b</i>\xa0"]
    assert hover_text(page, "overflow", 5, 0.25).startswith(HOSTILE)
    assert hover_text(page, "precision", 30, 0.5).startswith("<i>b</i>")
    assert f"step 20: {HOSTILE}" in hover_text(page, "line", 20, 0.05)
    assert page.locator("#x, a, img, i").count() == 0
    assert fetched(page) == [page.url]


def test_run_with_no_tensors_and_no_finite_loss(open_report, tmp_path):
    recorder = Recorder(tmp_path / "run", info={"mode": "observe"}, tensors=[], warn=pytest.fail)
    for step in range(5):
        recorder.record(step, {"loss": math.nan}, {}, incident=False)
    recorder.close("finished")
    page = open_report(tmp_path / "run")
    assert [chart for chart in CHARTS if page.is_visible(f"#{chart}")] == ["line"]
    assert page.get_attribute("#verdict", "class") == "warn"
    assert "observing only" in page.inner_text("#about")
    assert "No FP8 tensor" in page.inner_text("#absent")
    assert page.locator("#line .point").count() == 5


def test_live_page_follows_the_run_keeps_the_zoom_and_admits_a_lost_daemon(open_page, tmp_path):
    def shows(selector, text):
        page.locator(selector, has_text=text).wait_for()

    with SyntheticRun(tmp_path / "runs" / "a b") as run:
        run.advance(0)
        with serving(tmp_path / "runs") as daemon:
            page = open_page(f"{daemon.url}runs/a%20b/")
            shows("#absent", "No step has been recorded")
            run.advance(1000)
            shows("#message", "Training normally at step 999")
            drag(page, "line", 500, 600)
            # The zoom is fetched afresh, at a bin a step.
            eventually(lambda: page.evaluate("document.getElementById('overflow').data[0].x.length") < 120)
            zoom = x_range(page, "overflow")
            assert zoom == pytest.approx([500, 600], abs=3)

            run.fault("overflow", 2)
            shows("#status", "Incident")
            shows("#findings", "Step 1,000: overflow in blocks.0.mlp.up")
            assert [x_range(page, chart) for chart in CHARTS] == [zoom] * 4
            assert all("/data.json" in url for url in fetched(page)[1:])
        shows("#connection", "The daemon does not answer")
        assert page.title().startswith("No connection")


def test_page_of_plots(open_page, tmp_path):
    lines = [Line(HOSTILE, range(100), [1.0] * 99 + [math.inf]), Line("b", [], [])]
    plots = [Plot(HOSTILE, lines, x_title="<b>step</b>"), Plot("empty", [])]
    (tmp_path / "plots.html").write_text(plots_page(HOSTILE, plots, [HOSTILE]), encoding="utf-8")
    page = open_page((tmp_path / "plots.html").as_uri())
    for selector in ("h1", "h2", "#notes", ".legendtext"):
        assert page.locator(selector).first.text_content() == HOSTILE
    assert page.locator("#plot-0 .xtitle").text_content() == "<b>step</b>"
    assert page.locator("#plot-0 .scatterlayer .js-line").count() == 1
    assert fetched(page) == [page.url]
