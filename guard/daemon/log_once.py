"""Log a lasting problem when it begins, not every second."""

import logging

from fp8guard.record.summary import printable

log = logging.getLogger("fp8guard.daemon")


class Complaint:
    def __init__(self) -> None:
        self.message: str | None = None

    def make(self, message: str, level: int = logging.WARNING) -> None:
        if self.message is None:
            log.log(level, printable(message))
        self.message = message

    def drop(self) -> None:
        self.message = None
