"""Print versions, FP8 support and NVML, and say what will not work on this machine."""

import argparse
import dataclasses
import json

from fp8guard.errors import GuardError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Libraries load in child processes, so a crash or a hang becomes a finding, and the exit code is "
        "always 0. The JSON has `versions` and `checks`. Each check has `name`, `detail`, `consequence` "
        "and a `status` of `ok`, `absent`, `warning` or `broken`."
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=120.0,
        metavar="SECONDS",
        help="how long the libraries may take to load (default: %(default)g)",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(args: argparse.Namespace) -> int:
    from fp8guard.cli.terminal import paragraph
    from fp8guard.doctor import examine

    if not args.timeout > 0:
        raise GuardError(f"--timeout must be a positive number of seconds, not {args.timeout:g}")
    checkup = examine(args.timeout)
    if args.json:
        print(json.dumps(dataclasses.asdict(checkup)))
        return 0
    print("Versions")
    for name, version in checkup.versions.items():
        print(paragraph(f"  {name:<19} ", version))
    print("\nChecks")
    for check in checkup.checks:
        print(paragraph(f"  {check.name:<19} {check.status:<9}", " ".join(check.detail.split())))
    limits = [check.consequence for check in checkup.checks if check.consequence]
    print("\nWhat will not work" if limits else "\nNo problem was found.")
    for limit in limits:
        print(paragraph("  - ", limit))
    return 0
