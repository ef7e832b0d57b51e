"""Copy tensors to the host through free GPU memory, so that training waits only for a copy within the GPU.

The intermediate copies are allocated on a stream of their own, and freed as soon as their transfer is queued.
torch never splits such memory for another stream, and releases it before it would run out. So no allocation
of the user's can fail because of them. Libraries that allocate without torch are left a margin.
"""

import functools
from collections.abc import Mapping, Sequence

import torch

_MARGIN = 0.2  # of the device's memory
# The GPU serves one stream's copies to the host until they end or a kernel comes between them. Without such a
# pause after this many bytes, the step's own small copy would wait for all of them, and training with it.
_BETWEEN_PAUSES = 2**27


def _send_with_pauses(copies: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]) -> None:
    sent = 0
    for copy, target in zip(copies, targets, strict=True):
        pieces = (each.view(-1).view(torch.uint8).split(_BETWEEN_PAUSES) for each in (copy, target))
        for piece, place in zip(*pieces, strict=True):
            place.copy_(piece, non_blocking=True)
            if (sent := sent + len(piece)) >= _BETWEEN_PAUSES:
                sent = 0
                piece[:1].add_(1)  # any kernel will do, and this piece has been sent


class Staging:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._cached = self._released = 0  # bytes that we left in torch's cache, and that it had released

    def _released_by_now(self) -> int:
        return int(torch.cuda.memory_stats(self._device)["reserved_bytes.all.freed"])

    def _room(self) -> float:
        if torch.cuda.get_allocator_backend() != "native":
            return 0
        free, total = torch.cuda.mem_get_info(self._device)
        if self._released != self._released_by_now():
            self._cached = 0
        elif self._cached and free < _MARGIN * total / 2:  # the job has grown since
            torch.cuda.empty_cache()
            self._cached = 0
        spare = free + self._cached
        return min(spare / 2, spare - _MARGIN * total)

    def choose(self, sources: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Those for which there is plenty of room."""
        room, chosen = self._room(), {}
        for name, source in sources.items():
            if 0 < source.nbytes <= room:
                chosen[name], room = source, room - source.nbytes
        return chosen

    def send(
        self, sources: Mapping[str, torch.Tensor], targets: Mapping[str, torch.Tensor]
    ) -> torch.cuda.Event | None:
        """The event marks the copies' arrival. None means that memory ran out, and nothing was copied."""
        training = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._stream):
            try:
                copies = [torch.empty(t.shape, dtype=t.dtype, device=self._device) for t in sources.values()]
            except torch.OutOfMemoryError:  # as when the process may use only a part of the device
                return None
            self._stream.wait_stream(training)
            torch._foreach_copy_(copies, list(sources.values()))
            training.wait_stream(self._stream)
            _send_with_pauses(copies, [targets[name] for name in sources])
        self._cached = max(self._cached, sum(copy.nbytes for copy in copies))
        self._released = self._released_by_now()
        arrived: torch.cuda.Event = self._stream.record_event()
        return arrived


staging_on = functools.cache(Staging)
