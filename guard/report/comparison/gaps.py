"""The figures of a comparison. Every gap is B minus A."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fp8guard.errors import GuardError
from fp8guard.record.table import Array
from fp8guard.report.comparison.curves import Curve, Curves
from fp8guard.rules.run_windows import NOISE_SCALE

FINAL_SHARE = 0.2
LEAST_POINTS = 8
_BLOCKS = 8
# With 8 independent blocks, chance exceeds this once in 600. A gap that wanders slowly does so more often.
STANDARD_ERRORS = 5
# Of the loss. Less than this can come from the digits that a log keeps.
_LEAST_GAP = 1e-4


class Pair(NamedTuple):
    steps: Array
    a: Array
    b: Array
    interpolated: bool


@dataclass(frozen=True)
class MeanGap:
    """Means over the steps from `first_step` to `last_step`."""

    first_step: int
    last_step: int
    points: int
    a: float
    b: float
    gap: float
    relative_gap: float | None
    noise: float | None
    """One sigma of the training loss from one point to the next."""
    standard_error: float | None
    """Of `gap`, within these two runs. It says nothing about other seeds."""
    margin: float | None
    """The least gap that these points could tell from none."""
    consistent: bool
    """Whether the gap exceeds `margin`."""


@dataclass(frozen=True)
class Validation:
    """The last evaluation that both runs have."""

    step: int
    a: float
    b: float
    gap: float
    perplexity_a: float
    perplexity_b: float
    relative_perplexity_gap: float


@dataclass(frozen=True)
class Figure:
    a: float | None
    b: float | None
    ratio: float | None


@dataclass(frozen=True)
class Comparison:
    a: str
    b: str
    verdict: str
    """same, within_noise, b_worse, b_better, nonfinite, or too_short."""
    loss: MeanGap
    overall_loss: MeanGap
    nonfinite: dict[str, int]
    validation: Validation | None
    tokens_per_second: Figure
    step_seconds: Figure
    mfu: Figure
    memory_bytes: Figure
    notes: list[str]
    run_names: dict[str, str | None]


def paired(a: Curve, b: Curve) -> Pair:
    """Values at the same steps. If the runs logged different steps, the denser one is interpolated."""
    low, high = max(a.steps[0], b.steps[0]), min(a.steps[-1], b.steps[-1])
    sparser = min((curve.steps[(curve.steps >= low) & (curve.steps <= high)] for curve in (a, b)), key=len)
    steps, in_a, in_b = np.intersect1d(a.steps, b.steps, return_indices=True)
    if len(steps) >= len(sparser) / 2:
        return Pair(steps, a.values[in_a], b.values[in_b], False)
    return Pair(sparser, np.interp(sparser, *a), np.interp(sparser, *b), True)


def _noise(values: Array) -> float:
    """The rule language's `noise`: neither the trend nor a spike inflates it."""
    differences = np.diff(values)
    return NOISE_SCALE * float(np.median(np.abs(differences - np.median(differences))))


def _own_noise(curve: Curve, first: int, last: int) -> float:
    inside = (curve.steps >= first) & (curve.steps <= last) & np.isfinite(curve.values)
    return _noise(curve.values[inside]) if inside.sum() > 2 else 0.0


def _gap(pair: Pair, start: int, curves: tuple[Curve, Curve]) -> MeanGap:
    steps, a, b = pair.steps[start:], pair.a[start:], pair.b[start:]
    first, last = int(steps[0]), int(steps[-1])
    finite = np.isfinite(a) & np.isfinite(b)
    if finite.any():
        a, b = a[finite], b[finite]
    mean_a, mean_b, noise, error, margin = float(a.mean()), float(b.mean()), None, None, None
    if finite.sum() >= LEAST_POINTS:
        noise = math.hypot(*(_own_noise(curve, first, last) for curve in curves)) / math.sqrt(2)
        # Neighbouring gaps are correlated, and the means of long blocks much less so.
        blocks = [block.mean() for block in np.array_split(b - a, _BLOCKS)]
        error = float(np.std(blocks, ddof=1)) / math.sqrt(_BLOCKS)
        margin = max(STANDARD_ERRORS * error, _LEAST_GAP * abs(mean_a))
    gap = mean_b - mean_a
    relative, consistent = gap / abs(mean_a) if mean_a else None, margin is not None and abs(gap) > margin
    return MeanGap(first, last, len(a), mean_a, mean_b, gap, relative, noise, error, margin, consistent)


def _validation(a: Curves, b: Curves) -> Validation | None:
    if "val_loss" not in a.signals or "val_loss" not in b.signals:
        return None
    pair = paired(a.signals["val_loss"], b.signals["val_loss"])
    if not len(pair.steps):
        return None
    loss_a, loss_b = float(pair.a[-1]), float(pair.b[-1])
    perplexities = np.exp([loss_a, loss_b]).tolist()
    gap = loss_b - loss_a
    return Validation(
        int(pair.steps[-1]), loss_a, loss_b, gap, perplexities[0], perplexities[1], float(np.expm1(gap))
    )


def _figure(signal: str, a: Curves, b: Curves) -> Figure:
    """Over the steps that both runs took, since speed and memory change as a run goes on."""
    first = max(run.signals["loss"].steps[0] for run in (a, b))
    last = min(run.signals["loss"].steps[-1] for run in (a, b))

    def typical(run: Curves) -> float | None:
        steps, values = run.signals.get(signal, (np.empty(0), np.empty(0)))
        values = values[np.isfinite(values) & (values > 0) & (steps >= first) & (steps <= last)]
        if not len(values):
            return None
        return float(values.max() if signal == "memory_bytes" else np.median(values))

    of_a, of_b = typical(a), typical(b)
    return Figure(of_a, of_b, of_b / of_a if of_a and of_b else None)


def _verdict(pair: Pair, final: MeanGap) -> str:
    if not (np.isfinite(pair.a[-1]) and np.isfinite(pair.b[-1])):
        return "nonfinite"
    if np.array_equal(pair.a, pair.b, equal_nan=True):
        return "same"
    if final.noise is None:
        return "too_short"
    # Runs on the same batches share their noise, so a gap far below it can still be certain.
    if not final.consistent and abs(final.gap) <= final.noise:
        return "within_noise"
    return "b_worse" if final.gap > 0 else "b_better"


@np.errstate(all="ignore")
def compare(a: Curves, b: Curves) -> Comparison:
    losses = a.signals["loss"], b.signals["loss"]
    pair = paired(*losses)
    spans = [
        f"{run.name} has steps {c.steps[0]} to {c.steps[-1]}" for run, c in zip((a, b), losses, strict=True)
    ]
    if not len(pair.steps):
        raise GuardError(f"the runs share no steps: {', and '.join(spans)}. Give logs of the same stretch.")
    notes = [*a.notes, *b.notes]
    if pair.interpolated:
        notes.append("The runs logged different steps, so one was interpolated.")
    if (
        len(pair.steps) < 0.9 * max(len(curve.steps) for curve in losses)
        and losses[0].steps[-1] != losses[1].steps[-1]
    ):
        notes.append(f"Only the shared steps are compared: {', and '.join(spans)}.")
    start = max(0, len(pair.steps) - max(2 * LEAST_POINTS, round(FINAL_SHARE * len(pair.steps))))
    final = _gap(pair, start, losses)
    return Comparison(
        a=a.name,
        b=b.name,
        verdict=_verdict(pair, final),
        loss=final,
        overall_loss=_gap(pair, 0, losses),
        nonfinite={
            side: int((~np.isfinite(curve.values)).sum()) for side, curve in zip("ab", losses, strict=True)
        },
        validation=_validation(a, b),
        tokens_per_second=_figure("tokens_per_second", a, b),
        step_seconds=_figure("step_seconds", a, b),
        mfu=_figure("mfu", a, b),
        memory_bytes=_figure("memory_bytes", a, b),
        notes=notes,
        run_names={"a": a.run_name, "b": b.run_name},
    )
