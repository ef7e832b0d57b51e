"""How host memory is divided between snapshots and the copy that checkpoints are written from."""

from collections.abc import Sequence

import torch

from fp8guard.training.distributed import host_memory
from fp8guard.training.distributed.topology import MEMORY_SHARE, StateSize, Topology
from fp8guard.training.events import EventLog
from fp8guard.training.options import Options

# One on probation, one trusted, and an older one for when that fails.
MOST_SLOTS, FEWEST_SLOTS = 3, 2


def device_shortage(factor: float) -> int:
    """Bytes that the GPU lacks for a pass that takes `factor` times as much as the largest so far."""
    if not torch.cuda.is_initialized():
        return 0
    held = torch.cuda.memory_allocated()
    free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - held
    return max(int(factor * (torch.cuda.max_memory_allocated() - held)) - free, 0)


def describe(size: StateSize) -> str:
    frozen = f" beside {host_memory.describe(size.frozen)} of frozen weights" if size.frozen else ""
    return host_memory.describe(size.snapshot) + frozen


class MemoryPlan:
    """The same on every rank."""

    def __init__(self, options: Options, topology: Topology, events: EventLog) -> None:
        self._options, self._topology, self._events = options, topology, events
        self.slots = 0
        """How many snapshots are kept."""
        self.buffered = True
        """Whether there is room for a copy to write checkpoints from."""
        self._enforcing = options.mode == "enforce"
        self._sizes: Sequence[StateSize] = [member.size for member in topology.ranks]
        self._divide()

    @property
    def _wanted(self) -> bool:
        every = self._options.snapshot_every
        return every != 0 and (self._enforcing or bool(every))

    def _plan(self, sizes: Sequence[StateSize]) -> tuple[int, bool]:
        """Two snapshots come first, then the copy that checkpoints are written from, then a third."""
        room = self._topology.room(sizes)
        slots = FEWEST_SLOTS if self._wanted and room >= FEWEST_SLOTS else 0
        return slots and max(
            slots, min(MOST_SLOTS, room - bool(self._options.checkpoint_every))
        ), room > slots

    def _divide(self) -> None:
        self.slots, self.buffered = self._plan(self._sizes)
        if self._options.checkpoint_every and not self.buffered:
            self._events.warn("host memory has no room for another copy, so steps wait for each checkpoint")

    def would_change(self, size: StateSize) -> bool:
        """Whether the plan would differ if every rank's estimate were as far off as this one's."""
        before = self._sizes[self._topology.rank]
        growth, more_frozen = size.snapshot / max(before.snapshot, 1), size.frozen - before.frozen
        sizes = [StateSize(int(growth * each), max(frozen + more_frozen, 0)) for each, frozen in self._sizes]
        return self._plan(sizes) != (self.slots, self.buffered)

    def plan_again(self, sizes: Sequence[StateSize]) -> None:
        self._sizes, had_slots = sizes, self.slots
        self._divide()
        if had_slots:
            self.report_shortage()
        if self.slots and self.slots != had_slots:
            size = describe(max(sizes))
            self._events.note(
                "memory", f"a snapshot turns out to take {size}, so up to {self.slots} are kept"
            )

    def on_arm(self) -> None:
        """A run that only observed may have kept no snapshots."""
        if not self.slots:
            self._enforcing = True
            self._divide()
            self.report_shortage()

    def fits(self, size: int) -> bool:
        """Whether every rank of this node could take `size` bytes more just now. It does not communicate."""
        free = host_memory.available()
        return free is None or size * self._topology.ranks_on_this_host <= MEMORY_SHARE * free

    def report_shortage(self) -> None:
        if self._wanted and not self.slots:
            size = describe(max(self._sizes))
            self._events.alert(
                "snapshots-do-not-fit",
                f"two snapshots of {size} a rank do not fit in the node's free memory, so a rollback must "
                f"use the disk{'' if self._options.checkpoint_every else '. Set checkpoint_every'}",
            )
