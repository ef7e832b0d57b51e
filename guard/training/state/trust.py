"""When a saved state is trusted: once enough healthy steps have followed it."""

SETTLED = 3  # healthy steps in a row
LONGEST_PROBATION = 32
_SHORTEST_PROBATION = 2


def snapshot_probation(interval: int) -> int:
    """Healthy steps in a row that must follow a snapshot which is taken `interval` after the last."""
    return min(max(interval // 4, _SHORTEST_PROBATION), LONGEST_PROBATION)


def checkpoint_probation(interval: int) -> int:
    """Healthy steps that must follow a checkpoint. The last `SETTLED` must be in a row."""
    return min(max(interval // 2, SETTLED), LONGEST_PROBATION)


class Trust:
    """The one count of healthy steps. The same on every rank."""

    def __init__(self) -> None:
        self.streak = SETTLED  # a run begins in good health

    @property
    def settled(self) -> bool:
        return self.streak >= SETTLED

    def follow(self, *, healthy: bool) -> None:
        self.streak = self.streak + 1 if healthy else 0

    def restart(self) -> None:
        self.streak = SETTLED
