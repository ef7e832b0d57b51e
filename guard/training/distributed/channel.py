"""The guard's only collective: an all-reduce that adds up integers, on the training group.

Each rank fills in its own part of an array and leaves the rest zero, so the sum holds every part, bit for
bit and NaNs included. NCCL can reduce along a tree, whereas its all-gather visits the ranks one by one, and
its gather and scatter connect one rank to every other.

The group is the trainer's own. A second NCCL communicator would take GPU memory, and making one can hang
unless every rank of the job takes part. So only the training thread may call, between two passes.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from fp8guard.hooks.transfer import Download, upload

Words = npt.NDArray[np.int64]
Part = tuple[slice, Words]

ROUND_WORDS = 1 << 19  # 4 MiB. More than that takes several rounds.


def _device(group: dist.ProcessGroup, parameters: Iterable[torch.Tensor]) -> torch.device | None:
    """Where the group's tensors must lie, or None for the host."""
    backends = dict(each.split(":") for each in dist.get_backend_config(group).split(","))
    kinds = [kind for kind, backend in backends.items() if backend != backends.get("cpu")]
    if not kinds:
        return None
    if group.bound_device_id is not None:
        return group.bound_device_id
    parameters = list(parameters)
    held = list(dict.fromkeys(each.device for each in parameters if not (each.is_cpu or each.is_meta)))
    if len(held) == 1:  # a script that never calls `set_device` has GPU 0 as every rank's current one
        return held[0]
    offloaded = any(
        each.device_mesh.device_type in kinds for each in parameters if hasattr(each, "device_mesh")
    )
    if "cpu" in backends and not (held or offloaded):
        return None
    return torch.device(kinds[0], torch.get_device_module(kinds[0]).current_device())


def _within(part: Part, start: int, stop: int) -> Part:
    """What lies from `start` to `stop`, with its place counted from `start`."""
    place, words = part
    places = range(place.start, place.stop, place.step or 1)
    first, last = (len(range(places.start, min(end, places.stop), places.step)) for end in (start, stop))
    kept = places[first:last]
    return slice(kept.start - start, kept.stop - start, kept.step) if kept else slice(0), words[first:last]


class Channel:
    def __init__(self, group: dist.ProcessGroup, parameters: Iterable[torch.Tensor]) -> None:
        """`parameters` tell which device this rank trains on."""
        self._group, self._size = group, group.size()
        # Allocated now, so that a rank which has run out of GPU memory can still tell the others.
        device = _device(group, parameters)
        self._buffer = None if device is None else torch.empty(ROUND_WORDS, dtype=torch.int64, device=device)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self._buffer is None else self._buffer.device

    def queue(self, words: Words, places: Words, values: torch.Tensor) -> torch.Tensor:
        """Collective, and without a wait. The sum of `words`, with these `values` from the device in them."""
        both, length = upload(np.concatenate([words, [1], places]), self.device), len(words) + 1
        on_device = both[:length].index_copy(0, both[length:], values)
        dist.all_reduce(on_device, group=self._group)
        return on_device

    def received(self, download: Download) -> Words:
        words = download.result()
        self._require_all(words)
        return words[:-1]

    def merge(self, length: int, own: Sequence[Part], wanted: range | None = None) -> Words:
        """Collective. An array of `length` words with every rank's parts, or the `wanted` stretch of it."""
        wanted = range(length) if wanted is None else wanted
        found = []
        for start in range(0, length, ROUND_WORDS - 1):
            stop = min(start + ROUND_WORDS - 1, length)
            words = np.zeros(stop - start + 1, np.int64)
            for place, values in (_within(part, start, stop) for part in own):
                words[:-1][place] = values
            self._add_up(words)
            if start < wanted.stop and wanted.start < stop:
                found.append(words[max(wanted.start - start, 0) : min(wanted.stop, stop) - start])
        return found[0] if len(found) == 1 else np.concatenate([np.empty(0, np.int64), *found])

    def _add_up(self, words: Words) -> None:
        """In place. The last word counts the ranks: NCCL ends an aborted collective without an error."""
        words[-1] = 1
        on_host = torch.from_numpy(words)
        if self._buffer is None:
            dist.all_reduce(on_host, group=self._group)
        else:
            on_device = self._buffer[: len(words)].copy_(on_host, non_blocking=True)
            dist.all_reduce(on_device, group=self._group)
            on_host.copy_(on_device)
        self._require_all(words)

    def _require_all(self, words: Words) -> None:
        if words[-1] != self._size:
            raise RuntimeError(f"an all-reduce ended without the parts of all {self._size} ranks")
