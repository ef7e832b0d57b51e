"""Hooks that do not follow a model into its copies."""

from collections.abc import Callable
from typing import Any


class InertInCopies:
    """A deep copy or a pickle of a model carries its hooks. There this one does and holds nothing."""

    def __init__(self, hook: Callable[..., None] | None = None) -> None:
        self._hook = hook

    def __call__(self, *args: Any) -> None:
        if self._hook is not None:
            self._hook(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return InertInCopies, ()
