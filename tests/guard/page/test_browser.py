"""The pages as a reader meets them, in headless Chromium."""

import itertools
import math
import re

import numpy as np
import pytest

from fp8guard.cli.main import main
from fp8guard.record import Recorder
from fp8guard.report import write_report
from fp8guard.report.page import Line, Plot, plots_page
from tests.support import browsers
from tests.support.browsers import HOSTILE, PHONE, drag, hover_text, marks, point_at, x_range
from tests.support.daemons import eventually, serving
from tests.support.runs import FAULTS, SyntheticRun, build_run

chromium, open_page = browsers.chromium, browsers.open_page
CHARTS = ("line", "overflow", "underflow", "precision")
MEGATRON = ("self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2")


@pytest.fixture
def open_report(open_page, tmp_path):
    def open_(run_dir):
        write_report(run_dir, tmp_path / "report.html")
        return open_page((tmp_path / "report.html").as_uri())

    return open_


def fetched(page):
    return [url for url in page.requests if not url.startswith(("data:", "blob:"))]


def ticks(page, chart, axis="y"):
    return [text.strip() for text in page.locator(f"#{chart} .{axis}tick").all_text_contents()]


def layer_signals(page):
    return page.evaluate("[...document.querySelectorAll('[data-signal]')].map((box) => box.dataset.signal)")


def curve(page, selector, name):
    """The points of a chart's line, by step."""
    traces = page.evaluate("(selector) => document.querySelector(selector).data", selector)
    return next(dict(zip(one["x"], one["y"], strict=True)) for one in traces if one.get("name") == name)


def blank_cells(page, chart):
    """For each row of a heatmap, how many of its cells say "not measured"."""
    return [row.count(None) for row in page.evaluate("(id) => document.getElementById(id).data[0].z", chart)]


def assert_apart(drawn):
    pairs = itertools.combinations(drawn, 2)
    assert all(math.hypot(a["x"] - b["x"], a["y"] - b["y"]) >= a["size"] for a, b in pairs)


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

    assert page.input_value("#layer-name") == "blocks.0.mlp.up"
    assert layer_signals(page)[:3] == ["overflow_ratio", "amax", "scale"]  # the incident's own leads
    assert curve(page, "[data-signal=amax] .plot", "input")[60] == 1e6
    assert "skip, rescale" in page.text_content("[data-signal=scale] .plot")
    page.mouse.click(*point_at(page, "underflow", 40, 4.5 / 8), delay=200)
    assert page.input_value("#layer-name") == "blocks.1.attention.qkv"
    assert layer_signals(page)[0] == "underflow_fraction"
    assert "rescale" not in page.text_content("#layer-signals")  # that was another layer's
    page.click("#layer-close")

    page.click("#reset")
    page.click("text=Gradient norm")
    assert page.get_attribute("#log", "aria-pressed") == "true"  # the spike is 100 times the rest
    assert ticks(page, "line") == ["0.5", "1", "2", "5", "10", "20", "50"]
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
    page.click(".incident .chip")
    assert page.input_value("#layer-name") == HOSTILE and layer_signals(page)
    assert page.locator("#x, a:not(#back), img, i").count() == 0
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
            page.click(".incident .chip")  # a live page fetches the layer
            page.locator("[data-signal=amax] .scatterlayer").first.wait_for()
            assert curve(page, "[data-signal=amax] .plot", "input")[1000] == 1e6
            assert all("/data.json" in url for url in fetched(page)[1:])

            run.act("operator", ["checkpoint"], source="operator")
            run.advance(1)
            page.locator("#incident-2", has_text="by hand").wait_for()
            assert re.search(r"overflow in blocks.*To do\s+The values", page.inner_text("#findings"), re.S)

            page.click("#reset")
            # The browser's menu swallows the release of the button.
            page.mouse.move(*point_at(page, "line", 500))
            page.mouse.down(button="right")
            run.advance(1)
            run.close("failed")
            shows("#status", "Dead")
            eventually(lambda: 1002 in curve(page, "#line", "loss"))
        shows("#connection", "The daemon does not answer")
        assert page.title().startswith("No connection")


def test_a_phone_keeps_names_apart_scrolls_on_a_swipe_and_shows_a_zoom(chromium, tmp_path):
    names = [f"module.module.decoder.layers.{block}.{kind}" for block in range(8, 14) for kind in MEGATRON]
    faults = {**FAULTS, 72: ("nan", 0), 84: ("overflow", 14)}
    faults[295] = faults.pop(220)  # still open at the end
    write_report(build_run(tmp_path / "run", layers=names, faults=faults), tmp_path / "report.html")
    with browsers.pages(chromium, **PHONE) as open_page:
        page = open_page((tmp_path / "report.html").as_uri())
        advice = page.locator("#findings dt", has_text="To do").locator("+ dd").bounding_box()
        assert advice["y"] + advice["height"] < PHONE["viewport"]["height"]
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        rows = ticks(page, "underflow")[:-1]
        assert len(set(rows)) == 15 and all(re.fullmatch(r"\d+\D+(qkv|proj|fc1|fc2)", row) for row in rows)
        assert min(tick.bounding_box()["x"] for tick in page.locator("#underflow .ytick").all()) >= 10
        assert len(marks(page)) == 5
        assert_apart(marks(page))
        # Only the layer that went to BF16 has a gap, although each is sampled on one step in six.
        gaps = dict(zip(rows, blank_cells(page, "underflow"), strict=False))
        assert [row for row, cells in gaps.items() if cells] == ["9\u2026linear_proj"]
        assert "not measured" in page.inner_text("#underflow-legend")

        x, y = point_at(page, "overflow", 150)
        scrolled, touch = page.evaluate("scrollY"), page.context.new_cdp_session(page)
        for kind, rise in (("Start", 0), ("Move", 40), ("Move", 80), ("Move", 80), ("End", None)):
            points = [] if rise is None else [{"x": x + rise / 4, "y": y - rise}]
            touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
        eventually(lambda: page.evaluate("scrollY") > scrolled + 30)
        assert x_range(page, "overflow") == [-0.5, 299.5] and not page.is_visible("#layer-panel")

        page.tap("#incident-4 footer button")
        assert x_range(page, "line") == [107.5, 172.5]
        assert 0 <= page.locator("#line").bounding_box()["y"] < 400
        assert page.locator("#layer-name option:checked").inner_text().startswith("9")
        page.touchscreen.tap(*point_at(page, "overflow", 120, 0.5 / 16))
        eventually(lambda: page.input_value("#layer-name") != names[5])


def test_a_thousand_sampled_layers_look_whole_and_lead_with_what_they_have(open_report, tmp_path):
    """As under a recipe with no stored scale, beside a plain module with a signal of its own."""
    tensors = [*((f"layer{index}", "input", "") for index in range(1000)), ("head", "weight", "")]
    recorder = Recorder(tmp_path / "run", info={}, tensors=tensors, warn=pytest.fail)
    for step in range(600):
        turn = np.where(np.arange(1001) // 4 == step % 250, 1 + step / 600, np.nan).astype(np.float32)
        later = np.where(np.arange(1001) == 1000, step, np.nan).astype(np.float32)
        signals = {
            "underflow_fraction": turn / 100,
            "amax": turn,
            "quantization_error": turn / 30,
            "future_signal": later,
        }
        recorder.record(step, {"loss": 2.0}, {**signals, "overflow_fraction": turn * 0}, incident=False)
    recorder.close("finished")
    page = open_report(tmp_path / "run")
    assert blank_cells(page, "underflow") == blank_cells(page, "map") == [0] * 16
    assert page.input_value("#map-signal") == "quantization_error"
    tops = {
        chart: page.locator(f"#{chart}").bounding_box()["y"] for chart in ("overflow", "underflow", "map")
    }
    assert sorted(tops, key=tops.get) == ["underflow", "map", "overflow"]
    assert "1,000 of 1,000" in page.inner_text("#figures")
    page.select_option("#map-signal", "amax")
    assert blank_cells(page, "map") == [0] * 16
    page.select_option("#map-signal", "future_signal")
    page.mouse.click(*point_at(page, "map", 300), delay=200)
    assert (page.input_value("#layer-name"), layer_signals(page)) == ("head", ["future_signal"])


def test_a_replay_says_so_and_marks_every_spike_at_the_logs_own_step(open_page, tmp_path):
    """Like an export from W&B: thousands of points at irregular steps, and then a second run."""
    rng = np.random.default_rng(0)
    steps = 179_520 + np.cumsum(rng.integers(1, 40, 3500) * 2040)
    losses = 2 + rng.normal(0, 0.01, 3500)
    spikes = [100, 900, 926, 967, 1500, 1501, 1502, 1547, 2300, 2900, 2908]
    losses[spikes] += 1.5
    losses[1501] += 0.4
    rows = [*zip(steps, losses, strict=True), *zip(steps[:300], losses[:300], strict=True)]
    (tmp_path / "log.csv").write_text("step,loss\n" + "".join(f"{s},{loss:.4f}\n" for s, loss in rows))
    assert main(["replay", str(tmp_path / "log.csv"), "-o", str(tmp_path / "log.html")]) == 0
    page = open_page((tmp_path / "log.html").as_uri())
    assert page.inner_text("#status") == "Replay" and "finished" not in page.inner_text("#verdict")
    assert "overflow" not in page.inner_text("#verdict") and " overflow," in page.text_content("#idle")
    assert re.search(r"the log lacks the signals of \d+", page.inner_text("#figures"))
    page.mouse.move(marks(page)[0]["x"], marks(page)[0]["y"])
    assert "Would have raised an alert" in page.locator("#line .hovertext").first.text_content()

    firsts = [steps[index] for index in spikes if index - 1 not in spikes]
    assert len(marks(page)) == 10 and [mark["step"] for mark in marks(page)[:9]] == firsts
    assert_apart(marks(page))
    page.click("#incident-5 summary")
    page.click("#incident-5 footer button")
    drawn = curve(page, "#line", "loss")
    assert len(drawn) > 60 and max(drawn, key=drawn.get) == steps[1501]
    page.click("#incident-10 footer button")
    assert page.inner_text("#incident-10 summary b") == f"Step {steps[100]:,}: loss-spike"
    assert all(steps[60] < int(tick.replace(",", "")) < steps[140] for tick in ticks(page, "line", "x"))


def test_the_compare_page_has_a_verdict_figures_and_plots_that_zoom_together(open_page, tmp_path):
    a, b = (
        build_run(tmp_path / name, faults={}, layers=1, step_seconds=s) for name, s in (("a", 1), ("b", 0.5))
    )
    assert main(["compare", str(a), str(b), "-o", str(tmp_path / "compare.html")]) == 0
    page = open_page((tmp_path / "compare.html").as_uri())
    assert (page.inner_text("#status"), page.get_attribute("#verdict", "class")) == ("Identical", "good")
    assert "Tokens/s\n+100.0%" in page.inner_text("#figures") and "final loss" in page.inner_text("#table")
    drag(page, "plot-0", 100, 200)
    eventually(lambda: x_range(page, "plot-1") == pytest.approx([100, 200], abs=3))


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
