"""Say whether a run is healthy, which layers are worst and what the guard did.

For a folder of runs, print one line for each.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from fp8guard.errors import GuardError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="DIR", type=Path, help="a run directory, or a folder of them")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def run(args: argparse.Namespace) -> int:
    from fp8guard.record import RunReader, is_run
    from fp8guard.record.directory import find_runs
    from fp8guard.record.summary import printable, summary_lines

    if is_run(args.run_dir) or not (runs := find_runs(args.run_dir)):
        health = RunReader(args.run_dir).health()
        print(json.dumps(health.to_json()) if args.json else "\n".join(summary_lines(health)))
        return 0
    found: list[dict[str, Any]] = []
    for name, path in runs.items():
        try:
            found.append({**RunReader(path).health(5 if args.json else 0).to_json(), "run": name})
        except (GuardError, OSError) as error:
            found.append({"run": name, "status": "unreadable", "message": str(error)})
    if args.json:
        print(json.dumps({"runs": found}))
    else:
        width = max(map(len, runs))
        for one in found:
            print(printable(f"{one['run']:<{width}}  {one['status'].upper():<10}  {one['message']}"))
    return 0
