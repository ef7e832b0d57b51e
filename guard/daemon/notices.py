"""What there is to tell people about a run. Notices are derived from the directory, so none can be missed."""

from dataclasses import dataclass

from fp8guard.daemon.watch import RunView
from fp8guard.incidents.explanation import explain
from fp8guard.incidents.incident import Incident


@dataclass(frozen=True)
class Notice:
    key: str
    """The same for as long as this is the same matter, across restarts of the daemon."""
    stage: str
    """Changes when the matter is worth a second message, such as from "ongoing" to "recovered"."""
    summary: str
    tag: str
    start: float
    end: float | None = None
    incident: Incident | None = None

    def story(self, look: RunView) -> str:
        """A few lines of plain text, in the words of `fp8guard explain`."""
        if self.incident is None:
            return self.summary
        return explain(self.incident, live=look.alive, distributed=look.info.get("world_size", 1) != 1).text


def notices(look: RunView) -> list[Notice]:
    """Oldest first."""
    found = [
        Notice(
            key=one.id,
            stage=one.outcome,
            summary=explain(one).summary,
            tag=f"rule:{one.rule}",
            start=one.start_time,
            end=None if one.outcome == "ongoing" else one.end_time,
            incident=one,
        )
        for one in [*look.incidents, *look.commands]
    ]
    return sorted(found + _process_notices(look), key=lambda notice: notice.start)


def _process_notices(look: RunView) -> list[Notice]:
    found, process, open_ = [], 0, False
    began = look.run_events[0]["time"] if look.run_events else 0.0  # an earlier run's death is no restart
    for event in look.events:
        if event.get("kind") == "start":
            if open_ and event["time"] > began:  # even if it was restarted while no daemon was looking
                text = "The trainer died without closing the run, and was restarted."
                found.append(Notice(f"process-{process}", "dead", text, "status:dead", event["time"]))
            process, open_ = process + 1, True
        elif event.get("kind") == "close":
            open_ = False
    health, state = look.health, look.state
    tag = f"status:{health.status}"
    if health.status == "stalled":
        since = health.step_time or state.get("started", 0.0)
        found.append(Notice(f"stall-{process}-{health.step}", "stalled", health.message, tag, since))
    elif not look.alive and state:
        found.append(
            Notice(f"process-{process}", health.status, health.message, tag, state.get("heartbeat", 0.0))
        )
    return found
