"""The copies of the weights that a trainer keeps besides the model's parameters and the optimizer's."""

from collections.abc import Callable
from typing import Any


class WeightCopies:
    """Calling it completes an update, so an integration passes its subclass as `gather_weights`."""

    def __init__(self, gather: Callable[[], Any] | None = None) -> None:
        self._gather = gather

    def __call__(self) -> None:
        """Collective. Bring the model's parameters up to the last update."""
        if self._gather is not None:
            self._gather()

    def reshard(self) -> None:
        """Have the modules hold the parameters that last, and not gathered ones. It does not communicate."""

    def refresh(self) -> None:
        """Collective. The parameters have been overwritten, so derive the copies from them again."""
        self()
