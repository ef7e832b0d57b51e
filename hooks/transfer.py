"""Gather many small device tensors into the step's one device-to-host copy."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

Carried = Callable[[], dict[str, Any]]


def upload(values: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    """Queue a copy to the device. From memory that is not pinned, the host might have to wait for it."""
    source = torch.from_numpy(values)
    if device == source.device:
        return source.clone()
    pinned = torch.empty(source.shape, dtype=source.dtype, pin_memory=True).copy_(source)
    return pinned.to(device, non_blocking=True)


class Download:
    """A copy to the host that has been queued. `result` waits for it, and for nothing queued later."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._host, self._done = tensor, None
        if not tensor.is_cpu:
            self._host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            self._host.copy_(tensor, non_blocking=True)
            self._done = torch.cuda.current_stream(tensor.device).record_event()

    def result(self) -> npt.NDArray[Any]:
        if self._done is not None:
            self._done.synchronize()
            self._done = None
        return self._host.numpy()


class Transfer:
    """`add` tensors, `run` once, then read each back by the ticket that `add` returned.

    `start` queues the copy ahead of `run`, which then only waits for it.
    """

    def __init__(self) -> None:
        self._parts: tuple[list[torch.Tensor], list[torch.Tensor]] = [], []  # on the device, on the host
        self._sizes = [0, 0]
        self._places: list[tuple[int, int, int]] = []
        self._downloads: list[Download | None] | None = None
        self._frames: list[Any] = []

    def add(self, tensor: torch.Tensor) -> int:
        tensor = tensor.detach() if tensor.requires_grad else tensor
        tensor = tensor if tensor.dim() == 1 else tensor.reshape(-1)
        side = int(tensor.is_cpu)  # what is on the host, as Adam's step count is, stays there
        self._parts[side].append(tensor if tensor.dtype is torch.float32 else tensor.float())
        start = self._sizes[side]
        end = self._sizes[side] = start + tensor.numel()
        self._places.append((side, start, end))
        return len(self._places) - 1

    def carry(self, values: Mapping[str, Any], dtype: type = np.float32) -> Carried:
        """Add the tensors among these. After `run`, the result gives all, with those as flat arrays."""
        tickets = {name: self.add(value) for name, value in values.items() if isinstance(value, torch.Tensor)}
        known = {name: value for name, value in values.items() if name not in tickets}
        return lambda: known | {name: self[at].astype(dtype, copy=False) for name, at in tickets.items()}

    def start(self) -> None:
        if self._downloads is not None:
            return
        remote, own = self._parts
        if len({part.device for part in remote}) > 1:
            remote = [part.to(remote[0].device) for part in remote]
        self._downloads = [Download(torch.cat(parts)) if parts else None for parts in (remote, own)]
        self._parts = [], []

    def run(self) -> None:
        self.start()
        self._frames = [each and each.result() for each in self._downloads or ()]

    def __getitem__(self, ticket: int) -> npt.NDArray[np.float32]:
        side, start, end = self._places[ticket]
        values: npt.NDArray[np.float32] = self._frames[side][start:end]
        return values
