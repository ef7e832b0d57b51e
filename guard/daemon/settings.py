"""What a daemon is told to do."""

import os
from dataclasses import dataclass, field
from pathlib import Path

DEFAULT_PORT = 9488
MAX_LAYERS = 256
HOST_VARIABLE = "FP8GUARD_HOST"
NODE_VARIABLE = "FP8GUARD_NODE"
WEBHOOK_VARIABLE = "FP8GUARD_WEBHOOK_URL"
GRAFANA_VARIABLE = "FP8GUARD_GRAFANA_URL"


def default_host() -> str:
    return os.environ.get(HOST_VARIABLE) or "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class Settings:
    root: Path
    max_layers: int = MAX_LAYERS
    stall_seconds: float | None = None
    gpus_only: bool = False
    webhook_url: str | None = field(default=None, repr=False)  # the URL is the secret
    grafana_url: str | None = field(default=None, repr=False)
