"""The exceptions that users catch."""

STOP_EXIT_CODE = 93  # NVIDIA's fault-tolerant launcher uses it for "do not requeue"


class GuardError(Exception):
    """A problem that the user can mend. The message names the cause and the remedy."""


class TrainingStopped(GuardError, SystemExit):
    """A rule or an operator stopped the run. Uncaught, it ends the process with `STOP_EXIT_CODE`."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.code = STOP_EXIT_CODE
