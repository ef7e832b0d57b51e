"""How a run has ended. The record, the trackers and every trainer take it from here."""

import sys

from fp8guard.errors import TrainingStopped


def status_after(error: BaseException | None) -> str:
    """Loops also end by Ctrl-C, by `sys.exit(0)` and by running out of data. Those are no failure."""
    if isinstance(error, TrainingStopped):
        return "stopped"
    if isinstance(error, SystemExit):
        return "failed" if error.code else "finished"
    clean = error is None or isinstance(error, KeyboardInterrupt | StopIteration | GeneratorExit)
    return "finished" if clean else "failed"


def uncaught_error() -> BaseException | None:
    """For a guard that was never closed. The interpreter notes the error as it reports it."""
    return getattr(sys, "last_value", None)
