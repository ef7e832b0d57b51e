"""How host memory is divided between snapshots and the copy that checkpoints are written from."""

from fp8guard.training.distributed import host_memory
from fp8guard.training.distributed.topology import MEMORY_SHARE, Topology
from fp8guard.training.events import EventLog
from fp8guard.training.options import Options

# One on probation, one trusted, and an older one for when that fails.
MOST_SLOTS, FEWEST_SLOTS = 3, 2


class MemoryPlan:
    """The same on every rank."""

    def __init__(self, options: Options, topology: Topology, events: EventLog) -> None:
        self._options, self._topology, self._events = options, topology, events
        self.slots = 0
        """How many snapshots are kept."""
        self.buffered = True
        """Whether there is room for a copy to write checkpoints from."""
        self._wanted = False
        self._divide(enforcing=options.mode == "enforce")

    def _divide(self, *, enforcing: bool) -> None:
        """Two snapshots come first, then the copy that checkpoints are written from, then a third."""
        every, saving = self._options.snapshot_every, bool(self._options.checkpoint_every)
        self._wanted = every != 0 and (enforcing or bool(every))
        room = self._topology.room()
        slots = FEWEST_SLOTS if self._wanted and room >= FEWEST_SLOTS else 0
        self.buffered = room > slots
        self.slots = slots and max(slots, min(MOST_SLOTS, room - saving))
        if saving and not self.buffered:
            self._events.warn("host memory has no room for another copy, so steps wait for each checkpoint")

    def on_arm(self) -> None:
        """A run that only observed may have kept no snapshots."""
        if not self.slots:
            self._divide(enforcing=True)
            self.report_shortage()

    def fits(self, size: int) -> bool:
        """Whether every rank of this node could take `size` bytes more just now. It does not communicate."""
        free = host_memory.available()
        return free is None or size * self._topology.ranks_on_this_host <= MEMORY_SHARE * free

    def report_shortage(self) -> None:
        if self._wanted and not self.slots:
            size = host_memory.describe(max(rank.snapshot_bytes for rank in self._topology.ranks))
            self._events.alert(
                "snapshots-do-not-fit",
                f"two snapshots of {size} a rank do not fit in the node's free memory, so a rollback must "
                f"use the disk{'' if self._options.checkpoint_every else '. Set checkpoint_every'}",
            )
