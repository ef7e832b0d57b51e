"""Everything that looks at a run reads it through `RunReader`."""

import os
from collections.abc import Sequence

import numpy as np

from fp8guard.incidents import concerns, grouping, health
from fp8guard.incidents import incident as incidents
from fp8guard.incidents.alerts import unanswered_alerts
from fp8guard.incidents.health import Health, LayerHealth
from fp8guard.incidents.incident import Incident
from fp8guard.incidents.levels import LossHistory
from fp8guard.incidents.overflow import OverflowSteps, clipped_share
from fp8guard.incidents.saved import newest, recent_checkpoints
from fp8guard.record.jsonfiles import Json
from fp8guard.record.reader import RecordReader
from fp8guard.record.state import run_started


class RunReader(RecordReader):
    """A run's record, with the incidents and the health that follow from it.

    A process that begins at step 0 begins a new run. Only `events` and `earlier_incidents` tell of the old.
    `stall_seconds` replaces the limit that `health` derives from the time that steps take.
    """

    def __init__(
        self, run_dir: str | os.PathLike[str], *, stall_seconds: float | None = None, place: str = ""
    ) -> None:
        super().__init__(run_dir, place=place)
        self._stall_seconds = stall_seconds
        self._grouped: tuple[object, list[Incident]] = (None, [])
        self._overflow = OverflowSteps(self)
        self._losses = LossHistory(lambda: self.run_series("loss"))

    def run_events(self) -> list[Json]:
        """`events` without those of earlier runs in this directory."""
        return self._split_events(self.state())[1]

    def _split_events(self, state: Json) -> tuple[list[Json], list[Json]]:
        return grouping.split_runs(self._events_with(state), run_started(state))

    def incidents(self, *, by_hand: bool = False) -> list[Incident]:
        """The run's journal grouped into incidents, oldest first. `by_hand` adds what people commanded."""
        state, alive, _ = self._look()
        return self._incidents(self._split_events(state)[1], state, alive, by_hand=by_hand)

    def earlier_incidents(self) -> list[Incident] | None:
        """Those of earlier runs in this directory, or None if there was no earlier run."""
        earlier, _ = self._split_events(self.state())
        return grouping.group(earlier, None, running=False) if earlier else None

    def _incidents(self, events: list[Json], state: Json, alive: bool, *, by_hand: bool) -> list[Incident]:
        latest = max((event["step"] for event in events), default=0)
        step = min(state.get("step", 0), latest + incidents.QUIET_STEPS + 1)  # later steps change nothing
        key = (len(events), events[-1:], state.get("folds"), step, alive)
        with self._mutex:
            if key != self._grouped[0]:
                self._grouped = (key, grouping.group(events, step, running=alive))
            found = self._losses.judged(self._grouped[1], events, state, running=alive)
        return [one for one in found if by_hand or one.outcome != "commanded"]

    def health(self, worst_layers: int = 5) -> Health:
        """The summary behind `fp8guard status`, the page and the metrics.

        With `worst_layers=0` it reads no tensor signals, which is quick enough to do every second.
        """
        state, alive, ages = self._look()
        _, events = self._split_events(state)
        found = self._incidents(events, state, alive, by_hand=False)
        alerts = list(unanswered_alerts(self, state, events, found))
        standing = concerns.standing(state, events, found, alerts)
        terminated, saved = (
            health.was_terminated(state, events),
            recent_checkpoints(self.path, run_started(state)),
        )
        status, message = health.judge(
            state, alive, found, ages, self._stall_seconds, concerned=bool(standing), terminated=terminated
        )
        if status in ("dead", "stopped") and (saved or terminated):
            message += f" {health.where_to_resume(saved, terminated=terminated)}"
        tone, title = health.headline(status, found, standing, paused=health.is_paused(state, ages))
        stop, clipped, logit = max(0, state.get("step", 0)) + 1, None, None
        layers, worst = state.get("layers", []), tuple[LayerHealth, ...]()
        if worst_layers:
            self.signal_names()  # notices damage
            layers = self.layers()
            worst = self._worst_layers(layers, state, found, worst_layers)
            start = max(0, stop - health.RECENT_STEPS)
            clipped = clipped_share(self, start, stop)
            logits = self.tensor_series("layer_attention_logit", bins=1, start=start, stop=stop).values
            logit = None if np.isnan(logits).all() else float(np.nanmax(logits))
        mode = state.get("mode") or self.info().get("mode")
        return Health(
            run=self.name,
            status=status,
            message=" ".join([message, *(concern.text for concern in standing)]),
            mode=str(mode) if mode else None,
            step=state.get("step"),
            step_time=state.get("step_time"),
            signals=health.latest_signals(state, status),
            totals=self._overflow.totals(state, running=alive),
            layers=len(layers),
            bf16_layers=tuple(state.get("bf16_layers", ())),
            worst_layers=worst,
            actions=incidents.count_actions(filter(incidents.was_applied, events), by_rollbacks=True),
            observed_actions=incidents.count_actions(
                e for e in events if not (e["action"] and incidents.was_applied(e))
            ),
            steps_lost=incidents.total(events, "steps_lost"),
            incidents=len(found),
            last_incident=found[-1] if found else None,
            problems=tuple(self._problems(state)),
            recipes=health.moved_recipes(state),
            attention_clip=state.get("attention_clip", {}),
            clipped_share=clipped,
            checkpoints=saved,
            good_checkpoint=newest(saved, "good"),
            attention_logit=logit,
            judges_late=state["waits"] is None if "waits" in state else None,
            waits=str(state["waits"]) if state.get("waits") else None,
            tone=tone,
            title=title,
            concerns=tuple(standing),
            settled=tuple(one.incident for one in alerts if not one.stands and not np.isnan(one.reading)),
            error=str(state["error"]) if state.get("error") else None,
            idle_seconds=ages.step if "step" in state else None,
        )

    def _worst_layers(
        self, layers: Sequence[str], state: Json, found: Sequence[Incident], most: int
    ) -> tuple[LayerHealth, ...]:
        stop = state.get("step", 0) + 1
        start = max(0, stop - health.RECENT_STEPS)
        recent = [one for one in found if one.last_step >= start and one.first_step <= stop]
        layers = list(
            dict.fromkeys([*layers, *(one.origin or one.layers[0] for one in recent if one.layers)])
        )
        peaks = {}
        for signal in ("overflow_ratio", "underflow_fraction"):
            names, values = self.tensor_series(signal, bins=1, start=start, stop=stop).by_layer()
            known = dict(zip(names, np.fmax.reduce(values, axis=0, initial=np.nan), strict=True))
            peaks[signal] = np.array([known.get(layer, np.nan) for layer in layers])
        return health.rank_layers(layers, peaks, state, recent, most)
