"""The exceptions that users catch."""


class GuardError(Exception):
    """A problem that the user can mend. The message names the cause and the remedy."""


class TrainingStopped(GuardError):
    """A rule or an operator stopped the run. The evidence is in the run directory."""
