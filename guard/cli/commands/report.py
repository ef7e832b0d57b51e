"""Write a run's page as one HTML file that opens without a server or a network."""

import argparse
import json
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="DIR", type=Path, help="a run directory, finished or live")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="default: DIR/report.html")
    parser.add_argument("--json", action="store_true", help="print the file's path as JSON")


def run(args: argparse.Namespace) -> int:
    from fp8guard.record.search import the_run
    from fp8guard.record.summary import printable
    from fp8guard.report import write_report

    run_dir = the_run(args.run_dir)
    path = args.output or run_dir / "report.html"
    write_report(run_dir, path)
    print(json.dumps({"report": str(path)}) if args.json else printable(f"Report: {path}"))
    return 0
