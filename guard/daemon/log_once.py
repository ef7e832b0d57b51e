"""Log a lasting problem when it begins, not every second."""

import logging

from fp8guard.record.summary import printable

log = logging.getLogger("fp8guard.daemon")


def _escape(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


log.addFilter(_escape)


class Complaint:
    def __init__(self) -> None:
        self.message: str | None = None

    def make(self, message: str, level: int = logging.WARNING) -> None:
        if self.message is None:
            log.log(level, message)
        self.message = message

    def drop(self) -> None:
        self.message = None
