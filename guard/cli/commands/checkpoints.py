"""List a run's checkpoints, the trainer's and the guard's, each with its verdict."""

import argparse
import datetime
import json
import time
from pathlib import Path

from fp8guard.record import directory
from fp8guard.record.checkpoints import CheckpointRecord
from fp8guard.record.search import the_run
from fp8guard.record.summary import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each entry of the JSON has `step`, `verdict`, `reason`, `writer`, `path`, `time`, `complete` and "
        "`newest_good`."
    )
    parser.add_argument("run_dir", metavar="DIR", type=Path, help="a run directory")
    parser.add_argument("--json", action="store_true", help="print a list of objects, oldest first")


def run(args: argparse.Namespace) -> int:
    directory.read_manifest(run_dir := the_run(args.run_dir))
    record = CheckpointRecord.read(run_dir)
    record.add_unrecorded()
    good, listed = record.newest_good(), record.listed()
    if args.json:
        fields = ("step", "verdict", "reason", "writer", "path", "time", "complete")
        rows = [
            {name: getattr(each, name) for name in fields} | {"newest_good": each is good} for each in listed
        ]
        print(json.dumps(rows, indent=1))
        return 0
    for each in listed:
        reason = each.reason if each.complete else "its save has not finished"
        print(printable(f"step {each.step:<8} {each.verdict:<8} {each.writer:<12} {each.path}  ({reason})"))
    if good is not None:
        age = datetime.timedelta(seconds=max(round(time.time() - good.time), 0))
        print(f"The newest good one is of step {good.step}, saved {age} ago.")
    else:
        print("None is good yet." if listed else "The run has no checkpoint.")
    return 0
