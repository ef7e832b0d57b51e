"""Command a live run: arm, disarm, rescale, switch precision, roll back, checkpoint, stop and more.

The trainer applies the command between two steps, on every rank, and writes it in the journal. The exit
code is 0 if it was applied, 1 if it was refused or is still queued, and 2 if no trainer is listening.
"""

import argparse
import json
from pathlib import Path

from fp8guard.errors import GuardError
from fp8guard.rules.catalog import ACTION_SPECS, COMMANDS
from fp8guard.rules.verdict import RECIPES

_AIMED = tuple(name for name, spec in ACTION_SPECS.items() if spec.takes_layers)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "commands:\n" + "\n".join(f"  {name:<16}{text}" for name, text in COMMANDS.items())
    parser.add_argument("run_dir", metavar="DIR", help="the run directory, or a folder that holds one")
    parser.add_argument("command", metavar="COMMAND", choices=COMMANDS, help="one of the commands below")
    parser.add_argument("layers", metavar="LAYER", nargs="*", help="a layer's name, or a pattern: '*.mlp.*'")
    parser.add_argument(
        "--timeout", type=float, default=60.0, metavar="SECONDS", help="how long to wait (default: 60)"
    )
    parser.add_argument("--steps", type=int, default=0, metavar="N", help="for expect-change: within N steps")
    parser.add_argument("--reason", default="", metavar="TEXT", help="for expect-change: for the journal")
    parser.add_argument(
        "--to", type=str.lower, choices=RECIPES, help="for recipe: which one (default: safer)"
    )
    parser.add_argument(
        "--budget", type=float, metavar="SHARE", help="for audit: of the FLOPs, from 0 to 1 (default: 0.15)"
    )
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="for audit: write the plan's files")
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")


def run(args: argparse.Namespace) -> int:
    from fp8guard.auditing.recorded import recorded_plan
    from fp8guard.cli.control import send
    from fp8guard.incidents.reader import RunReader
    from fp8guard.record.inbox import AUDIT_BUDGET
    from fp8guard.record.search import the_run
    from fp8guard.record.summary import printable

    if args.layers and args.command not in _AIMED:
        raise GuardError(f"{args.command} acts on the whole run. Only {', '.join(_AIMED)} take layers.")
    if not args.timeout >= 0:
        raise GuardError(f"--timeout must be 0 or more seconds, not {args.timeout}.")
    if (args.steps or args.reason) and args.command != "expect-change":
        raise GuardError(f"{args.command} takes neither --steps nor --reason. Only expect-change does.")
    if args.to and args.command != "recipe":
        raise GuardError(f"{args.command} does not take --to. Only recipe does.")
    if args.steps < 0:
        raise GuardError(f"--steps must be 0 or more, not {args.steps}.")
    if (args.budget is not None or args.output) and args.command != "audit":
        raise GuardError(f"{args.command} takes neither --budget nor --output. Only audit does.")
    if not 0 <= (budget := AUDIT_BUDGET if args.budget is None else args.budget) <= 1:
        raise GuardError(f"--budget must be a share of the FLOPs from 0 to 1, such as 0.15, not {budget:g}.")
    reader = RunReader(the_run(args.run_dir))
    options = {"steps": args.steps, "reason": args.reason, "to": args.to or "safer", "budget": budget}
    reply = send(reader, args.command, args.layers, args.timeout, **options)
    audited = args.command == "audit" and reply.outcome == "applied"
    plan = recorded_plan(reader, reply.step, budget) if audited else None
    if args.json:
        found = {"plan": plan.to_dict()} if plan else {}
        print(json.dumps({"command": args.command, "layers": args.layers, **vars(reply), **found}))
    elif plan:
        print(f"audit at step {reply.step}: {plan}")
    else:
        at = "" if reply.step is None else f" at step {reply.step}"
        print(printable(f"{args.command} {reply.outcome}{at}: {reply.message}".removesuffix(": ")))
    if plan and args.output:
        plan.save(args.output)
    return 0 if reply.outcome == "applied" else 1
