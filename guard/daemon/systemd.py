"""Fill in the systemd unit for this installation."""

import getpass
import json
import os
import re
import sys
from importlib import resources

from fp8guard.daemon.settings import Settings


def _quoted(word: str) -> str:
    word = word.replace("%", "%%").replace("$", "$$")
    return word if re.fullmatch(r"[\w/.:=-]+", word) else json.dumps(word, ensure_ascii=False)


def unit(settings: Settings, host: str, port: int) -> str:
    """Sink URLs stay out: any user can read a unit, so they belong in its EnvironmentFile."""
    words = [sys.executable, "-m", "fp8guard", "serve", os.path.abspath(settings.root)]
    words += [f"--host={host}", f"--port={port}", f"--max-layers={settings.max_layers}"]
    words += [f"--stall-seconds={settings.stall_seconds}"] if settings.stall_seconds else []
    words += ["--gpus-only"] if settings.gpus_only else []
    filled = {"User": getpass.getuser(), "ExecStart": " ".join(map(_quoted, words))}
    template = resources.files("fp8guard.daemon").joinpath("fp8guard.service").read_text()
    _, _, body = template.partition("\n")
    return re.sub(r"(?m)^(User|ExecStart)=.*", lambda match: f"{match[1]}={filled[match[1]]}", body)
