"""Try rules on a recorded run or a training log, and list what would have fired.

LOG is a run directory, a trainer_state.json, TensorBoard events, CSV, JSON, JSON Lines or console output.
Its format is recognised from its content.
"""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from fp8guard.errors import GuardError

if TYPE_CHECKING:
    from fp8guard.logs import Log
    from fp8guard.replay import Event, Replay

_BURST_GAP = 20  # points between firings that still share a line


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The exit code is 0 whatever fired, and 2 if the log or the rules cannot be read. The JSON has "
        "`points`, `format`, `columns`, `restarts`, `notes`, `idle_rules` (those that lack a signal) and "
        "`events`. Each event has `index`, `step`, `rule`, `action`, `layers`, `reason` and `trial`."
    )
    parser.add_argument("log", metavar="LOG", help="a file or a directory; - is standard input")
    parser.add_argument("--rules", metavar="FILE", help="a rules file or a pack (default: the default pack)")
    parser.add_argument("--loss-column", metavar="NAME", help="the series that is the training loss")
    parser.add_argument("-o", "--report", metavar="FILE", type=Path, help="also write the HTML report")
    parser.add_argument("--json", action="store_true", help="print every event as JSON")


def run(args: argparse.Namespace) -> int:
    from fp8guard.logs import open_log, refuse_to_overwrite
    from fp8guard.record.summary import printable
    from fp8guard.replay import replay, replay_with_report
    from fp8guard.rules import load_rules
    from fp8guard.rules.catalog import TENSOR_SIGNALS

    rules = load_rules(args.rules)
    if args.report:
        refuse_to_overwrite(args.report, [args.log, *rules.paths])
    signals = rules.signals - TENSOR_SIGNALS.keys()
    with open_log(args.log, loss_column=args.loss_column, signals=signals) as log:
        if args.report:
            name = Path(os.path.abspath(args.log)).name or "log"
            result = replay_with_report(log, rules, name=name, report=args.report)
        else:
            result = replay(log, rules)
    if not result.points and not log.tensors:
        raise GuardError(f"{args.log} has no training loss to replay.")
    if args.json:
        about = {"format": log.format, "columns": log.columns, "restarts": result.restarts}
        events = [event.to_json() for event in result.events]
        remarks = {"idle_rules": result.idle_rules, "notes": result.notes}
        print(json.dumps({"points": result.points, "events": events, **about, **remarks}))
    else:
        for line in _lines(log, result):
            print(printable(line))
        if args.report:
            print(f"Wrote {args.report}")
    return 0


def _bursts(result: Replay) -> list[list[Event]]:
    bursts: list[list[Event]] = []
    latest: dict[tuple[str, str], list[Event]] = {}
    for event in result.events:
        burst = latest.get((event.rule, event.action))
        if burst is None or event.position - burst[-1].position > _BURST_GAP or event.step < burst[-1].step:
            bursts.append(burst := [])
            latest[event.rule, event.action] = burst
        burst.append(event)
    return bursts


def _lines(log: Log, result: Replay) -> Iterator[str]:
    from fp8guard.incidents.incident import name_layers

    runs = f" in {len(result.restarts) + 1} runs" if result.restarts else ""
    yield f"Read {result.points:,} points{runs} ({log.format})."
    yield "Signals: " + ", ".join(s if s == name else f"{s} from {name!r}" for s, name in log.columns.items())
    for burst in _bursts(result):
        first, last = burst[0], burst[-1]
        steps = f"step {first.step}" if first.step == last.step else f"steps {first.step}-{last.step}"
        where = f" in {name_layers(first.layers)}" if first.layers else ""
        times = f" x{len(burst)}" if len(burst) > 1 else ""
        deed = f"would {first.deed}" if first.trial else first.action
        yield f"  {steps} [{first.rule}] {first.reason}{where} -> {deed}{times}"
    counts = ", ".join(f"{action} x{count}" for action, count in result.action_counts().items())
    yield f"Would have fired: {counts}." if counts else "No rule would have fired."
    if any(event.trial for event in result.events):
        yield "A live run keeps such a rollback only if the older weights do better. A log cannot tell."
    if result.idle_rules:
        yield f"Not tried, for want of their signals: {name_layers(result.idle_rules, 4)}."
    yield from (f"Note: {note}" for note in result.notes)
