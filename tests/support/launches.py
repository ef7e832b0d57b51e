"""Start `fp8guard run`, or another command, in a real process."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
RUN = (sys.executable, "-m", "fp8guard", "run")


def environment(*folders):
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    path = os.pathsep.join([*map(str, folders), *map(os.path.abspath, inherited), str(ROOT)])
    return os.environ | {
        "PYTHONPATH": path,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }


def launch(*arguments, cwd, command=RUN, path=()):
    return subprocess.run(
        [*command, *map(str, arguments)], cwd=cwd, env=environment(*path), text=True, capture_output=True
    )
