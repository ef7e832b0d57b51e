"""The guard's messages, through the logger `fp8guard`. They show on stderr with no set-up."""

import contextlib
import logging
import sys

from fp8guard.record.summary import printable

logger = logging.getLogger("fp8guard")


class _Stderr(logging.Handler):
    """Shows a message unless a handler of the user's already puts it on the terminal."""

    def emit(self, record: logging.LogRecord) -> None:
        others = (*logger.handlers, *(logging.root.handlers if logger.propagate else ()))
        if record.name == logger.name and not any(_shows(handler, record) for handler in others):
            with contextlib.suppress(OSError, ValueError):  # a closed or full stream must not end the run
                sys.stderr.write(f"fp8guard: {self.format(record)}\n")
                sys.stderr.flush()


def _shows(handler: logging.Handler, record: logging.LogRecord) -> bool:
    terminal = getattr(handler, "stream", None) in (sys.stderr, sys.stdout)
    return terminal and record.levelno >= handler.level


logger.addHandler(_Stderr())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def _one_line(text: str) -> str:
    """Names of rules and layers are the user's text, and must not drive the terminal."""
    return printable(" ".join(text.splitlines()))


class Console:
    def __init__(self, *, is_rank0: bool) -> None:
        self._is_rank0 = is_rank0
        self._warned: set[str] = set()

    def say(self, line: str, level: int = logging.INFO) -> None:
        """What all ranks know, so only the first says it."""
        if self._is_rank0:
            logger.log(level, _one_line(line))

    def warn(self, message: str) -> None:
        """On whichever rank it happens, and once. Inside an `except`, the traceback goes to debug level."""
        error = sys.exc_info()[1]
        key = message.replace(str(error), "") if error else message  # an error's text may vary
        if key not in self._warned:
            self._warned.add(key)
            logger.warning("warning: %s", _one_line(message))
            if error:
                logger.debug("the error behind that warning", exc_info=error)
