"""Gather many small device tensors into the step's one device-to-host copy."""

import numpy as np
import numpy.typing as npt
import torch


class Transfer:
    """`add` tensors, `run` once, then read each back by the ticket that `add` returned."""

    def __init__(self) -> None:
        self._parts: list[torch.Tensor] = []
        self._ends = [0]
        self._host: npt.NDArray[np.float32] = np.empty(0, np.float32)

    def add(self, tensor: torch.Tensor) -> int:
        tensor = tensor.detach() if tensor.requires_grad else tensor
        tensor = tensor if tensor.dim() == 1 else tensor.reshape(-1)
        self._parts.append(tensor if tensor.dtype is torch.float32 else tensor.float())
        self._ends.append(self._ends[-1] + tensor.numel())
        return len(self._parts) - 1

    def run(self) -> None:
        if not self._parts:
            return
        parts = self._parts
        if len({part.device for part in parts}) > 1:  # those on the host, as Adam's step count is, stay there
            remote = [part for part in parts if not part.is_cpu]
            fetched = torch.cat([part.to(remote[0].device) for part in remote]).cpu()
            pieces = iter(fetched.split([part.numel() for part in remote]))
            parts = [part if part.is_cpu else next(pieces) for part in parts]
        self._host = torch.cat(parts).cpu().numpy()
        self._parts = []

    def __getitem__(self, ticket: int) -> npt.NDArray[np.float32]:
        return self._host[self._ends[ticket] : self._ends[ticket + 1]]
