"""A stretch of a run, thinned to what a screen can show without losing a one-step peak."""

from collections.abc import Sequence

import numpy as np

from fp8guard.dashboards.page import plain, thinned
from fp8guard.record import Incident, RunReader, RunSeries, TensorSeries
from fp8guard.record.jsonfiles import Json
from fp8guard.record.table import Array

POINTS = 1000
BINS = 200
ROWS = 16
_LINES = ("loss", "val_loss", "grad_norm", "lr", "tokens_per_second", "precision_gap")
_URGENCY = ("commanded", "recovered", "quiet", "raised", "unresolved", "ongoing", "stopped")


class Charts:
    def __init__(self, reader: RunReader, incidents: Sequence[Incident]) -> None:
        self._reader, self._incidents = reader, incidents
        names = reader.signal_names()
        self._lines = [name for name in _LINES if name in names]
        self._spans = reader.precision()

    def between(self, start: int, stop: int) -> Json:
        return self._views([(start, stop)], POINTS)[0]

    def close_ups(self, windows: Sequence[tuple[int, int]]) -> list[Json]:
        return self._views(windows, None) if windows else []

    def _views(self, windows: Sequence[tuple[int, int]], points: int | None) -> list[Json]:
        """Each line is read once for all windows, since in a long run even a narrow read is dear."""
        views = [self._view(*window) for window in windows]
        start, stop = min(start for start, _ in windows), max(stop for _, stop in windows)
        for name in self._lines:
            series = self._reader.run_series(name, points=points, start=start, stop=stop)
            for view, window in zip(views, windows, strict=True):
                view["lines"][name] = _line(series, *window)
        return views

    def _view(self, start: int, stop: int) -> Json:
        inside = [
            (number, incident)
            for number, incident in enumerate(self._incidents, 1)
            if incident.last_step >= start and incident.first_step < stop
        ]
        blamed = list(dict.fromkeys(name for _, one in reversed(inside) for name in one.layers[:4]))
        overflow = self._tensors("overflow_ratio", start, stop)
        if np.isnan(overflow.values).all():  # only delayed scaling is sure to have it
            overflow = self._tensors("overflow_fraction", start, stop)
        underflow = self._tensors("underflow_fraction", start, stop)
        return {
            "start": start,
            "stop": stop,
            "lines": {},
            "marks": _marks(inside, max(1, (stop - start) // BINS)),
            "overflow": _heatmap(overflow, ("input", "weight", "grad_output"), blamed),
            # Healthy gradients lose far more than healthy inputs, and would drown them.
            "underflow": _heatmap(underflow, ("input", "weight"), blamed),
            "gradient_underflow": _heatmap(underflow, ("grad_output",), blamed),
            "precision": self._precision(start, stop),
        }

    def _tensors(self, signal: str, start: int, stop: int) -> TensorSeries:
        return self._reader.tensor_series(signal, bins=BINS, start=start, stop=stop)

    def _precision(self, start: int, stop: int) -> list[Json]:
        """A row for each layer that left FP8, the latest first if they do not all fit."""
        by_layer: dict[str, list[tuple[int, int]]] = {}
        for span in reversed(self._spans):
            low, high = max(span.start, start), stop if span.stop is None else min(span.stop, stop)
            if low < high:
                by_layer.setdefault(span.layer, []).append((low, high))
        layers = list(by_layer)
        shown = len(layers) if len(layers) <= ROWS else ROWS - 1
        rows = [(layer, by_layer[layer]) for layer in sorted(layers[:shown])]
        if rest := layers[shown:]:
            rows.append((f"{len(rest):,} more layers", [span for name in rest for span in by_layer[name]]))
        gap = (stop - start) // POINTS
        return [{"label": label, "spans": _joined(spans, gap)} for label, spans in rows]


def _line(series: RunSeries, start: int, stop: int) -> Json:
    inside = slice(np.searchsorted(series.last_steps, start), np.searchsorted(series.steps, stop))
    first, last, low, high = (a[inside] for a in (series.steps, series.last_steps, series.low, series.high))
    # A merged point becomes its two extremes, so that the line covers all that its steps did.
    keep = np.stack([low != high, np.ones(len(low), bool)], axis=1)
    broken = first[series.nonfinite[inside]]
    _, distinct = np.unique(broken // max(1, (stop - start) // POINTS), return_index=True)
    return {
        **thinned(np.stack([first, last], axis=1)[keep], np.stack([low, high], axis=1)[keep]),
        "nonfinite": broken[distinct].tolist(),
        "width": int((last - first).max(initial=0)) + 1,
    }


def _joined(spans: list[tuple[int, int]], gap: int) -> list[list[int]]:
    joined: list[list[int]] = []
    for low, high in sorted(spans):
        if joined and low <= joined[-1][1] + gap:
            joined[-1][1] = max(joined[-1][1], high)
        else:
            joined.append([low, high])
    return joined


def _marks(incidents: Sequence[tuple[int, Incident]], width: int) -> list[Json]:
    """One mark for the incidents of each `width` steps, after the most urgent of them."""
    groups: dict[int, list[tuple[int, Incident]]] = {}
    for number, incident in incidents:
        groups.setdefault(incident.first_step // width, []).append((number, incident))
    marks = []
    for group in groups.values():
        number, one = max(group, key=lambda pair: _URGENCY.index(pair[1].outcome))
        mark = {"number": number, "step": one.first_step, "rule": one.rule, "actions": list(one.actions)}
        marks.append({**mark, "outcome": one.outcome, "others": len(group) - 1})
    return marks


def _heatmap(series: TensorSeries, kinds: Sequence[str], blamed: Sequence[str]) -> Json | None:
    """A row each for the worst layers, and one for the rest: a thousand rows would hide any one of them."""
    layers, values = series.by_layer(kinds)
    if np.isnan(values).all():
        return None
    rows: Array = values.T
    labels, named, others = layers, set(blamed), list[str]()
    if len(layers) > ROWS:
        peaks = np.nan_to_num(np.fmax.reduce(rows, axis=1), nan=-1.0)
        position = {layer: index for index, layer in enumerate(layers)}
        suspects = [position[layer] for layer in blamed if layer in position][: ROWS // 2]
        worst = np.argsort(-peaks, kind="stable")[:ROWS].tolist()
        chosen = sorted(list(dict.fromkeys(suspects + worst))[: ROWS - 1])
        rest = np.setdiff1d(np.arange(len(layers)), chosen)
        worst_of_rest = rest[np.nan_to_num(rows[rest], nan=-1.0).argmax(axis=0)]
        others = [layers[index] for index in worst_of_rest]
        rows = np.vstack([rows[chosen], rows[worst_of_rest, np.arange(rows.shape[1])]])
        labels = [*(layers[index] for index in chosen), f"worst of {len(layers) - len(chosen):,} others"]
    return {
        "signal": series.signal,
        "labels": labels,
        "blamed": [label in named for label in labels],
        "others": others,  # the layer behind each cell of the last row
        "edges": [*series.steps.tolist(), int(series.last_steps[-1]) + 1],
        "values": [plain(row, digits=3) for row in rows],
    }
