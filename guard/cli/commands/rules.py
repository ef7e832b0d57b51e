"""Check, test and print rule files.

Wherever a FILE is asked for, the name of a pack will do. `check` and `test` exit with 1 if they fail.
"""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable

    from fp8guard.rules.testing import CaseResult, Firing

_MOST_SHOWN = 20


def configure(parser: argparse.ArgumentParser) -> None:
    choices = parser.add_subparsers(required=True, metavar="ACTION")

    def add(name: str, handler: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        command = choices.add_parser(name, help=handler.__doc__, description=handler.__doc__)
        command.add_argument("--json", action="store_true", help="print JSON")
        command.set_defaults(rules_handler=handler)
        return command

    check = add("check", _check)
    check.add_argument("files", nargs="+", metavar="FILE", help="a rule file or pack")
    check.add_argument("--strict", action="store_true", help="fail on warnings too")
    check.add_argument("--run-dir", metavar="DIR", help="also try the layer patterns on this run's layers")
    add("test", _test).add_argument(
        "files", nargs="+", metavar="FILE", help="a test file, or rules with a NAME.test.yaml beside them"
    )
    add("show", _show).add_argument("file", nargs="?", metavar="FILE", help="by default, the default pack")
    add("packs", _packs)
    add("schema", _schema)


def run(args: argparse.Namespace) -> int:
    return int(args.rules_handler(args))


def _print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _check(args: argparse.Namespace) -> int:
    """Report every mistake in rule files."""
    from fp8guard.rules import RuleError, load_rules
    from fp8guard.rules.problems import Problem

    tensors = None
    if args.run_dir:
        from fp8guard.incidents.reader import RunReader

        tensors = RunReader(args.run_dir).tensors()
    reports = []
    for file in args.files:
        try:
            rules = load_rules(file)
        except RuleError as error:
            errors, warnings, count = list(error.problems), [], None
        else:
            errors, warnings, count = [], list(rules.warnings), len(rules.rules)
            if tensors is not None:
                warnings += [Problem(message, file) for message in rules.idle_patterns(tensors)]
        ok = not errors and not (args.strict and warnings)
        found = {"errors": [asdict(p) for p in errors], "warnings": [asdict(p) for p in warnings]}
        reports.append({"file": file, "ok": ok, "rules": count, **found})
        if not args.json:
            for line in (*map(str, errors), *(f"warning: {warning}" for warning in warnings)):
                print(line)
            summary = _count(len(errors), "error") if count is None else _count(count, "rule")
            warned = f", {_count(len(warnings), 'warning')}" if warnings else ""
            print(f"{file}: {'ok' if ok else 'FAILED'}, {summary}{warned}")
    passed = all(report["ok"] for report in reports)
    if args.json:
        _print_json({"ok": passed, "files": reports})
    return int(not passed)


def _test(args: argparse.Namespace) -> int:
    """Run rule tests."""
    from fp8guard.rules.testing import load_cases, run_case

    outcomes = [run_case(case) for file in args.files for case in load_cases(file)]
    failed = [outcome for outcome in outcomes if not outcome.passed]
    if args.json:
        _print_json({"ok": not failed, "tests": [_outcome_data(outcome) for outcome in outcomes]})
    else:
        for outcome in failed:
            print(f"FAILED {outcome.case.name} ({outcome.case.place})")
            _print_firings("expected", outcome.case.expected, outcome.missing, "-")
            _print_firings("got", outcome.got, outcome.unexpected, "+")
            for note in outcome.notes:
                print(f"  note: {note}")
        print(f"{len(outcomes) - len(failed)} passed, {len(failed)} failed")
    return int(bool(failed))


def _outcome_data(outcome: CaseResult) -> dict[str, Any]:
    case = outcome.case
    lists = {
        "expected": case.expected,
        "got": outcome.got,
        "missing": outcome.missing,
        "unexpected": outcome.unexpected,
    }
    firings = {key: [asdict(firing) for firing in found] for key, found in lists.items()}
    return {"name": case.name, "place": case.place, "ok": outcome.passed, **firings, "notes": outcome.notes}


def _print_firings(title: str, firings: tuple[Firing, ...], wrong: tuple[Firing, ...], sign: str) -> None:
    print(f"  {title}:{'' if firings else ' nothing'}")
    marked = set(wrong)
    shown = sorted(firings, key=lambda firing: firing not in marked)[:_MOST_SHOWN]
    for firing in sorted(shown, key=lambda firing: firing.step):
        layers = f" on {', '.join(firing.layers)}" if firing.layers else ""
        reason = f"  [{firing.reason}]" if firing.reason else ""
        line = f"step {firing.step}: {firing.rule} -> {', '.join(firing.actions)}{layers}{reason}"
        print(f"  {sign if firing in marked else ' '} {line}")
    if len(firings) > len(shown):
        print(f"    and {len(firings) - len(shown)} more")


def _show(args: argparse.Namespace) -> int:
    """Print the rules in effect, with `extends` resolved."""
    from fp8guard.rules import load_rules

    rules = load_rules(args.file)
    if args.json:
        _print_json(rules.to_data())
    else:
        print(f"# digest {rules.digest}\n{rules.dump()}", end="")
    return 0


def _packs(args: argparse.Namespace) -> int:
    """List the built-in packs and their files."""
    from fp8guard.rules.sources import PACKS, pack_names

    paths = {name: str(PACKS / f"{name}.yaml") for name in pack_names()}
    if args.json:
        _print_json(paths)
    else:
        for name, path in paths.items():
            print(f"{name:20}{path}")
    return 0


def _schema(args: argparse.Namespace) -> int:
    """Print the JSON Schema of a rule file, for editors."""
    from fp8guard.rules.schema import json_schema

    _print_json(json_schema())
    return 0
