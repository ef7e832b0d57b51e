"""What a tracker is given, and what it must do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

RUN, LAYERS, INCIDENTS = "fp8guard", "fp8guard_layers", "fp8guard_incidents"
STRETCH = 10
"""Each layer series gets one point in this many steps: its worst reading, at the step that had it."""


@dataclass(frozen=True)
class Row:
    section: str
    """`RUN`, `LAYERS` or `INCIDENTS`: the start of each key, by which the trackers group their charts."""
    step: int
    time: float
    values: Mapping[str, float]
    texts: Mapping[str, str] = field(default_factory=dict)
    """Plain text. A later text of the same name replaces the earlier one."""
    notable: bool = False
    """The guard acted on this step, so a tracker that cannot take every row takes this one."""


class Tracker(Protocol):
    """Constructed with the run's name, its directory and a `warn`. Only `write` and `close` may be slow."""

    pause_seconds: float
    """Between two writes."""

    def follow(self) -> None:
        """Note the user's present run. Called on the training thread at every step."""

    def write(self, rows: Sequence[Row]) -> None:
        """Called on the tracker's own thread, as `close` is. After an error the rows are offered again."""

    def close(self, *, failed: bool) -> None:
        """End a run that the tracker started. The user's run stays open."""
