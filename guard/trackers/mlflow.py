"""MLflow: the user's active run, or else one of the guard's own."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import mlflow
from mlflow.entities import Metric, RunTag

from fp8guard.trackers.protocol import Row

# What every MLflow server accepts.
_LONGEST_KEY, _LONGEST_TAG = 250, 5000


def _key(section: str, name: str) -> str:
    """MLflow refuses a whole batch for one key with other characters, or that is no plain path."""
    parts = (part if part.strip(".") else "_" for part in re.sub(r"[^/\w.\- ]", "_", name).split("/"))
    return f"{section}/{'/'.join(parts)[len(section) + 1 - _LONGEST_KEY :].lstrip('/.')}"


class MlflowTracker:
    pause_seconds = 5.0

    def __init__(self, name: str, run_dir: Path, warn: Callable[[str], None]) -> None:
        self._name = name
        self._users: str | None = None
        self._own: str | None = None

    def follow(self) -> None:
        """Only the thread that started a run sees it as active."""
        if (run := mlflow.active_run()) is not None:
            self._users = run.info.run_id

    def write(self, rows: Sequence[Row]) -> None:
        if self._users is None and self._own is None:
            # Active on this thread alone, so the user can still start one.
            self._own = mlflow.start_run(run_name=self._name).info.run_id
        metrics = [
            Metric(_key(row.section, key), value, int(1000 * row.time), row.step)
            for row in rows
            for key, value in row.values.items()
        ]
        texts = {_key(row.section, key): text for row in rows for key, text in row.texts.items()}
        tags = [RunTag(key, text[:_LONGEST_TAG]) for key, text in texts.items()]
        mlflow.MlflowClient().log_batch(self._users or self._own, metrics, tags=tags, synchronous=True)

    def close(self, *, failed: bool) -> None:
        if self._own is not None:
            mlflow.end_run("FAILED" if failed else "FINISHED")
