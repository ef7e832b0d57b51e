"""The checkpoints of a run, as the pages tell of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fp8guard.record.jsonfiles import Json


@dataclass(frozen=True)
class Saved:
    step: int
    time: float
    path: str


def newest_good(run_dir: Path, state: Json, events: Sequence[Json]) -> Saved | None:
    """The guard journals a checkpoint of its own only once it trusts it."""
    for line in reversed(events):
        saved = line.get("kind") == "checkpoint" and isinstance(line.get("checkpoint"), str)
        if (
            saved
            and type(step := line.get("checkpoint_step")) is int
            and step == state.get("checkpoint_step")
        ):
            return Saved(step, line["time"], str(run_dir.absolute() / line["checkpoint"]))
    return None
