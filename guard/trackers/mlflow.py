"""MLflow: the user's active run, or else one of the guard's own."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import mlflow
from mlflow.entities import Metric, RunTag

from fp8guard.trackers.protocol import Row
from fp8guard.trackers.run_ids import RunId
from fp8guard.trackers.thinning import thinned

# What every MLflow server accepts.
_LONGEST_KEY, _LONGEST_TAG = 250, 5000


def _key(section: str, name: str) -> str:
    """MLflow refuses a whole batch for one key with other characters, or that is no plain path."""
    parts = (part if part.strip(".") else "_" for part in re.sub(r"[^/\w.\- ]", "_", name).split("/"))
    return f"{section}/{'/'.join(parts)[len(section) + 1 - _LONGEST_KEY :].lstrip('/.')}"


class MlflowTracker:
    pause_seconds = 5.0

    def __init__(self, name: str, run_dir: Path, warn: Callable[[str], None]) -> None:
        self._name, self._id = name, RunId(run_dir, "mlflow")
        # `start_run` would give this run our name, and take the variable from the user's own call.
        self._users: str | None = os.environ.get("MLFLOW_RUN_ID") or None
        self._own: str | None = None
        self._held: dict[str, Row] = {}

    def follow(self) -> None:
        """Only the thread that started a run sees it as active."""
        run = mlflow.active_run()
        self._users = run.info.run_id if run else os.environ.get("MLFLOW_RUN_ID") or self._users

    def write(self, rows: Sequence[Row]) -> None:
        if self._users is None and self._own is None:
            # A new run is active on this thread alone, so the user can still start one.
            self._own = self._resumed(rows[0].step) or mlflow.start_run(run_name=self._name).info.run_id
            self._id.keep(self._own)
        # Databricks caps the points of a run, which may be the user's.
        capped = mlflow.get_tracking_uri().startswith("databricks")
        ready, held = thinned(self._held, rows) if capped else (list(rows), {})
        self._log(ready)
        self._held = held

    def _resumed(self, first_step: int) -> str | None:
        if (run_id := self._id.earlier(first_step)) is None:
            return None
        client = mlflow.MlflowClient()
        try:
            if client.get_run(run_id).info.lifecycle_stage != "active":
                return None
        except mlflow.MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        client.update_run(run_id, status="RUNNING")
        return run_id

    def _log(self, rows: Sequence[Row]) -> None:
        metrics = [
            Metric(_key(row.section, key), value, int(1000 * row.time), row.step)
            for row in rows
            for key, value in row.values.items()
        ]
        texts = {_key(row.section, key): text for row in rows for key, text in row.texts.items()}
        tags = [RunTag(key, text[:_LONGEST_TAG]) for key, text in texts.items()]
        mlflow.MlflowClient().log_batch(self._users or self._own, metrics, tags=tags, synchronous=True)

    def close(self, *, failed: bool) -> None:
        if self._held:
            self._log(list(self._held.values()))
        status = "FAILED" if failed else "FINISHED"
        if (run := mlflow.active_run()) and run.info.run_id == self._own:
            mlflow.end_run(status)
        elif self._own is not None:
            mlflow.MlflowClient().set_terminated(self._own, status)
