"""Run a training script under the guard, with no edit to it.

It finds Hugging Face's Trainer, Lightning, Accelerate, torchtitan and Megatron. On several ranks, use
`torchrun ... -m fp8guard run [OPTIONS] SCRIPT [ARGS]`.
"""

import argparse
import os
import types
import typing
from typing import Any

from fp8guard.errors import GuardError
from fp8guard.training import launcher
from fp8guard.training.options import Options, descriptions


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS]"
    parser.allow_abbrev = False  # or an argument of the script could be taken for an ambiguous one of ours
    parser.add_argument("-m", dest="as_module", action="store_true", help="run a module, as python -m does")
    about = descriptions()
    for name, how in _flags().items():
        parser.add_argument(f"--{name.replace('_', '-')}", help=about[name].replace("%", "%%"), **how)
    parser.add_argument(
        "--no-replay", dest="replay", action="store_false", help="Never run a training step a second time."
    )
    parser.add_argument("--from-step", type=int, metavar="N", help="Resume from the checkpoint of this step.")
    parser.add_argument("script", metavar="SCRIPT [ARGS]", nargs=argparse.REMAINDER, help="passed to Python")


def _flags() -> dict[str, dict[str, Any]]:
    """Each option of `attach` whose value can be typed, and how argparse reads it."""
    readers: dict[Any, dict[str, Any]] = {
        list[str]: {"type": lambda text: text.split(","), "action": "extend", "metavar": "A,B"},
        bool: {"action": argparse.BooleanOptionalAction},
        int: {"type": int, "metavar": "N"},
        float: {"type": float, "metavar": "N"},
        str: {},
    }
    flags = {}
    for name, kind in typing.get_type_hints(Options).items():
        if typing.get_origin(kind) in (types.UnionType, typing.Union):
            kind = typing.get_args(kind)[0]
        if typing.get_origin(kind) is typing.Literal:
            kind = str
        if kind in readers:
            flags[name] = readers[kind]
    return flags


def run(args: argparse.Namespace) -> int:
    from fp8guard.trainers import settings
    from fp8guard.trainers.launch import process

    script = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not script:
        raise GuardError("Name what to run: fp8guard run [OPTIONS] SCRIPT [ARGS], or -m MODULE [ARGS].")
    if not args.as_module and not os.path.exists(script[0]):
        raise GuardError(
            f"There is no script {script[0]}. Give a Python file with no `python` before it, or -m MODULE. "
            "A launcher goes first, as in: torchrun ... -m fp8guard run SCRIPT"
        )
    options = {name: value for name in _flags() if (value := getattr(args, name)) is not None}
    # The script may change its working directory.
    for name in options.keys() & {"rules", "run_dir", "pace_from"}:
        path = os.path.expanduser(options[name])
        if name != "rules" or os.path.isfile(path):
            options[name] = os.path.abspath(path)
    if args.from_step is not None:
        os.environ[launcher.FROM_STEP] = str(args.from_step)
    process.become(
        ["-m", *script] if args.as_module else script, settings.checked(options), replay=args.replay
    )
