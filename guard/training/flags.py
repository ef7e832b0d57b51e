"""What one rank knows about a step and all must hear of. Each flag is one bit in the step's exchange."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass


class Flag(enum.IntEnum):
    HAS_REPLAY = enum.auto()
    TROUBLED = enum.auto()  # a tensor rule that would drop the update has held
    ON_SNAPSHOT = enum.auto()  # the passes ran on a snapshot's weights
    CHANGE_EXPECTED = enum.auto()
    SNAPSHOT_DUE = enum.auto()
    SNAPSHOT_STALE = enum.auto()  # the last one shares a frozen weight that had changed
    SNAPSHOT_NEXT = enum.auto()  # due after the next step, which may not wait for its own vote
    SAMPLE_LESS = enum.auto()  # the turns take more than their share of the time
    SAMPLE_MORE = enum.auto()
    REPEAT_AGAIN = enum.auto()  # a suspect is inside a graph, and only all ranks together can repeat its call
    WRONG_PRODUCT = enum.auto()  # a layer is suspect, so the other ranks check it too
    SAVE_READY = enum.auto()  # the checkpoint being written can go on to its next stage
    MEMORY_MISJUDGED = enum.auto()
    SIGTERM = enum.auto()
    SCALER_SKIPS = enum.auto()
    HAS_FINDINGS = enum.auto()  # a verdict, corrupt state or a non-finite value, so a second exchange follows
    HAS_MESSAGES = enum.auto()
    WANTS_WAIT = enum.auto()  # for the next step to be judged before its update
    JOB_CHANGED = enum.auto()  # so that the device can no longer hold back an update
    HAS_NORM = enum.auto()
    NORM_IS_SHARE = enum.auto()  # the rank's gradient norm covers only its part of the model


Flags = Mapping[Flag, bool]


@dataclass(frozen=True)
class Votes:
    counts: Mapping[Flag, int]
    ranks: int = 1

    def any(self, flag: Flag) -> bool:
        return self.counts.get(flag, 0) > 0

    def all(self, flag: Flag) -> bool:
        return self.counts.get(flag, 0) == self.ranks
