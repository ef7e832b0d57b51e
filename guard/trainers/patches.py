"""Wrap the methods of one object, where a trainer offers no hook, and put them back."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._active = True

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Make `owner.name(...)` call `wrapper(original, ...)`. For a class, the instance comes next."""
        original = getattr(owner, name)

        def call(this: Any, /, *args: Any, **kwargs: Any) -> Any:
            args = (this, *args) if isinstance(owner, type) else args
            return wrapper(original, *args, **kwargs) if self._active else original(*args, **kwargs)

        # LR schedulers leave a mark on `optimizer.step`, and need it to be a bound method.
        vars(call).update(getattr(original, "__dict__", {}))
        patch = call if isinstance(owner, type) else types.MethodType(call, owner)
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, patch)

        def restore() -> None:
            if vars(owner).get(name) is patch:
                delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)

        self.on_undo(restore)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.callback(action)

    def undo(self) -> None:
        """A patch that someone has wrapped in turn stays, and passes its calls through."""
        self._active = False
        self._undo.close()


@contextlib.contextmanager
def returning(owner: Any, **results: Any) -> Iterator[None]:
    """For the length of the block, each of these methods only returns its given result."""
    patches = Patches()
    for name, result in results.items():
        patches.wrap(owner, name, lambda *_, _result=result, **__: _result)
    try:
        yield
    finally:
        patches.undo()


def silenced(owner: Any, name: str) -> contextlib.AbstractContextManager[None]:
    return returning(owner, **{name: None})


@contextlib.contextmanager
def attributes(owner: Any, **values: Any) -> Iterator[None]:
    """Set these for the length of the block."""
    with contextlib.ExitStack() as undo:
        for name, value in values.items():
            undo.callback(setattr, owner, name, getattr(owner, name, None))
            setattr(owner, name, value)
        yield
