"""Log a lasting problem when it begins, not every second."""

import logging
import threading

from fp8guard.record.summary import printable

log = logging.getLogger("fp8guard.daemon")


def _escape(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


log.addFilter(_escape)


class LogOnce:
    def __init__(self) -> None:
        self.message: str | None = None
        self._mutex = threading.Lock()  # a poll and a scrape give up on a stalled run at the same moment

    def make(self, message: str, level: int = logging.WARNING) -> None:
        with self._mutex:
            earlier, self.message = self.message, message
        if earlier is None:
            log.log(level, message)

    def drop(self) -> None:
        self.message = None
