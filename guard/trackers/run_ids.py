"""The id of the run that a tracker has started, kept in the run directory so that a restart continues it."""

import contextlib
from pathlib import Path

from fp8guard.record.jsonfiles import read_json, write_json


class RunId:
    def __init__(self, run_dir: Path, tracker: str) -> None:
        self._path = run_dir / f"{tracker}.json"

    def earlier(self, first_step: int) -> str | None:
        """A job that begins at step 0 is a new run."""
        found = (read_json(self._path) or {}).get("run_id") if first_step else None
        return found if isinstance(found, str) else None

    def keep(self, run_id: str) -> None:
        with contextlib.suppress(OSError):  # the record warns of a full disk
            write_json(self._path, {"run_id": run_id})
