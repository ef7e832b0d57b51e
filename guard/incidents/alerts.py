"""Which alerts still stand. Rules cool down and get used to a level, so the recorded signal decides."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fp8guard.incidents.incident import QUIET_STEPS, Incident, targets, was_applied
from fp8guard.record.jsonfiles import Json, number
from fp8guard.record.reader import RecordReader
from fp8guard.record.table import LOW_IS_WORST, worst
from fp8guard.rules.catalog import BLINDNESS_SIGNALS, SIGNALS, blames_device

_STEPS_READ = 2048
_BINS = 256
_TENSOR_READINGS, _RUN_READINGS = 3, 16  # their median counts, so that one odd step changes nothing
# One update shows these and also hides them, so a calm reading afterwards proves nothing.
_SHOWN_ONCE = ("layer_master_error", "layer_update_excess", "layer_broken_moments")


@dataclass(frozen=True)
class Alert:
    line: Json
    incident: str
    """Its id."""
    reading: float
    """Of the line's `subject`, lately. NaN if the record cannot tell."""
    stands: bool


def unanswered_alerts(
    record: RecordReader, state: Json, events: Sequence[Json], incidents: Sequence[Incident]
) -> Iterator[Alert]:
    step, clip = state.get("step", 0), state.get("attention_clip", {})
    moved = {*state.get("bf16_layers", ()), *state.get("recipes", ())}
    repeated = {str(line.get("repeats")): line["step"] for line in events if line.get("kind") == "repeat"}
    for one, line in _unanswered(incidents):
        if line["step"] > step + QUIET_STEPS:  # a restart has taken its step back
            continue
        if "layer_attention_logit" in line["signals"] and clip.get("on") and not clip["refused"]:
            continue
        treated = bool(line["layers"]) and moved.issuperset(line["layers"])
        spoke, cooldown = max(line["step"], repeated.get(line["rule"], 0)), line.get("cooldown", 0)
        cooling = cooldown > QUIET_STEPS and step <= spoke + cooldown + QUIET_STEPS and not treated
        value, limit = number(line.get("value")), number(line.get("threshold"))
        sign, reading = -1 if line["subject"] in LOW_IS_WORST else 1, math.nan
        if sign * value >= sign * limit and _record_follows(record, line):
            # A repeat names no layers, so while it is fresh every layer is looked at.
            layers = () if cooling and spoke > line["step"] else line["layers"]
            since = _switched_at(events, line["layers"]) + 1 if treated else line["step"]
            reading = _level(record, str(line["subject"]), layers, max(since, step + 1 - _STEPS_READ), step)
        if math.isnan(reading):
            stands = cooling
        else:
            # A rule often asks for growth too, and its plain limit may lie below this tensor's healthy level.
            bound = limit if cooling or math.isinf(value) else (limit + value) / 2
            stands = reading == value or sign * reading > sign * bound
        yield Alert(line, one.id, reading, stands)


def _unanswered(incidents: Sequence[Incident]) -> list[tuple[Incident, Json]]:
    """The latest alert of each rule that did nothing else."""
    found: dict[str, tuple[Incident, Json]] = {}
    for one in incidents:
        if one.actions.get("rollback") and one.applied:
            found = {rule: pair for rule, pair in found.items() if "loss" not in pair[1]["signals"]}
        if set(one.actions) != {"alert"} or one.outcome == "raised":
            continue
        for line in one.events:
            if line["action"] == "alert" and not _is_its_own_concern(line["signals"]):
                found[line["rule"]] = one, line
    return list(found.values())


def _is_its_own_concern(signals: Sequence[str]) -> bool:
    return blames_device(signals) or any(name in BLINDNESS_SIGNALS for name in signals)


def _record_follows(record: RecordReader, line: Json) -> bool:
    """Whether its readings can end this alert. Of ranks that hold the same layer, only the first records."""
    signal, step = str(line["subject"]), line["step"]
    if signal in _SHOWN_ONCE:
        return False
    if not line.get("rank") or signal not in SIGNALS or SIGNALS[signal].scope == "run":
        return True
    beyond = _level(record, signal, line["layers"], step, step) - number(line["threshold"])
    return beyond <= 0 if signal in LOW_IS_WORST else beyond >= 0


def _switched_at(events: Sequence[Json], layers: Sequence[str]) -> int:
    switches = (line for line in events if line["action"] in ("bf16", "recipe") and was_applied(line))
    own = (line["step"] for line in switches if not targets(line) or set(layers) & set(targets(line)))
    return int(max(own, default=0))


def _level(record: RecordReader, signal: str, layers: Sequence[str], first: int, last: int) -> float:
    """Its latest level in these steps. For a tensor signal, that of the worst of `layers`, or of all."""
    if signal not in SIGNALS or SIGNALS[signal].scope == "run":
        values = record.run_series(signal, start=first, stop=last + 1).values
        return float(np.median(values[-_RUN_READINGS:])) if len(values) else math.nan
    tensors = [name for name in record.tensors() if not layers or name[0] in layers]
    table = record.tensor_series(signal, bins=_BINS, start=first, stop=last + 1, tensors=tensors).values
    measured = table.T[~np.isnan(table).all(axis=0)]
    levels = [np.median(row[~np.isnan(row)][-_TENSOR_READINGS:]) for row in measured]
    return float(worst(signal).reduce(levels, initial=np.nan))
