"""Host memory that is filled again and again without being allocated again."""

import time
from collections.abc import Mapping

import torch

# A copy from a GPU cannot be timed without waiting for it. This is PCIe 4's practical rate.
_BYTES_PER_SECOND = 20e9
_ALIGNMENT = 64


def pack(sizes: Mapping[str, int]) -> list[tuple[int, dict[str, int]]]:
    """Divide tensors of these sizes among a few blocks. Returns each block's size, and the offsets in it.

    torch rounds every pinned allocation up to a power of two, so those are the only sizes that waste nothing.
    """
    left = {n: -(-sizes[n] // _ALIGNMENT) * _ALIGNMENT for n in sorted(sizes, key=lambda n: -sizes[n])}
    blocks = []

    def filled(block: int) -> tuple[int, int, dict[str, int]]:
        used, offsets = 0, {}
        for name, size in left.items():
            if used + size <= block:
                offsets[name], used = used, used + size
        return used, block, offsets

    while left:
        least, most = ((max(size, 1) - 1).bit_length() for size in (max(left.values()), sum(left.values())))
        trials = [filled(1 << bits) for bits in range(most, least - 1, -1)]
        tight = (trial for trial in trials if trial[0] >= 0.99 * trial[1])
        _, block, offsets = next(tight, None) or max(trials, key=lambda trial: trial[0] / trial[1])
        blocks.append((block, offsets))
        left = {name: size for name, size in left.items() if name not in offsets}
    return blocks


def _allocate(sources: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    made = {n: torch.empty(t.shape, dtype=t.dtype, device="cpu") for n, t in sources.items() if not t.is_cuda}
    for size, offsets in pack({name: t.nbytes for name, t in sources.items() if name not in made}):
        block = torch.empty(size, dtype=torch.uint8, pin_memory=True, device="cpu")
        for name, offset in offsets.items():
            source = sources[name]
            made[name] = block[offset : offset + source.nbytes].view(source.dtype).view(source.shape)
    return made


class HostBuffers:
    def __init__(self) -> None:
        self._tensors: dict[str, torch.Tensor] = {}
        self._copies: list[torch.cuda.Event] = []
        self.copy_seconds = 0.0
        """About how long the device spends on the last copy, which the host does not wait for."""
        self.allocation_seconds = 0.0
        """How much of the last `fill` the next will not repeat."""

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        for event in self._copies:
            event.synchronize()
        self._copies = []
        return self._tensors

    def fill(self, sources: Mapping[str, torch.Tensor]) -> None:
        """Copy on the training stream, so that nothing which comes later can change a source half-way."""
        forms = {name: (source.shape, source.dtype) for name, source in sources.items()}
        self._tensors = {n: t for n, t in self.tensors.items() if forms.get(n) == (t.shape, t.dtype)}
        started = time.monotonic()
        with torch.inference_mode(False):  # or they could not be refilled outside that mode
            self._tensors |= _allocate({n: t for n, t in sources.items() if n not in self._tensors})
        self.allocation_seconds = time.monotonic() - started
        for name, source in sources.items():
            self._tensors[name].copy_(source, non_blocking=source.is_cuda)
        on_device = [source for source in sources.values() if source.is_cuda]
        self._copies = [torch.cuda.current_stream(d).record_event() for d in {t.device for t in on_device}]
        self.copy_seconds = sum(source.nbytes for source in on_device) / _BYTES_PER_SECOND
