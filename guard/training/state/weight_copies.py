"""The copies of the weights that a trainer keeps besides the model's parameters and the optimizer's."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch


class WeightCopies:
    """Calling it completes an update, so an integration passes its subclass as `gather_weights`."""

    master_shards: Mapping[int, tuple[torch.Tensor, int]] = MappingProxyType({})
    """By a parameter's id: the run of its elements that this rank's optimizer holds, and its start."""

    def __init__(self, gather: Callable[[], Any] | None = None) -> None:
        self._gather = gather

    def __call__(self) -> None:
        """Collective. Bring the model's parameters up to the last update."""
        if self._gather is not None:
            self._gather()

    def reshard(self) -> None:
        """Have the modules hold the parameters that last, and not gathered ones. It does not communicate."""

    def wait(self) -> None:
        """Collective. Finish any gather in flight, which would land on what is written next."""

    def refresh(self) -> None:
        """Collective. The parameters have been overwritten, so derive the copies from them again."""
        self()
