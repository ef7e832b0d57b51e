"""Is the run healthy, which layer went wrong, and what did the guard do: one answer for every view."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fp8guard.incidents.concerns import Concern
from fp8guard.incidents.incident import Incident, by_process, name_layers
from fp8guard.incidents.saved import Saved, newest
from fp8guard.record.ages import HEARTBEAT_SECONDS, Ages
from fp8guard.record.jsonfiles import Json, jsonable, number
from fp8guard.record.table import Array

STATUSES = ("healthy", "incident", "stalled", "dead", "finished", "stopped")
PAUSED = "Paused"
STALL_SECONDS = 60.0
STARTUP_SECONDS = 600.0  # the first steps may compile
RECENT_STEPS = 128
_SIGTERM_STEPS = 100  # a program that trains on for longer has ignored the signal
_SPEED = ("step_seconds", "tokens_per_second", "mfu")
_BAD = ("stalled", "dead", "stopped")
_ATTENTION = ("stalled", "incident", "dead", "stopped", "unreadable", "finished")


@dataclass(frozen=True)
class LayerHealth:
    """A layer's worst readings over the last `RECENT_STEPS` steps. None is missing."""

    layer: str
    precision: str  # "fp8", "bf16", a safer recipe, or "plain" for a module that is no FP8 layer
    overflow_ratio: float | None
    underflow_fraction: float | None
    blamed: bool  # named by an incident in those steps
    origin: bool = False  # of such an incident: the other layers that it names are victims


@dataclass(frozen=True)
class Health:
    run: str
    status: str
    """One of `STATUSES`. A trainer that ended with an exception is "dead" too. A live run is "incident"
    while one is open, and while it has `concerns`."""
    message: str
    """The status and the concerns, as sentences."""
    mode: str | None
    step: int | None
    step_time: float | None
    """When the last step ended, in seconds since the epoch."""
    signals: dict[str, float]
    """The latest value of every run signal. A dead or stalled run has no speed."""
    totals: dict[str, float]
    """steps, loss_spikes, overflow_steps, nonfinite_steps, tokens, step_seconds and guard_seconds.
    Only a large overflow counts."""
    layers: int
    bf16_layers: tuple[str, ...]
    worst_layers: tuple[LayerHealth, ...]
    actions: dict[str, int]
    """How often each action was taken, by rules and by hand."""
    observed_actions: dict[str, int]
    """What observe mode would have done."""
    steps_lost: int
    incidents: int
    last_incident: Incident | None
    problems: tuple[str, ...]
    """Damage to the directory, and data that could not be recorded."""
    tone: str = "good"
    """One of "good", "warn" (it needs a look) or "bad" (it is not training, and has not finished)."""
    title: str = ""
    """The verdict in a word or three."""
    concerns: tuple[Concern, ...] = ()
    settled: tuple[str, ...] = ()
    """The ids of the alerts whose signal is back within bounds."""
    error: str | None = None
    """The exception that ended the trainer."""
    idle_seconds: float | None = None
    """Since the last step."""
    recipes: dict[str, str] = field(default_factory=dict)
    """The layers that the guard has moved to a safer recipe, such as "mxfp8", and not on to BF16."""
    attention_clip: Json = field(default_factory=dict)
    """Empty until it has started. Then `on`, `since`, why it `ended`, `heads` scaled and layers `refused`."""
    clipped_share: float | None = None
    """Of the values sampled in the last `RECENT_STEPS` steps. It is read only with `worst_layers`."""
    checkpoints: tuple[Saved, ...] = ()
    """The newest few, the trainer's and the guard's. The newest comes first."""
    good_checkpoint: Saved | None = None
    """The newest good one."""
    attention_logit: float | None = None
    """The largest of the last `RECENT_STEPS` steps. Likewise read only with `worst_layers`."""
    judges_late: bool | None = None
    """Whether steps are judged while the next one runs. None if the run does not say."""
    waits: str | None = None
    """Otherwise, why the guard waits for the GPU before each update."""

    @property
    def live(self) -> bool:
        return self.status in ("healthy", "incident", "stalled")

    def to_json(self) -> Json:
        """Strict JSON data. The last incident has its summary in place of its journal lines."""
        incident = self.last_incident
        brief = incident and {**vars(incident), "summary": incident.summary}
        if brief:
            del brief["events"]
        data: Json = jsonable({**vars(self), "last_incident": brief})
        return data


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(0, seconds):.0f} s"


def judge(
    state: Json,
    alive: bool,
    incidents: Sequence[Incident],
    ages: Ages,
    stall_seconds: float | None,
    *,
    concerned: bool,
    terminated: bool,
) -> tuple[str, str]:
    """The status, and a sentence that says why."""
    step, ended = state.get("step"), state.get("status")
    at = "before its first step" if step is None else f"at step {step}"
    if not state:  # its file is damaged or gone
        at = "at an unknown step"
    stops = [event for one in incidents for event in one.events if event["action"] == "stop"]
    by_rule = ended == "stopped" and stops and stops[-1]["step"] >= (step or 0)
    if terminated and ended in ("finished", "stopped") and not by_rule:
        return (
            "stopped",
            f"The run was ended {at} by SIGTERM, as a scheduler sends at a time limit or preemption.",
        )
    if ended == "finished":
        return "finished", f"The run finished {at}."
    if ended == "stopped":
        why = f" by rule {stops[-1]['rule']}" if by_rule else ""
        return "stopped", f"The run was stopped {at}{why}."
    if ended == "failed":
        error = f": {str(state['error']).removesuffix('.')}" if state.get("error") else ""
        return "dead", f"The trainer ended with an error {at}{', after SIGTERM' * terminated}{error}."
    if not alive:
        silent = ages.heartbeat
        seen = f" It was last seen {duration(silent)} ago." if math.isfinite(silent) else ""
        why = "It left no error, as after a kill by the scheduler or for want of memory: see the job's log."
        why = "It had received SIGTERM, and was ended before it could save." if terminated else why
        return "dead", f"The trainer died {at}, without closing the run.{seen} {why}"
    if stall_seconds is None:
        # An evaluation that comes again is no stall, but one earlier hang must not hide the next for long.
        stall_seconds = max(_usual_wait(state), 2 * number(state.get("slowest_step_seconds"), 0.0))
    if ages.step > stall_seconds:
        text = f"The trainer is alive but has taken no step for {duration(ages.step)}, {at}."
        if ages.heartbeat >= HEARTBEAT_SECONDS:
            text += " Its heartbeat is late too: check the file system and the hosts' clocks."
        return "stalled", text
    training = "Waiting for the first step." if step is None else f"Training {at}."
    waiting = step is not None and ages.step >= STALL_SECONDS / 2
    if waiting:
        training = f"The last step, {step}, ended {duration(ages.step)} ago."
    if waiting and is_paused(state, ages):
        training += f" The run counts as stalled after {duration(stall_seconds)}."
    if ongoing := _ongoing(incidents):
        where = f" in {name_layers(ongoing.layers, 1)}" if ongoing.layers else ""
        return (
            "incident",
            f"{training} The incident of step {ongoing.first_step} is open: {ongoing.rule}{where}.",
        )
    if concerned:
        return "incident", training
    return "healthy", training if step is None or waiting else f"Training normally {at}."


def _usual_wait(state: Json) -> float:
    floor = STARTUP_SECONDS if state.get("step") == state.get("first_step") else STALL_SECONDS
    return max(
        floor, 5 * number(state.get("usual_step_seconds", state.get("run", {}).get("step_seconds")), 0.0)
    )


def is_paused(state: Json, ages: Ages) -> bool:
    """Whether a live run has gone without a step for longer than its usual pace explains."""
    return ages.step > _usual_wait(state)


def was_terminated(state: Json, events: Sequence[Json]) -> bool:
    """Whether SIGTERM came shortly before the last step. Earlier releases named it only on a checkpoint."""
    saves = (line for line in by_process(events)[-1] if line.get("kind") == "checkpoint")
    steps = [line["step"] for line in saves if str(line.get("message")).endswith("(SIGTERM)")]
    at = state.get("sigterm_step", max(steps, default=None))
    return at is not None and bool(state.get("step", 0) <= at + _SIGTERM_STEPS)


def where_to_resume(checkpoints: Sequence[Saved], *, terminated: bool) -> str:
    """SIGTERM says nothing against the last steps, though no healthy ones could follow their checkpoint."""
    if (saved := newest(checkpoints, "good", *["suspect"] * terminated)) is None:
        return "The guard knows of no good checkpoint."
    opening = "Resume from the checkpoint" if terminated else "The newest good checkpoint is that"
    return f"{opening} of step {saved.step}: {saved.path}."


def _ongoing(incidents: Sequence[Incident]) -> Incident | None:
    return next((one for one in reversed(incidents) if one.outcome == "ongoing"), None)


def headline(
    status: str, incidents: Sequence[Incident], concerns: Sequence[Concern], *, paused: bool
) -> tuple[str, str]:
    """The tone and the title."""
    if status in _BAD:
        return "bad", status.capitalize()
    if (ongoing := _ongoing(incidents)) and (set(ongoing.actions) != {"alert"} or not concerns):
        return "warn", "Incident"
    unresolved = any(one.outcome == "unresolved" for one in incidents[-1:])
    if concerns or unresolved or not all(one.applied for one in incidents):
        return "warn", "Finished, needs a look" if status == "finished" else "Needs a look"
    return "good", PAUSED if paused and status == "healthy" else status.capitalize()


def latest_signals(state: Json, status: str) -> dict[str, float]:
    gone = _SPEED if status in ("dead", "stalled") else ()
    return {name: value for name, value in state.get("run", {}).items() if name not in gone}


def applied_rate(signals: Mapping[str, float]) -> float | None:
    """The signal `lr` is the schedule's."""
    return signals["lr"] * signals.get("lr_factor", 1.0) if "lr" in signals else None


def moved_recipes(state: Json) -> dict[str, str]:
    bf16 = set(state.get("bf16_layers", ()))
    return {layer: name for layer, name in state.get("recipes", {}).items() if layer not in bf16}


def troubled_first(run: Json) -> tuple[bool, int, str]:
    """The order of a list of runs, for `Health.to_json` and for an entry that says "unreadable"."""
    status = run["status"]
    return run.get("tone") == "good", _ATTENTION.index(status) if status in _ATTENTION else 1, run["run"]


def severity(overflow_ratio: Array, underflow_fraction: Array) -> Array:
    """One scale for both ways to fail, on which 1 is serious: an overflow ratio of 16, or 60% underflow."""
    with np.errstate(divide="ignore", invalid="ignore"):
        score = np.fmax(np.log2(overflow_ratio.astype(float)) / 4, underflow_fraction / 0.6)
    ranked: Array = np.nan_to_num(score, nan=-1e3, posinf=1e3, neginf=-1e3)
    return ranked


def rank_layers(
    layers: Sequence[str], peaks: Mapping[str, Array], state: Json, recent: Sequence[Incident], most: int
) -> tuple[LayerHealth, ...]:
    """The `most` worst layers: origins, those that incidents name, those in BF16, then by their readings."""
    overflow, underflow = peaks["overflow_ratio"], peaks["underflow_fraction"]
    score = severity(overflow, underflow)
    demoted: dict[str, str] = state.get("recipes", {}) | dict.fromkeys(state.get("bf16_layers", ()), "bf16")
    named, origins = {layer for one in recent for layer in one.layers}, {one.origin for one in recent}
    guarded = set(state.get("layers", ()))

    def precision(i: int) -> str:
        if layers[i] in demoted:
            return demoted[layers[i]]
        return "plain" if layers[i] not in guarded and np.isnan([overflow[i], underflow[i]]).all() else "fp8"

    def urgency(i: int) -> tuple[bool, bool, bool, float]:
        return layers[i] not in origins, layers[i] not in named, layers[i] not in demoted, -score[i]

    listed = [i for i in range(len(layers)) if layers[i] in named or precision(i) != "plain"]
    return tuple(
        LayerHealth(
            layer=layers[i],
            precision=precision(i),
            overflow_ratio=None if np.isnan(overflow[i]) else float(overflow[i]),
            underflow_fraction=None if np.isnan(underflow[i]) else float(underflow[i]),
            blamed=layers[i] in named,
            origin=layers[i] in origins,
        )
        for i in sorted(listed, key=urgency)[:most]
    )
