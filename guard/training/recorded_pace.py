"""When an earlier run sampled and took snapshots, so that a second one can ignore its own clock."""

import os

import numpy as np

from fp8guard.errors import GuardError
from fp8guard.incidents.reader import RunReader
from fp8guard.training.distributed.comm import Ranks


class RecordedPace:
    """For a step that the earlier run did not reach, each answer is None."""

    def __init__(self, run_dir: str | os.PathLike[str] | None, ranks: Ranks) -> None:
        """Collective."""
        self._intervals = self._due = np.zeros(0, np.int32)  # by step; an interval of 0 is unknown
        if run_dir is None:
            return
        with ranks.together("read pace_from"):
            if ranks.is_rank0:
                self._read(run_dir)
        self._intervals, self._due = ranks.all_gather_object((self._intervals, self._due))[0]

    def _read(self, run_dir: str | os.PathLike[str]) -> None:
        run = RunReader(os.path.expanduser(run_dir))
        intervals, due = run.run_series("sample_interval"), run.run_series("snapshot_due")
        if not len(intervals.steps):
            raise GuardError(
                f"pace_from: {run_dir} has no recorded intervals. Name the run directory of a run that has "
                "made a step under this version."
            )
        self._intervals, self._due = np.zeros((2, intervals.steps.max() + 1), np.int32)
        self._intervals[intervals.steps] = np.nan_to_num(intervals.values)
        self._due[due.steps] = due.values > 0

    def sample_interval(self, step: int) -> int | None:
        return int(self._intervals[step]) or None if step < len(self._intervals) else None

    def snapshot_due(self, step: int) -> bool | None:
        return None if self.sample_interval(step) is None else bool(self._due[step])
