"""Say whether a run is healthy, which layers are worst and what the guard did.

For a folder of runs, print one line for each, those in trouble first.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

from fp8guard.errors import GuardError

_PATIENCE_SECONDS = 10.0


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="DIR", type=Path, help="a run directory, or a folder of them")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def run(args: argparse.Namespace) -> int:
    from fp8guard.incidents.explanation import explain_run
    from fp8guard.incidents.explanation.status import summary_lines
    from fp8guard.incidents.health import troubled_first
    from fp8guard.incidents.reader import RunReader
    from fp8guard.record.search import Search
    from fp8guard.record.summary import printable

    runs = Search(args.run_dir).runs()
    if not runs or args.run_dir in runs.values():
        reader = RunReader(args.run_dir)
        health = reader.health()
        if args.json:
            print(json.dumps(health.to_json()))
            return 0
        print("\n".join(summary_lines(health, explain_run(reader, health=health))))
        if not (runs := {place: path for place, path in runs.items() if path != args.run_dir}):
            return 0
        print("\nOther runs in its directory:")
    found = _summaries(dict(sorted(runs.items(), key=lambda run: run[1])), 5 if args.json else 0)
    if args.json:
        print(json.dumps({"runs": found}))
    else:
        width = max(len(printable(one["run"])) for one in found)
        titles = [one.get("title", one["status"]).upper() for one in found]
        for one, title in sorted(zip(found, titles, strict=True), key=lambda pair: troubled_first(pair[0])):
            name = printable(one["run"])
            print(printable(f"{name:<{width}}  {title:<{max(map(len, titles))}}  {one['message']}"))
    return 0


def _summaries(runs: dict[str, Path], worst_layers: int) -> list[dict[str, Any]]:
    from fp8guard.incidents.reader import RunReader
    from fp8guard.record.names import distinct_names
    from fp8guard.record.search import no_answer
    from fp8guard.record.worker import Worker, run_all

    found = {name: {"run": name, "status": "unreadable", "message": no_answer(runs[name])} for name in runs}
    named: dict[str, tuple[str, float]] = {}

    def read(name: str) -> None:
        try:
            reader = RunReader(runs[name], place=name)
            found[name], named[name] = reader.health(worst_layers).to_json(), (reader.name, reader.created)
        except Exception as error:
            found[name]["message"] = str(error) if isinstance(error, GuardError | OSError) else repr(error)

    run_all([Worker(partial(read, name), "fp8guard-status") for name in runs], _PATIENCE_SECONDS)
    names = distinct_names(dict(named))
    return [{**one, "run": names.get(place, place), "place": place} for place, one in found.items()]
