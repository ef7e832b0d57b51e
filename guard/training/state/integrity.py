"""Whether the training state is whole. A restore that is cut short leaves parts of two states."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from fp8guard.errors import GuardError


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C until the block has ended. A second one gets through, in case the block hangs."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    received = False

    def put_off(*_: object) -> None:
        nonlocal received
        received = True
        signal.signal(signal.SIGINT, previous)

    try:
        signal.signal(signal.SIGINT, put_off)
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if received:
            previous(signal.SIGINT, None)


class Integrity:
    def __init__(self) -> None:
        self._unfinished: list[str] = []

    @property
    def whole(self) -> bool:
        return not self._unfinished

    def begin(self, what: str) -> None:
        """The state is about to be overwritten. It counts as mixed until `end`, whatever is raised."""
        self._unfinished.append(what)

    def end(self, what: str) -> None:
        self._unfinished = [each for each in self._unfinished if each != what]

    @contextlib.contextmanager
    def restoring(self, what: str, *, everything: bool) -> Iterator[None]:
        """A restore of `everything` also mends what earlier ones left unfinished."""
        with uninterrupted():
            self.begin(what)
            yield
            self.end(what)
            if everything:
                self._unfinished = []

    def require_whole(self) -> None:
        if self._unfinished:
            raise GuardError(
                f"{self._unfinished[-1]} was cut short, so the model, the optimizer and the guard may hold "
                "parts of two states. Call guard.rollback() or guard.resume(), or load a checkpoint of your "
                "own and attach again."
            )
