"""Say when the guard cannot see, whatever the rule file says."""

from collections.abc import Mapping

from fp8guard.rules.catalog import BLINDNESS_SIGNALS, SIGNALS
from fp8guard.rules.engine import Engine
from fp8guard.training.callbacks import Callback, Step
from fp8guard.training.events import EventLog
from fp8guard.training.flags import Flag

_PATIENCE = 3  # steps
_NORM_PATIENCE = 32  # a loss scaler that is finding its scale leaves no norm for a while
# By then a signal that is only logged after each evaluation should have been seen.
_UNSEEN_AT = (200, 10_000)


def alert_no_fp8(events: EventLog) -> None:
    events.alert(
        "no-fp8-layers",
        "the model has no FP8 layer, so only its loss and gradients are watched. Convert it before you "
        "build its optimizer and attach, or name a hand-written one with fp8guard.declare_layer. Only a run "
        "that is meant to be in BF16 should pass expect_fp8=False",
    )


class _Absence:
    """A value that should come on every step. If it keeps coming back, only a much longer gap counts."""

    def __init__(self, patience: int, *, at_first: int) -> None:
        self._patience, self._at_first = patience, at_first
        self.steps, self.ever_seen = 0, False

    def is_due(self, *, present: bool) -> bool:
        if present:
            self._patience = max(self._patience, 2 * self.steps + 2 if self.steps > 1 else 0)
            self.steps, self.ever_seen = 0, True
            return False
        self.steps += 1
        return self.steps == (self._patience if self.ever_seen else self._at_first)


class BlindnessAlerts(Callback):
    def __init__(self, engine: Engine, events: EventLog, *, awaits_attention: bool) -> None:
        """With `awaits_attention`, the FP8 that is expected can only be attention, which a pass must show."""
        self._engine, self._events, self._awaits_attention = engine, events, awaits_attention
        self._streaks = dict.fromkeys(BLINDNESS_SIGNALS, 0)
        self._answered: set[str] = set()  # by a rule, since the signal was last down
        self._judged = 0
        self._loss = _Absence(_PATIENCE, at_first=1)
        self._norm = _Absence(_NORM_PATIENCE, at_first=_NORM_PATIENCE)

    def post_decision(self, step: Step) -> None:
        if step.votes.any(Flag.ON_SNAPSHOT):
            return
        run, verdicts = step.run, step.verdicts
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
        if self._awaits_attention and self._judged == _PATIENCE and not run.get("fp8_attention"):
            alert_no_fp8(self._events)
        if run.get("tokens") != 0:  # a step whose labels are all masked has neither
            self._follow_inputs(run)
        if self._judged in _UNSEEN_AT:
            self.report_unseen()

    def _follow_inputs(self, run: Mapping[str, float]) -> None:
        if self._loss.is_due(present="loss" in run):
            self._events.alert(
                "no-loss",
                f"no loss has reached the guard for {self._loss.steps} steps, so its loss rules are idle"
                if self._loss.ever_seen
                else "neither guard.step nor guard.observe was given a loss to watch",
            )
        if self._norm.is_due(present="grad_norm" in run):
            self._events.alert(
                "no-gradients",
                f"no parameter has had a gradient for {self._norm.steps} steps. Call the guard after the "
                "backward pass, and before anything updates or zeroes them. If the passes run from a CUDA "
                "graph, pass cuda_graphs=True",
            )

    def report_unseen(self) -> None:
        """Warn of the user's signals that a rule reads and the run has never logged."""
        for message in self._engine.unseen():
            self._events.warn(message)
