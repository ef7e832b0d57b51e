"""Whether the loss came back after an incident. Rules fall silent on a level that they have got used to."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fp8guard.incidents.incident import QUIET_STEPS, Incident, LossLevels
from fp8guard.record.jsonfiles import Json
from fp8guard.record.series import RunSeries
from fp8guard.record.state import loss_threshold
from fp8guard.rules.loss_threshold import LEVEL_STEPS, LossThreshold, noise_of

_WINDOW = 8
_FEWEST = 3


def acceptance(incident: Incident) -> Json | None:
    """The line on which the guard took a higher loss as the new level, unless it rolled back after all."""
    deciding = [e for e in incident.events if e.get("accepted") or e["action"] == "rollback"]
    return deciding[-1] if deciding and deciding[-1]["action"] != "rollback" else None


class LossHistory:
    """Remembers what it has measured, so that it reads the loss only in the steps after an incident."""

    def __init__(self, read: Callable[[], RunSeries]) -> None:
        self._read = read
        self._known: dict[tuple[str, int], tuple[LossLevels | None, bool, int | None]] = {}

    def judged(
        self, incidents: Sequence[Incident], events: Sequence[Json], state: Json, *, running: bool
    ) -> list[Incident]:
        """With their `loss`, and with the outcome "raised" where it stayed high."""
        read, found, step = functools.cache(self._read), [], state.get("step")
        # What follows a restart or an announced change says nothing about an earlier incident.
        breaks = [event["time"] for event in events if event.get("kind") in ("start", "expect-change")]
        for one in incidents:
            if not _may_move_the_loss(one):
                found.append(one)
                continue
            levels, final, at = self._known.get((one.id, one.last_step), (None, False, -1))
            if not final and at != step:
                until = min((time for time in breaks if time > one.end_time), default=math.inf)
                levels, final = _measure(one, read(), until, loss_threshold(state))
                self._known[one.id, one.last_step] = levels, final, step
            found.append(_with_levels(one, levels, waiting=running and not final))
        return found


def _may_move_the_loss(incident: Incident) -> bool:
    """An alert on anything else would get the blame for a rise that it merely came before."""
    acts = [event for event in incident.events if event["action"]]
    return incident.outcome != "commanded" and any(
        event["action"] != "alert" or "loss" in event["signals"] for event in acts
    )


def _with_levels(incident: Incident, levels: LossLevels | None, *, waiting: bool) -> Incident:
    if levels is None:
        return incident
    outcome, step = incident.outcome, incident.recovered_step
    if not levels.came_back and outcome != "stopped":
        if acceptance(incident) or (outcome in ("recovered", "quiet") and not waiting):
            outcome, step = "raised", None
        elif outcome in ("recovered", "quiet"):
            outcome, step = "ongoing", None
    return dataclasses.replace(incident, loss=levels, outcome=outcome, recovered_step=step)


def _measure(
    incident: Incident, loss: RunSeries, until: float, threshold: LossThreshold
) -> tuple[LossLevels | None, bool]:
    """The levels, and whether later steps can no longer change them."""
    first = int(np.searchsorted(loss.last_steps, incident.first_step))
    last = int(np.searchsorted(loss.steps, incident.last_step, "right"))
    horizon = QUIET_STEPS + incident.steps_lost  # a rollback has those steps to take again
    own = loss.times[first : last + horizon] < until
    final = len(own) >= last + horizon - first or math.isfinite(until)
    values = np.where(own, loss.values[first : last + horizon], np.nan)
    before, peaks, after = (
        part[np.isfinite(part)]
        for part in (
            loss.values[max(0, first - LEVEL_STEPS) : first],
            np.where(own, loss.high[first : last + horizon], np.nan)[: last - first],
            values[last - first :],
        )
    )
    if len(before) < _FEWEST or not len(peaks) + len(after):
        return None, final
    level = float(np.median(before))
    # The level afterwards is a median of several steps, which has about half their noise.
    bar = level + threshold.margin(level, noise_of(before.tolist()) / 2)
    peak = float(peaks.max()) if len(peaks) else math.nan
    if len(after) < _FEWEST:  # too few to contradict the guard
        latest = float(np.median(values[np.isfinite(values)][-_FEWEST:]))
        return LossLevels(level, peak, latest, bar, came_back=not acceptance(incident)), final
    medians = np.median(sliding_window_view(after, min(_WINDOW, len(after))), axis=1)
    back = medians[medians <= bar]
    levels = LossLevels(level, peak, float(back[0] if len(back) else medians[-1]), bar, bool(len(back)))
    return levels, final or (levels.came_back and len(after) >= _WINDOW)
