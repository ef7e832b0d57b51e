"""Train in FP8 through injected faults, a collapse and a stall, with the guard and without.

Uses the compiled Transformer Engine and the GPU if they are there, and otherwise the reference kernels.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import itertools
import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from fp8guard.daemon.settings import DEFAULT_PORT
from fp8guard.errors import GuardError

if TYPE_CHECKING:
    from fp8guard.demo.show import DemoResult

_STORIES = {
    "activation-poison": "one evaluation batch, a million times too large, poisons the FP8 scales",
    "outlier-channel": "a lasting outlier channel makes two layers' other inputs round to zero",
    "weight-flip": "an exponent bit of one weight flips",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--run-dir",
        type=Path,
        metavar="DIR",
        help="for the guarded run (default: a new runs/demo, demo-2, ...)",
    )
    parser.add_argument("--serve", action="store_true", help="serve the live page and metrics until Ctrl-C")
    parser.add_argument(
        "--port",
        type=int,
        default=DEFAULT_PORT,
        help="for --serve (default: %(default)s; 0 picks a free one)",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    _require_packages()
    run_dir = args.run_dir or _new_directory()
    if not args.serve:
        _show(run_dir, args.json)
        return 0
    from fp8guard.daemon import process

    run_dir.mkdir(parents=True, exist_ok=True)
    daemon = process.start(run_dir, args.port, warn=lambda text: print(f"fp8guard: {text}", file=sys.stderr))
    if daemon.url is None:
        raise GuardError("the demo cannot serve. Choose another port with --port, or leave out --serve.")
    with contextlib.closing(daemon):
        print(f"Watch it live at {daemon.url}", file=sys.stderr)
        _show(run_dir, args.json)
        sys.stdout.flush()
        print(f"Still serving at {daemon.url}. Press Ctrl-C to end.", file=sys.stderr)
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                time.sleep(60)
    return 0


def _show(run_dir: Path, as_json: bool) -> None:
    from fp8guard import demo
    from fp8guard.record.jsonfiles import jsonable
    from fp8guard.report import write_report

    with contextlib.redirect_stdout(sys.stderr):  # stdout carries the result alone
        kernels = demo.prepare()
        import torch

        from fp8guard.demo import show

        torch.set_num_threads(1)  # matrices this small only lose time to more
        print(f"Training a small transformer in FP8 for {show.STEPS} steps, twice, on the {kernels}.")
        print("These faults are injected, and the guard is told nothing about them:")
        for fault in show.FAULTS:
            print(f"  step {fault.step:>3}: {_STORIES[fault.name]}")
        result = show.compare(run_dir)
        print("Now nothing is injected: a run diverges as its warm-up climbs to too high a rate.")
        collapse = show.compare_collapse(run_dir / "collapse")
        print("And the commonest failure on a GPU: attention logits run away, and learning stalls.")
        stall = show.compare_stall(run_dir / "stall")
    page, collapse_page, stall_page = (run_dir / name / "report.html" for name in ("", "collapse", "stall"))
    for each in (page, collapse_page, stall_page):
        write_report(each.parent, each)
    if as_json:
        report = {
            "run_dir": str(run_dir),
            "report": str(page),
            "kernels": kernels,
            "steps": show.STEPS,
            "injected_faults": [{"name": fault.name, **dataclasses.asdict(fault)} for fault in show.FAULTS],
            **_as_json(result),
            "collapse": {"report": str(collapse_page), **_as_json(collapse)},
            "stall": {"report": str(stall_page), **_as_json(stall)},
        }
        print(json.dumps(jsonable(report), indent=2, allow_nan=False))
        return
    _print(f"after {len(show.FAULTS)} injected faults", result)
    _print("of the run that diverges by itself", collapse)
    _print("of the run whose attention logits run away", stall)
    print(f"\nRun directory: {run_dir}")
    print(f"Report of the collapse: {collapse_page}")
    print(f"Report of the stall: {stall_page}")
    print(f"Report: {page}")


def _as_json(result: "DemoResult") -> dict[str, object]:
    keys = ("first_step", "rule", "layers", "actions", "summary")
    return {
        "validation_loss": {"guarded": result.guarded_loss, "unguarded": result.unguarded_loss},
        "bf16_layers": result.bf16_layers,
        "incidents": [{key: getattr(incident, key) for key in keys} for incident in result.incidents],
    }


def _print(what: str, result: "DemoResult") -> None:
    from fp8guard.cli.terminal import paragraph
    from fp8guard.incidents.explanation import explain

    print(f"\nValidation loss {what}")
    print(f"  guarded    {result.guarded_loss:.3f}  (layers left in BF16: {len(result.bf16_layers)})")
    print(f"  unguarded  {result.unguarded_loss:.3f}  (clips gradients and skips non-finite steps)")
    print("Incidents")
    for incident in result.incidents:
        print(paragraph("  - ", explain(incident).summary))


def _require_packages() -> None:
    missing = [name for name in ("torch", "transformer_engine", "tqdm") if not importlib.util.find_spec(name)]
    if missing == ["tqdm"]:
        raise GuardError("the demo needs tqdm for its progress bar. Run: pip install tqdm")
    if missing:
        raise GuardError(
            f"the demo needs {', '.join(missing)}. Run: pip install 'fp8guard[demo]'\n"
            "That extra brings only Transformer Engine's Python wheel, so keep it out of a GPU training "
            "environment. There, run: pip install 'fp8guard[te]' tqdm"
        )


def _new_directory() -> Path:
    names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
    return next(path for name in names if not (path := Path("runs", name)).exists())
