"""Say when the guard cannot see, whatever the rule file says."""

from collections.abc import Mapping, Sequence

from fp8guard.rules import Engine, Verdict
from fp8guard.rules.catalog import BLINDNESS_SIGNALS, SIGNALS
from fp8guard.training.events import EventLog

_PATIENCE = 3  # steps
# By then a signal that is only logged after each evaluation should have been seen.
_UNSEEN_AT = (200, 10_000)


class BlindnessAlerts:
    def __init__(self, engine: Engine, events: EventLog) -> None:
        self._engine, self._events = engine, events
        self._streaks = dict.fromkeys(BLINDNESS_SIGNALS, 0)
        self._answered: set[str] = set()  # by a rule, since the signal was last down
        self._judged = 0

    def follow(self, run: Mapping[str, float], verdicts: Sequence[Verdict]) -> None:
        for name in BLINDNESS_SIGNALS:
            if not run.get(name):
                self._streaks[name] = 0
                self._answered.discard(name)
                continue
            self._streaks[name] += 1
            if any(name in verdict.signals for verdict in verdicts):
                self._answered.add(name)
            if self._streaks[name] == _PATIENCE and name not in self._answered:
                self._events.alert(name.replace("_", "-"), SIGNALS[name].hint)
        self._judged += 1
        if self._judged == 1 and "loss" not in run and run.get("tokens") != 0:
            self._events.alert("no-loss", "neither guard.step nor guard.observe was given a loss to watch")
        if self._judged in _UNSEEN_AT:
            self.report_unseen()

    def report_unseen(self) -> None:
        """Warn of the user's signals that a rule reads and the run has never logged."""
        for message in self._engine.unseen():
            self._events.warn(message)
