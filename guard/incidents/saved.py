"""The checkpoints of a run, as the pages tell of them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fp8guard.record.checkpoints import CheckpointRecord

_NEWEST = 8


@dataclass(frozen=True)
class Saved:
    step: int
    """As its writer counts."""
    time: float
    path: str
    writer: str
    verdict: str
    """Either good, suspect or bad."""
    reason: str

    @property
    def age(self) -> float:
        return time.time() - self.time


def recent_checkpoints(run_dir: Path, since: float | None) -> tuple[Saved, ...]:
    """The newest few that are whole and on disk, and the newest good one. The newest comes first.

    Those from before `since` belong to an earlier run in the directory.
    """
    record = CheckpointRecord.read(run_dir)
    if not record.checkpoints:
        record.add_unrecorded()
    good, own = record.newest_good(), record.newest_first()
    return tuple(
        Saved(each.step, each.time, each.path, each.writer, each.verdict, each.reason)
        for index, each in enumerate(own)
        if (index < _NEWEST or each is good) and each.complete and each.time >= (since or 0) and each.exists
    )


def newest(checkpoints: Sequence[Saved], *verdicts: str) -> Saved | None:
    return next((each for each in checkpoints if each.verdict in verdicts), None)
