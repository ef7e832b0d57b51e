"""All the charts of one stretch of steps."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fp8guard.incidents.incident import Incident
from fp8guard.incidents.reader import RunReader
from fp8guard.ranges import merged
from fp8guard.record.jsonfiles import Json
from fp8guard.record.series import TensorSeries
from fp8guard.report.charts import layers, lines
from fp8guard.report.charts.heatmaps import ROWS, Suspects, heatmap
from fp8guard.report.charts.lines import POINTS
from fp8guard.rules.catalog import SIGNALS, TENSOR_KINDS

BINS = 200
_LINES = ("loss", "val_loss", "grad_norm", "lr", "tokens_per_second", "precision_gap")
_LOGIT = "layer_attention_logit"
_FINE_LINES = ("loss", "grad_norm")
_FINE_POINTS = 7000
_EXACT_STEPS = 100_000  # a live page that shows more lets the record merge them, which is quicker


@dataclass(frozen=True)
class Detail:
    """A stretch `start <= step < stop`, and what to add to its standard charts."""

    start: int
    stop: int
    signals: Sequence[str] = ()
    """A heatmap of each."""
    layers: Sequence[str] = ()
    """Every signal of each."""
    more_layers: int = 0
    """Also of this many layers that the heatmaps show."""


class Charts:
    def __init__(self, reader: RunReader, incidents: Sequence[Incident]) -> None:
        self._reader, self._incidents = reader, incidents
        names = reader.signal_names()
        self._lines = [name for name in _LINES if name in names]
        self._spans, self._events = reader.precision(), reader.run_events()
        self._tensors = reader.tensors()
        recorded = reader.tensor_signal_names()
        self.signals = [name for name in dict.fromkeys([*SIGNALS, *recorded]) if name in recorded]
        """The tensor signals that the record holds, in the catalogue's order."""
        self.layers = list(dict.fromkeys(layer for layer, _, _ in self._tensors))

    def live(self, detail: Detail) -> list[Json]:
        """For a page that asks again when the reader zooms."""
        return self._views([detail], POINTS if detail.stop - detail.start > _EXACT_STEPS else None, POINTS)

    def offline(self, whole: Detail, close_ups: Sequence[Detail]) -> list[Json]:
        """For a page that must zoom into what it has been given."""
        return self._views([whole, *close_ups], None, _FINE_POINTS)

    def _views(self, details: Sequence[Detail], points: int | None, fine: int) -> list[Json]:
        """Each line is read once for all views, since in a long run even a narrow read is dear."""
        views = [self._view(detail) for detail in details]
        start, stop = min(one.start for one in details), max(one.stop for one in details)
        read = functools.partial(self._reader.run_series, points=points, start=start, stop=stop)
        drawn = {name: read(name) for name in self._lines}
        if "lr" in drawn and (applied := lines.applied(drawn["lr"], read("lr_factor"))):
            drawn["lr"], drawn["schedule"] = applied, drawn["lr"]
        for name, series in drawn.items():
            stretches = fine if name in _FINE_LINES else POINTS
            for view, detail in zip(views, details, strict=True):
                view["lines"][name] = lines.line(series, detail.start, detail.stop, stretches)
        return views

    def _view(self, detail: Detail) -> Json:
        start, stop = detail.start, detail.stop
        inside = [
            (number, incident)
            for number, incident in enumerate(self._incidents, 1)
            if incident.last_step >= start and incident.first_step < stop
        ]
        incidents, switched = [one for _, one in inside], self._switched(start, stop)
        suspects = Suspects(
            first=list(dict.fromkeys(name for one in reversed(incidents) for name in one.layers[:4])),
            blamed={name for one in incidents for name in one.layers},
            origins={one.origin for one in incidents if one.origin},
            bf16={layer: spans["bf16"] for layer, spans in switched.items() if "bf16" in spans},
        )

        @functools.cache
        def read(signal: str) -> TensorSeries:
            return self._reader.tensor_series(
                signal, bins=BINS, start=start, stop=stop, tensors=self._tensors
            )

        def draw(signal: str, kinds: Sequence[str] = ()) -> Json | None:
            return heatmap(read(signal), kinds, suspects, sampled=is_sampled(signal))

        standard = {
            # Only delayed scaling is sure to have the ratio.
            "overflow": draw("overflow_ratio", TENSOR_KINDS) or draw("overflow_fraction", TENSOR_KINDS),
            # Healthy gradients lose far more than healthy inputs, and would drown them.
            "underflow": draw("underflow_fraction", ("input", "weight")),
            "gradient_underflow": draw("underflow_fraction", ("grad_output",)),
        }
        maps = {signal: draw(signal) for signal in detail.signals}
        shown = _shown_layers([*standard.values(), *maps.values()], self.layers)
        chosen = [
            *detail.layers,
            *[name for name in shown if name not in detail.layers][: detail.more_layers],
        ]
        return {
            "start": start,
            "stop": stop,
            "lines": {_LOGIT: lines.worst_line(read(_LOGIT))} if _LOGIT in self.signals else {},
            "marks": lines.marks(inside, max(1, (stop - start) // BINS)),
            "notes": lines.notes(self._events, self._incidents, start, stop),
            **standard,
            "maps": maps,
            "precision": _precision_rows(switched, (stop - start) // POINTS),
            "layers": self._layers(chosen, read, incidents, switched, detail) if stop > start else {},
        }

    def _layers(
        self,
        names: Sequence[str],
        read: Callable[[str], TensorSeries],
        incidents: Sequence[Incident],
        switched: dict[str, dict[str, list[list[int]]]],
        detail: Detail,
    ) -> Json:
        if not names:
            return {}
        start, stop = detail.start, detail.stop
        width, curves = -(-(stop - start) // BINS), {s: layers.curves(read(s), names) for s in self.signals}
        return {
            name: {
                "width": width,
                "signals": {signal: found[name] for signal, found in curves.items() if found[name]},
                "actions": layers.actions(name, incidents, start, stop, width),
                "switched": switched.get(name, {}),
            }
            for name in names
        }

    def _switched(self, start: int, stop: int) -> dict[str, dict[str, list[list[int]]]]:
        """By layer, the latest first, and by precision: the steps that it spent outside its own recipe."""
        found: dict[str, dict[str, list[list[int]]]] = {}
        for span in reversed(self._spans):
            low, high = max(span.start, start), stop if span.stop is None else min(span.stop, stop)
            if low < high:
                found.setdefault(span.layer, {}).setdefault(span.precision, []).append([low, high])
        gap = (stop - start) // POINTS
        return {layer: {to: merged(spans, gap) for to, spans in own.items()} for layer, own in found.items()}


def is_sampled(signal: str) -> bool:
    """A signal that this release does not know may have gaps too."""
    return signal not in SIGNALS or SIGNALS[signal].sampled


def _shown_layers(maps: Sequence[Json | None], layers: Sequence[str]) -> list[str]:
    """Those with a row of their own, then those behind the last rows' cells, then the others."""
    drawn = [one for one in maps if one]
    rows = [label for one in drawn for label in one["labels"][: -1 if one["others"] else None]]
    behind = [
        one["others"][index]
        for one in drawn
        if one["others"]
        for index in np.argsort(-np.array(one["values"][-1], float))[:ROWS]
    ]
    return list(dict.fromkeys([*rows, *behind, *layers]))


def _precision_rows(switched: dict[str, dict[str, list[list[int]]]], gap: int) -> list[Json]:
    """A row for each layer that left its recipe, the latest first if they do not all fit."""
    names = list(switched)
    shown = len(names) if len(names) <= ROWS else ROWS - 1
    groups = [(name, [name]) for name in sorted(names[:shown])]
    if rest := names[shown:]:
        groups.append((f"{len(rest):,} more layers", rest))
    rows = []
    for label, members in groups:
        spans: dict[str, list[list[int]]] = {}
        for to, own in (pair for name in members for pair in switched[name].items()):
            spans[to] = merged(spans.get(to, []) + own, gap)
        bf16 = spans.pop("bf16", [])
        rows.append({"label": label, "spans": bf16, **({"recipes": spans} if spans else {})})
    return rows
