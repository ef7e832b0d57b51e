"""A call that hangs, as on a stalled file system, until the test lets it go."""

import contextlib
import threading


class Stall:
    def __init__(self):
        self.reached, self.over, self.threads = threading.Event(), threading.Event(), set()


@contextlib.contextmanager
def stalled(monkeypatch, owner, name, when=lambda *_: True):
    """Calls of `owner.name` whose arguments satisfy `when` wait for the end of the block."""
    stall, real = Stall(), getattr(owner, name)

    def call(*arguments, **options):
        if not stall.over.is_set() and when(*arguments):
            stall.threads.add(threading.current_thread())
            stall.reached.set()
            assert stall.over.wait(120), "something waited for the stalled call without a limit"
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, call)
    try:
        yield stall
    finally:
        stall.over.set()
