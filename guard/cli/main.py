"""Parse the command line and turn errors into one message and an exit code."""

import argparse
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence

import fp8guard
from fp8guard.cli import commands


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fp8guard", description=fp8guard.__doc__)
    parser.add_argument("--version", action="version", version=f"fp8guard {fp8guard.__version__}")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        about = module.__doc__ or ""
        command = choices.add_parser(found.name, help=about.partition("\n")[0], description=about)
        module.configure(command)
        command.set_defaults(handler=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a user's name for a rule need not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    args = build_parser().parse_args(argv)
    from fp8guard.rules import RuleError

    try:
        return int(args.handler(args))
    except BrokenPipeError:  # `| head` has seen enough; keep the flush at exit quiet too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (fp8guard.GuardError, RuleError, OSError) as error:
        from fp8guard.record.summary import printable

        print("fp8guard:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
