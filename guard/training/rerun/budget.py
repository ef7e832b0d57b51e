"""How many reruns may be made, and for how long. Times are the slowest rank's, so all ranks agree."""

from collections import deque

from fp8guard.training.progress import Progress

RERUNS_PER_INCIDENT = 48
RERUNS, WITHIN_STEPS = 256, 1000
_INCIDENTS = 5  # whose seconds fit within those steps


class BudgetSpent(Exception):
    pass


class RerunBudget:
    def __init__(self, progress: Progress, seconds_per_incident: float) -> None:
        self._progress, self._seconds = progress, seconds_per_incident
        self._spent: deque[tuple[int, float]] = deque()

    def charge(self, seconds: float) -> None:
        self._spent.append((self._progress.step, seconds))

    def _recent(self) -> list[float]:
        while self._spent and not 0 <= self._progress.step - self._spent[0][0] < WITHIN_STEPS:
            self._spent.popleft()
        return [seconds for _, seconds in self._spent]

    def has_time(self, reruns: int) -> bool:
        """Whether the last 1,000 steps have left time for so many more."""
        return _fits(self._recent(), reruns, _INCIDENTS * self._seconds)

    def require(self, reruns: int) -> None:
        incident = [seconds for step, seconds in self._spent if step == self._progress.step]
        counted = len(self._recent()) + reruns <= RERUNS and len(incident) + reruns <= RERUNS_PER_INCIDENT
        if not (counted and self.has_time(reruns) and _fits(incident, reruns, self._seconds)):
            raise BudgetSpent


def _fits(spent: list[float], reruns: int, limit: float) -> bool:
    """The next will take about as long as the quickest did. The first may always run, to find that out."""
    return not spent or sum(spent) + reruns * min(spent) <= limit
