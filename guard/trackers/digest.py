"""The worst layers and the incidents, read back from the run directory, which has those of all ranks."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from fp8guard.daemon.catalogue import LAYER_SIGNALS
from fp8guard.incidents.explanation import explain_run
from fp8guard.incidents.incident import Incident
from fp8guard.incidents.reader import RunReader
from fp8guard.record.steps import StepRecord
from fp8guard.record.table import Array, worst
from fp8guard.trackers.protocol import INCIDENTS, LAYERS, STRETCH, Row

ALL_LAYERS = "worst_layer"
MAX_LAYERS = 16
MAX_STORIES = 200
_UNBLAMED_LAYERS = 4  # the other places are kept for layers that incidents name


class Digest:
    """Tells of this process's steps only: an earlier job in the same directory has told of its own."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir, self._started = run_dir, time.time()
        self._reader: RunReader | None = None
        self._layers: list[str] = []
        self._told: dict[str, str] = {}

    def rows(self, start: int, stop: int) -> list[Row]:
        """The layers for `start <= step < stop`, and every incident that is new or has a new outcome."""
        reader = self._reader = self._reader or RunReader(self._run_dir)
        incidents = [one for one in reader.incidents() if one.start_time >= self._started]
        news = [one for one in incidents if self._told.get(one.id) != one.outcome]
        self._choose(reader, news)
        return [*self._readings(reader, start, stop), *self._stories(reader, news)]

    def _choose(self, reader: RunReader, news: Sequence[Incident]) -> None:
        """A layer that has series keeps them, so that their number is bounded over the whole run."""
        blamed = [layer for one in news for layer in one.layers[:2]]
        if len(self._layers) < _UNBLAMED_LAYERS:
            blamed += [one.layer for one in reader.health(_UNBLAMED_LAYERS).worst_layers]
        self._layers = list(dict.fromkeys([*self._layers, *blamed]))[:MAX_LAYERS]

    def _readings(self, reader: RunReader, start: int, stop: int) -> Iterator[Row]:
        owners = np.array([layer for layer, _, _ in reader.tensors()], object)
        columns = {layer: np.flatnonzero(owners == layer) for layer in self._layers}
        columns[ALL_LAYERS] = np.arange(len(owners))
        for _, records in groupby(reader.steps(start, stop), lambda record: record.step // STRETCH):
            for step, values in sorted(_peaks(list(records), columns).items()):
                yield Row(LAYERS, step, time.time(), values)

    def _stories(self, reader: RunReader, news: list[Incident]) -> Iterator[Row]:
        for story in explain_run(reader, news):
            one = story.incident
            marks = {} if one.id in self._told else {one.rule: 1.0}
            self._told[one.id] = one.outcome
            texts = {f"step {one.first_step}": story.text} if len(self._told) <= MAX_STORIES else {}
            yield Row(INCIDENTS, one.first_step, one.start_time, marks, texts)


def _peaks(records: Sequence[StepRecord], columns: dict[str, Array]) -> dict[int, dict[str, float]]:
    """By step, each series' worst reading."""
    peaks: dict[int, dict[str, float]] = defaultdict(dict)
    for signal in LAYER_SIGNALS:
        planes = {one.step: one.tensors[signal] for one in records if signal in one.tensors}
        if not planes:
            continue
        steps, table = list(planes), np.stack(list(planes.values()))
        pick = worst(signal)
        for name, chosen in columns.items():
            by_step = pick.reduce(table[:, chosen], axis=1, initial=np.nan)
            if not np.isnan(peak := pick.reduce(by_step)):
                peaks[steps[int(np.argmax(by_step == peak))]][f"{name}/{signal}"] = float(peak)
    return peaks
