"""Headless Chromium. Import both fixtures, and use `open_page(url)`."""

import contextlib
import os
import shutil

import pytest

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}
HOSTILE = '</script><!--<b id="x">&amp;<a href="x">%{x}$$</a>'
"""A name that HTML, JSON in a script and plotly's labels would each take for markup."""


@pytest.fixture(scope="module")
def chromium():
    missing = pytest.fail if os.environ.get("FP8GUARD_CI") == "1" else pytest.skip
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("needs playwright")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("needs chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def open_page(chromium):
    with pages(chromium) as open_:
        yield open_


@contextlib.contextmanager
def pages(chromium, **device):
    """Its pages list their `requests`. A script error or a breach of the page's policy fails the test."""
    context, errors = chromium.new_context(**(device or {"viewport": {"width": 1400, "height": 1200}})), []
    context.set_default_timeout(180_000)

    def open_(url):
        page = context.new_page()
        page.requests = []
        page.on("request", lambda request: page.requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
        page.goto(url)
        return page

    yield open_
    context.close()
    assert not errors


def x_range(page, chart):
    return page.evaluate("(id) => document.getElementById(id).layout.xaxis.range", chart)


def marks(page):
    """The incidents' marks as drawn: each one's step, and the middle of its circle on the screen."""
    return page.evaluate("""() => {
        const chart = document.getElementById("line");
        const points = [...chart.querySelectorAll(".scatterlayer .trace")]
            .find((group) => group.__data__[0].trace.name === "incidents")?.querySelectorAll(".point") ?? [];
        return [...points].map((point) => {
            const { x, y, width, height } = point.getBoundingClientRect();
            return { step: point.__data__.x, x: x + width / 2, y: y + height / 2, size: width };
        });
    }""")


def point_at(page, chart, step, height=0.5):
    """Screen coordinates of a step in a chart, `height` being a share of the way down."""
    page.locator(f"#{chart}").scroll_into_view_if_needed()
    box = page.locator(f"#{chart} .nsewdrag").first.bounding_box()
    low, high = x_range(page, chart)
    return box["x"] + box["width"] * (step - low) / (high - low), box["y"] + box["height"] * height


def hover_text(page, chart, step, height):
    page.mouse.move(*point_at(page, chart, step, height))
    return page.locator(f"#{chart} .hovertext").first.text_content()


def drag(page, chart, first, last):
    page.mouse.move(*point_at(page, chart, first))
    page.mouse.down()
    page.mouse.move(*point_at(page, chart, last), steps=3)
    page.mouse.up()
