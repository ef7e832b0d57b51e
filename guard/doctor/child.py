"""Run probes in a child process, and turn its crash or hang into an answer."""

import contextlib
import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# The parent's sys.path, or a torch.py in the working directory would be examined in torch's place.
_PROGRAM = """
import sys
sys.path[:] = sys.argv[3:]
from fp8guard.doctor.probes import answer
answer(sys.argv[2].split(), sys.argv[1])
"""


def ask(names: Sequence[str], timeout: float) -> dict[str, dict[str, Any]]:
    """Each probe's answer, or {"error": why}. Probes after one that brought the child down get no entry."""
    with tempfile.TemporaryDirectory() as folder:
        # Files rather than pipes, which a grandchild could hold open.
        answers, output = Path(folder, "answers"), Path(folder, "output")
        answers.touch()
        with output.open("wb") as log:
            command = [sys.executable, "-c", _PROGRAM, str(answers), " ".join(names), *sys.path]
            ending = _wait(
                subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log), timeout
            )
        results = [json.loads(line) for line in answers.read_text(encoding="utf-8").split("\n")[:-1]]
        last_words = output.read_text(encoding="utf-8", errors="replace").strip().splitlines()[-1:]
    return dict(zip(names, [*results, {"error": ": ".join([ending, *last_words])}], strict=False))


def _wait(child: "subprocess.Popen[bytes]", timeout: float) -> str:
    try:
        code = child.wait(timeout)
    except subprocess.TimeoutExpired:
        return f"no answer within {timeout:g} s (--timeout allows more)"
    finally:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process stuck in a driver cannot be killed
            child.wait(2)
    return f"it crashed Python ({signal.strsignal(-code) if code < 0 else f'exit code {code}'})"
