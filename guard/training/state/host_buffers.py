"""Host memory that is filled again and again without being allocated again."""

import time
from collections.abc import Mapping
from concurrent.futures import Future

import torch

from fp8guard.training.state import pinned
from fp8guard.training.state.staging import staging_on

# A copy on a GPU cannot be timed without waiting for it. These are practical rates, in bytes a second.
_TO_THE_HOST, _WITHIN_THE_GPU = 20e9, 500e9


class HostBuffers:
    def __init__(self) -> None:
        self._tensors: dict[str, torch.Tensor] = {}
        self._next: dict[str, torch.Tensor] = {}  # what the next `fill` writes to
        self._pinning: list[Future[None]] = []
        self._copies: dict[torch.device, torch.cuda.Event] = {}
        self.copy_seconds = 0.0
        """About how long the last copy holds up training on the device. The host does not wait for it."""
        self.allocation_seconds = 0.0
        """How much of the last `fill` the next will not repeat."""

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        for event in self._copies.values():
            event.synchronize()
        self._copies = {}
        return self._tensors

    @property
    def ready(self) -> bool:
        """Whether what `prepare` began has finished."""
        return all(work.done() for work in self._pinning)

    def prepare(self, sources: Mapping[str, torch.Tensor]) -> None:
        """Begin to get the memory for a `fill` with tensors like these. The present contents stay."""
        forms = {name: (source.shape, source.dtype) for name, source in sources.items()}
        self._next = {n: t for n, t in self._next.items() if forms.get(n) == (t.shape, t.dtype)}
        missing = {name: source for name, source in sources.items() if name not in self._next}
        with torch.inference_mode(False):  # or they could not be refilled outside that mode
            for name in [name for name, source in missing.items() if not source.is_cuda]:
                self._next[name] = torch.empty(forms[name][0], dtype=missing.pop(name).dtype, device="cpu")
            made, work = pinned.allocate(missing)
        self._next |= made
        self._pinning += work

    def fill(self, sources: Mapping[str, torch.Tensor], *, staged: bool = False) -> None:
        """Copy the sources as they are at this point of the training stream.

        `staged` lets the copy go through free GPU memory, which is plentiful only between steps.
        """
        started = time.monotonic()
        self.prepare(sources)
        while self._pinning:
            self._pinning.pop().result()
        self.allocation_seconds, self.copy_seconds = time.monotonic() - started, 0.0
        self._tensors = dict(self._next)
        by_device: dict[torch.device, dict[str, torch.Tensor]] = {}
        for name, source in sources.items():
            if source.is_cuda:
                by_device.setdefault(source.device, {})[name] = source
            else:
                self._tensors[name].copy_(source)
        for device, there in by_device.items():
            if earlier := self._copies.get(device):
                torch.cuda.current_stream(device).wait_event(earlier)
            aside = staging_on(device).choose(there) if staged else {}
            self._copy_directly(device, {name: t for name, t in there.items() if name not in aside})
            if aside and (arrived := staging_on(device).send(aside, self._tensors)):
                self._copies[device] = arrived
                self.copy_seconds += sum(source.nbytes for source in aside.values()) / _WITHIN_THE_GPU
            elif aside:
                self._copy_directly(device, aside)

    def _copy_directly(self, device: torch.device, sources: Mapping[str, torch.Tensor]) -> None:
        """On the training stream, so that nothing which comes later can change a source half-way."""
        for name, source in sources.items():
            self._tensors[name].copy_(source, non_blocking=True)
        self._copies[device] = torch.cuda.current_stream(device).record_event()
        self.copy_seconds += sum(source.nbytes for source in sources.values()) / _TO_THE_HOST
