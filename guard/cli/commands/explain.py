"""Tell each incident of a run: the first signal, what was done, the cause, and what to change."""

import argparse
import json
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The JSON has `run`, `status`, `title`, `message`, `problems`, `incidents` and "
        "`earlier_incidents`. Each incident has the printed lines under `explanation`, beside its `rule`, "
        "`reason`, `layers`, `origin`, `actions`, `cause`, `outcome` and other facts. Its `steps_lost` and "
        "`tokens_lost` count rollbacks only."
    )
    parser.add_argument("run_dir", metavar="DIR", type=Path, help="a run directory, finished or live")
    parser.add_argument("--json", action="store_true", help="print the incidents as JSON")


def run(args: argparse.Namespace) -> int:
    from fp8guard.cli.terminal import paragraph
    from fp8guard.incidents.explanation import explain, explain_run
    from fp8guard.incidents.explanation.banner import verdict
    from fp8guard.incidents.reader import RunReader
    from fp8guard.record.search import the_run
    from fp8guard.record.summary import printable

    reader = RunReader(the_run(args.run_dir))
    health, explanations = reader.health(worst_layers=1), explain_run(reader)
    overall = verdict(health, [one.incident for one in explanations], [])
    earlier = reader.earlier_incidents() or []
    if args.json:
        report = {"run": health.run, "status": health.status, "message": overall["message"]}
        report["problems"] = [*(concern.text for concern in health.concerns), *health.problems]
        report |= {"title": health.title, "earlier_incidents": [explain(one).to_json() for one in earlier]}
        print(json.dumps({**report, "incidents": [one.to_json() for one in explanations]}))
        return 0
    print(printable(f"{health.run}: {health.title.upper()}. {overall['message']}"))
    for label, text in overall["notes"]:
        print(paragraph(f"  {label:<10}", text))
    for number, explanation in enumerate(explanations, 1):
        print(f"\n{number}. {printable(explanation.title)}")
        for label, text in explanation.lines.items():
            print(paragraph(f"  {label:<10}", text))
    if earlier:
        print("\nFrom before this run began, in the same directory:")
        print("\n".join(f"  {printable(explain(one).title)}" for one in earlier))
    return 0
