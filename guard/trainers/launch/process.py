"""Hand the options to the script's process, and take them up there."""

import json
import os
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from fp8guard.trainers.launch import entry_points
from fp8guard.trainers.launch.session import Session

_VARIABLE = "FP8GUARD_RUN"
_session: Session | None = None


def become(arguments: Sequence[str], options: Mapping[str, Any], *, replay: bool) -> NoReturn:
    """Replace this process with `python ARGUMENTS`."""
    settings = {
        "options": dict(options),
        "replay": replay,
        "script_pid": os.getpid(),
        "marker": os.path.join(tempfile.gettempdir(), f"fp8guard-{uuid.uuid4().hex}"),
    }
    path = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, _VARIABLE: json.dumps(settings), "PYTHONPATH": os.pathsep.join(path)}
    os.execve(sys.executable, [sys.executable, *_python_flags(), *arguments], environment)


def _python_flags() -> list[str]:
    """Those that this Python was given, such as torchrun's -u, less those that would hide `sitecustomize`."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    unbuffered = ["-u"] if getattr(sys.stdout, "write_through", False) else []
    return [flag for flag in flags if flag not in ("-E", "-I", "-S")] + unbuffered


def begin() -> None:
    """Called as Python starts."""
    global _session
    if _session is None and (settings := os.environ.get(_VARIABLE)):
        _session = Session(**json.loads(settings))
        entry_points.follow(_session)


def session() -> Session | None:
    return _session
