"""Host memory that is filled again and again without being allocated again."""

import functools
from collections.abc import Collection, Mapping

import torch

# A copy on a side stream cannot be timed without waiting for it. This is PCIe 4's practical rate.
_BYTES_PER_SECOND = 20e9


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class HostBuffers:
    def __init__(self) -> None:
        self._tensors: dict[str, torch.Tensor] = {}
        self._copies: dict[torch.device, torch.cuda.Event] = {}

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        for event in self._copies.values():
            event.synchronize()
        self._copies = {}
        return self._tensors

    def fill(self, sources: Mapping[str, torch.Tensor], steady: Collection[str]) -> None:
        """Copy `sources`. On CUDA the `steady` ones, which only an update changes, overlap the next pass."""
        old, self._tensors = self.tensors, {}
        later: dict[torch.device, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for name, source in sources.items():
            buffer = old.pop(name, None)
            if buffer is None or buffer.shape != source.shape or buffer.dtype != source.dtype:
                with torch.inference_mode(False):  # or it could not be refilled outside that mode
                    buffer = torch.empty(
                        source.shape, dtype=source.dtype, pin_memory=source.is_cuda, device="cpu"
                    )
            self._tensors[name] = buffer
            if source.is_cuda:
                pairs = later.setdefault(source.device, [])
                if name in steady:
                    pairs.append((buffer, source))
                    continue
            buffer.copy_(source, non_blocking=source.is_cuda)
        for device, pairs in later.items():
            stream = _side_stream(device)
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):
                for buffer, source in pairs:
                    buffer.copy_(source, non_blocking=True)
                    source.record_stream(stream)
            self._copies[device] = stream.record_event()

    def guard_sources(self) -> None:
        """Make the device, not the host, wait for the copy before it changes the weights."""
        for device, event in self._copies.items():
            torch.cuda.current_stream(device).wait_event(event)

    def copy_seconds(self) -> float:
        """About how long the copy that is under way in the background takes."""
        return sum(t.nbytes for t in self._tensors.values()) / _BYTES_PER_SECOND if self._copies else 0.0
