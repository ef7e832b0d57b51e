"""The metrics of a run's layers and tensors, for the worst layers only."""

from collections import Counter
from collections.abc import Iterable
from itertools import compress

import numpy as np

from fp8guard.daemon.catalogue import LAYER_SIGNALS
from fp8guard.daemon.peaks import RecentSignals
from fp8guard.daemon.run_metrics import MAX_INCIDENTS
from fp8guard.daemon.samples import Samples, label
from fp8guard.daemon.watch import RunView
from fp8guard.incidents.health import severity
from fp8guard.record.table import Array, worst
from fp8guard.rules.catalog import SAMPLED_SIGNALS, TENSOR_KINDS

# Added to a layer's severity. The last keeps healthy layers from trading places at every scrape,
# which would leave Prometheus with broken series of them all.
_BF16_BONUS, _INCIDENT_BONUS, _EXPORTED_BONUS = 1.0, 1.0, 0.05


class LayerMetrics:
    """Remembers which of one run's layers it exported last."""

    def __init__(self) -> None:
        self._exported: set[str] = set()

    def add(self, samples: Samples, run: str, look: RunView, most: int) -> int:
        """Export at most `most` layers, and return how many that was."""
        started = look.state.get("started", 0.0)  # earlier shards are of ranks that this process lacks
        readings = [shard for shard in look.shards if shard.latest.heads["time"][0] >= started]
        recorded = (name[0] for shard in readings for name in shard.peak.schema.members)
        layers = list(dict.fromkeys([*look.state.get("layers", ()), *recorded]))
        bf16 = _mask(layers, look.health.bf16_layers)
        recipes = look.state.get("recipes", {})
        values = _gather(layers, readings, bf16)
        # Plain modules have checks of their own, but no cast.
        guarded = _mask(layers, look.state.get("layers", ())) | ~np.isnan(values["amax"]).all(axis=1)
        overflow, underflow = (
            np.fmax.reduce(values[name], axis=1) for name in ("overflow_ratio", "underflow_fraction")
        )
        blamed = _mask(layers, (layer for one in look.incidents[-MAX_INCIDENTS:] for layer in one.layers))
        score = np.maximum(severity(overflow, underflow), 0) + _BF16_BONUS * bf16 + _INCIDENT_BONUS * blamed
        score += _INCIDENT_BONUS * _mask(layers, recipes) + _EXPORTED_BONUS * _mask(layers, self._exported)
        chosen = np.sort(np.argsort(-score, kind="stable")[:most])
        self._exported = {layers[index] for index in chosen}

        samples.add("layers", (run, "fp8"), (guarded & ~bf16).sum())
        samples.add("layers", (run, "bf16"), bf16.sum())
        moved = Counter(name for layer, name in recipes.items() if layer not in look.health.bf16_layers)
        for recipe, count in moved.items():
            samples.add("moved_layers", (run, label(recipe)), count)
        samples.add("omitted_layers", (run,), len(layers) - len(chosen))
        incidents = Counter(layer for one in look.incidents for layer in one.layers)
        labels = [(run, f"{index:05d}", label(layers[index])) for index in chosen]
        for index, layer in zip(chosen, labels, strict=True):
            samples.add("layer_fp8", layer, not bf16[index] if guarded[index] else None)
            samples.add("layer_incidents_total", layer, incidents[layers[index]])
        tensors = [(*layer, kind) for layer in labels for kind in TENSOR_KINDS]
        for signal, table in values.items():
            flat = table[chosen].ravel()
            pairs = zip(tensors, flat.tolist(), strict=True)
            samples.add_all(signal, dict(compress(pairs, (~np.isnan(flat)).tolist())))
        return len(chosen)


def _mask(layers: list[str], names: Iterable[str]) -> Array:
    wanted = set(names)
    return np.array([layer in wanted for layer in layers], bool)


def _gather(layers: list[str], readings: list[RecentSignals], bf16: Array) -> dict[str, Array]:
    """For each signal, layers x TENSOR_KINDS: the worst over parts and ranks."""
    position = {layer: index for index, layer in enumerate(layers)}
    values = {
        signal: np.full((len(layers), len(TENSOR_KINDS)), np.nan, np.float32) for signal in LAYER_SIGNALS
    }
    for shard in readings:
        schema = shard.peak.schema
        known = np.array([kind in TENSOR_KINDS for _, kind, _ in schema.members], bool)
        rows = np.array([position[layer] for layer, _, _ in schema.members], np.intp)[known]
        kinds = np.array(
            [TENSOR_KINDS.index(kind) for _, kind, _ in schema.members if kind in TENSOR_KINDS], np.intp
        )
        for index, signal in enumerate(schema.signals):
            if signal not in values:
                continue
            peak = shard.peak.values[0, index, known]
            latest = np.where(bf16[rows], np.nan, shard.latest.values[0, index, known])
            # A large model's samples come round less often than the window is long.
            plane = worst(signal)(peak, latest) if signal in SAMPLED_SIGNALS else peak
            plane = latest if signal == "scale" else plane
            with np.errstate(invalid="ignore"):
                worst(signal).at(values[signal], (rows, kinds), plane)
    return values
