"""The names of the files in a run directory, and its format version."""

import os
from pathlib import Path

from fp8guard.errors import GuardError
from fp8guard.record.jsonfiles import Json, read_json
from fp8guard.record.summary import printable

FORMAT = 1

MANIFEST = "run.json"
SESSION = "session.json"
STATE = "state.json"
JOURNAL = "events.jsonl"
PRECISION = "precision.jsonl"
LOCK = "lock.private"
SIGNALS = "signals"
TENSORS = "tensors"
INBOX = "inbox"
DAEMON = "daemon"


def is_run(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is meant to be a run directory. It may still be damaged or too new."""
    return os.path.isfile(Path(path, MANIFEST))


def read_manifest(path: Path) -> Json:
    """Return the manifest, or raise GuardError if this release cannot use the directory."""
    shown = printable(str(path))
    if not path.exists():
        raise GuardError(
            f"{shown} does not exist. Give the directory that was passed to attach(run_dir=...)."
        )
    if not path.is_dir():
        raise GuardError(f"{shown} is a file, not a run directory. Give the directory that holds {MANIFEST}.")
    if not is_run(path):
        inside = sorted(found.parent.name for found in path.glob(f"*/{MANIFEST}"))
        remedy = f"Did you mean {path / inside[0]}?" if inside else "Give the run_dir of a guarded run."
        raise GuardError(printable(f"{path} is not a run directory: it has no {MANIFEST}. {remedy}"))
    manifest = read_json(path / MANIFEST) or {}
    version = manifest.get("format")
    if type(version) is not int or version < 1:
        raise GuardError(
            f"{shown}/{MANIFEST} is damaged or belongs to another program: it states no format version. "
            f'If this is a run of this fp8guard release, replace its text with {{"format": {FORMAT}}}.'
        )
    if version > FORMAT:
        raise GuardError(
            f"{shown} has the newer format {version}, and this fp8guard knows format {FORMAT}. "
            "Upgrade fp8guard, or use another directory."
        )
    return manifest
