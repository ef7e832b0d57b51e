"""What the page costs for a small run and for 1,000 layers over a million steps. Both are simulated.

    python benchmarks/report.py [--keep DIR]

Run signals are recorded at every step. Tensor signals are recorded around incidents and at 2,000 other
steps: the record's tensor tiers are bounded, and that fills them. Needs playwright, and chromium on PATH.
"""

import argparse
import gzip
import json
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from fp8guard.record import Recorder, RunReader
from fp8guard.report import write_report
from fp8guard.report.run import page_data

RUNS = {"small": (8, 1000, 3), "large": (1000, 1_000_000, 100)}  # layers, steps, incidents
SIGNALS = ("amax", "scale", "overflow_ratio", "range_bits", "underflow_fraction", "overflow_fraction")
FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


def simulate(path, layers, steps, incidents):
    rng = np.random.default_rng(0)
    names = [f"decoder.layers.{index // 4}.linear_{index % 4}" for index in range(layers)]
    tensors = [(name, kind, "") for name in names for kind in ("input", "weight", "grad_output")]
    lead = Recorder(path, info={"mode": "enforce"}, tensors=[], warn=print)
    stage = Recorder(path, info={}, tensors=tensors, rank=1, lead=False, warn=print)
    lead.update(layers=names, bf16_layers=[])
    faults = dict(
        zip(rng.choice(steps - 100, incidents).tolist(), rng.choice(layers, incidents), strict=True)
    )
    detailed = {*range(0, steps, max(1, steps // 2000)), *(at + d for at in faults for d in range(-8, 9))}
    losses = (2 + 30 / np.sqrt(100 + np.arange(steps)) + rng.normal(0, 0.02, steps)).tolist()
    for step, loss in enumerate(losses):
        faulty = step in faults
        if step in detailed:
            signals = dict.fromkeys(SIGNALS, rng.random(len(tensors), np.float32) / 50)
            if faulty:
                signals["overflow_ratio"] = np.where(np.arange(len(tensors)) == 3 * faults[step], 3e5, 0.5)
                lead.event(
                    step, "overflow", "skip", [names[faults[step]]], reason="overflow_ratio 3e+05 > 16"
                )
            stage.record(step, {}, signals, incident=faulty)
            if step % 8 == 0:
                stage.flush()
        run = {"loss": loss + 5 * faulty, "grad_norm": loss / 4, "lr": 3e-4, "tokens_per_second": 8e3 * loss}
        lead.record(step, {**run, "tokens": 4096, "step_seconds": 0.5}, {}, incident=faulty)
        if step % 20_000 == 0:
            lead.flush()
    stage.close("finished")
    lead.close("finished")


def cpu_seconds(call):
    began = time.process_time()
    call()
    return time.process_time() - began


def measure(path, browser):
    reader, file = RunReader(path), path / "report.html"
    figures = {"write the report, CPU s": cpu_seconds(lambda: write_report(path, file))}
    figures["report, MB"] = file.stat().st_size / 1e6
    body = json.dumps(page_data(reader)).encode()
    figures["live refresh, CPU s"] = cpu_seconds(lambda: json.dumps(page_data(reader)))
    figures["live refresh with gzip, kB"] = len(gzip.compress(body)) / 1e3
    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def browser_seconds():
        page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        metrics = session.send("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    page.goto(file.resolve().as_uri(), timeout=0)
    page.wait_for_selector("#overflow image", state="attached")
    figures["open in Chromium, CPU s"] = opened = browser_seconds()
    page.evaluate("document.querySelector('#incidents button').click()")
    figures["zoom to an incident, CPU s"] = browser_seconds() - opened
    page.close()
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs here, and use them again")
    keep, results = parser.parse_args().keep, []
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        import plotly.offline  # noqa: F401  (or the first run alone would pay for it)

        for name, size in RUNS.items():
            if not (path := Path(keep or scratch, name)).exists():
                simulate(path, *size)
            results.append(measure(path, browser))
    small, large = results
    print(
        f"{'layers x steps':<28}",
        *(f"{f'{n:,} x {steps:,}':>18}" for n, steps, _ in RUNS.values()),
        "  ratio",
    )
    for name in small:
        print(f"{name:<28} {small[name]:>18.2f} {large[name]:>18.2f} {large[name] / small[name]:>7.1f}")


if __name__ == "__main__":
    main()
