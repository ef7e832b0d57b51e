"""What a receiver's HTTP error says about trying again."""

import contextlib
import time
from email.utils import parsedate_to_datetime

from fp8guard.errors import GuardError

LONGEST_SECONDS = 3600.0
_PASSING = (408, 409, 412, 425, 429)
_OF_THE_MESSAGE = (400, 413, 422)


class Refusal(GuardError):
    def __init__(self, message: str, status: int, retry_after: str | None) -> None:
        super().__init__(message)
        self.permanent = 400 <= status < 500 and status not in _PASSING
        """The same request would be refused again, until somebody mends something."""
        self.of_the_message = status in _OF_THE_MESSAGE
        """Other runs' messages may still be accepted."""
        self.seconds = (
            LONGEST_SECONDS if self.permanent else min(_seconds(retry_after or ""), LONGEST_SECONDS)
        )
        """For how long nothing more may be sent."""


def _seconds(retry_after: str) -> float:
    """The header holds seconds or a date."""
    with contextlib.suppress(ValueError):
        return max(0.0, float(retry_after))
    with contextlib.suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0.0
