"""Write each step's signals and the live state, and note when an incident is over."""

from collections.abc import Mapping
from typing import Any

from fp8guard.record import Recorder
from fp8guard.rules.catalog import ACTION_SPECS
from fp8guard.trackers.tracking import Tracking
from fp8guard.training.callbacks import Step
from fp8guard.training.consensus.signal_row import Columns
from fp8guard.training.distributed.topology import Topology
from fp8guard.training.events import EventLog
from fp8guard.training.recording.figures import Figures
from fp8guard.training.state.snapshots import Snapshots
from fp8guard.training.state.trust import Trust

_RECOVERED_AFTER = 8  # healthy steps
_REMEDIES = frozenset(name for name, spec in ACTION_SPECS.items() if spec.opens_incident and not spec.passive)


class StepRecorder:
    def __init__(
        self,
        recorder: Recorder | None,
        topology: Topology,
        snapshots: Snapshots,
        trust: Trust,
        events: EventLog,
        figures: Figures,
        tracking: Tracking | None,
    ) -> None:
        """`recorder` is None on a rank whose layers a lower rank records."""
        self._recorder, self._topology, self._snapshots = recorder, topology, snapshots
        self._trust, self._events = trust, events
        self._figures, self._tracking = figures, tracking
        self._last_remedy: int | None = None  # its step, until the incident is over
        self._published: dict[str, Any] = {}

    def record(self, step: Step, run: Mapping[str, float], by_rank: Columns | None) -> None:
        self._follow_incident(step)
        self._figures.count(step)
        if self._tracking is not None:
            self._tracking.step(step.number, {**run, **self._figures.values()}, step.actions)
        if self._recorder is None:
            return
        numerics, trusted = step.numerics, self._snapshots.trusted
        signals = self._topology.to_record(numerics.signals)
        self._recorder.record(
            step.number, run, signals, incident=bool(step.plan or step.commanded), ranks=by_rank
        )
        now = {
            "snapshot_step": trusted[-1].position.step if trusted else None,
            "recipe": numerics.recipe or self._published.get("recipe"),
        }
        if now != self._published:
            self._published = now
            self._events.publish(**now)

    def _follow_incident(self, step: Step) -> None:
        if any(each.action in _REMEDIES for each in step.plan):
            self._last_remedy = step.number
        elif self._last_remedy is not None:
            healthy = min(self._trust.streak, step.number - self._last_remedy)
            if healthy >= _RECOVERED_AFTER:
                self._last_remedy = None
                self._events.note("recovered", f"{_RECOVERED_AFTER} healthy steps have followed", quiet=True)

    def save_evidence(self, step: int) -> None:
        if self._recorder is not None:
            self._recorder.save_evidence(step)
