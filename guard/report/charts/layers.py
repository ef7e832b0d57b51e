"""All that the record holds of one layer."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from fp8guard.incidents.explanation.actions import describe
from fp8guard.incidents.incident import Incident, by_hand, first_step, targets, was_applied
from fp8guard.incidents.words import sentence
from fp8guard.record.jsonfiles import Json
from fp8guard.record.series import TensorSeries
from fp8guard.record.table import worst
from fp8guard.report.page import plain
from fp8guard.rules.catalog import ACTION_SPECS

_MOST_PARTS = 3  # more, such as a layer's experts, are drawn as their worst


def curves(series: TensorSeries, layers: Iterable[str]) -> dict[str, list[Json]]:
    """By layer, a curve for each tensor that has a reading."""
    columns: dict[str, dict[str, list[int]]] = {layer: {} for layer in layers}
    for index in np.flatnonzero(~np.isnan(series.values).all(axis=0)).tolist():
        layer, kind, _ = series.tensors[index]
        if layer in columns:
            columns[layer].setdefault(kind, []).append(index)
    return {
        layer: [curve for kind, indices in kinds.items() for curve in _of_kind(series, kind, indices)]
        for layer, kinds in columns.items()
    }


def _of_kind(series: TensorSeries, kind: str, indices: Sequence[int]) -> list[Json]:
    if len(indices) > _MOST_PARTS:
        parts = {f"worst of {len(indices)}": worst(series.signal).reduce(series.values[:, indices], axis=1)}
    else:
        parts = {series.tensors[index][2]: series.values[:, index] for index in indices}
    return [{"kind": kind, "part": part, "values": plain(values, digits=4)} for part, values in parts.items()]


def actions(layer: str, incidents: Iterable[Incident], start: int, stop: int, width: int) -> list[Json]:
    """What was done to this layer or to the whole run: one of each action in each `width` steps."""
    found: dict[tuple[int, str], Json] = {}
    for incident in incidents:
        for event in incident.events:
            step = max(start, first_step(event))
            if (
                event["action"] in ACTION_SPECS
                and step < stop
                and event["step"] >= start
                and _touches(event, layer)
            ):
                label = event["action"] if was_applied(event) else f"would {event['action']}"
                said = describe(replace(incident, events=(event,)))
                text = sentence(said if by_hand(event) else f"{said} ({event['rule']})")
                found.setdefault((step // width, label), {"step": step, "label": label, "text": text})
    return sorted(found.values(), key=lambda action: action["step"])


def _touches(event: Json, layer: str) -> bool:
    if event["action"] == "alert":
        return layer in event["layers"]
    spec = ACTION_SPECS.get(event["action"])
    return not (spec and spec.takes_layers and targets(event)) or layer in targets(event)
