"""The course of an audit: measure as it is, score in high precision, choose, and measure the choice."""

import math
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import numpy.typing as npt
import torch

from fp8guard.auditing import LayerScore, Plan, gaps
from fp8guard.auditing.batch import Batch
from fp8guard.auditing.findings import HARMLESS_CASTS
from fp8guard.auditing.passes import Passes, Reading
from fp8guard.auditing.scores import FLOPS, INPUT_ERROR, LOSS, OUTPUT_ERROR, WEIGHT_ERROR, Scores, Sums
from fp8guard.auditing.selection import choose
from fp8guard.errors import GuardError
from fp8guard.hooks.calls import repeatable_layers
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.training.callbacks import LossClosure
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.rerun.runner import Runner

_QUIET_SECONDS = 5.0
_IDLE = "it made no training pass in low precision"
_ATTENTION = "it is attention, which has no weights to score and stays in FP8 throughout"


class _Progress:
    """Silent until the audit has proved long. Scoring costs about as much as the other two passes."""

    def __init__(self, batches: int, say: Callable[[str], None]) -> None:
        self._batches, self._say, self._done = batches, say, 0
        self._started = self._said = time.monotonic()

    def advance(self, what: str, batch: int, work: int = 1) -> None:
        self._done += work
        now, share = time.monotonic(), self._done / (4 * self._batches)
        if now - self._said >= _QUIET_SECONDS and share < 1:
            self._said, left = now, (now - self._started) * (1 / share - 1)
            self._say(
                f"audit: {what} batch {batch + 1} of {self._batches}; {share:.0%} done, {left:.0f} s to go"
            )


def _shares(values: npt.NDArray[np.float64]) -> list[float]:
    """Layers whose casts give NaN or Inf share all the blame."""
    if not np.isfinite(values).all():
        values = 1.0 - np.isfinite(values)
    return [float(share) for share in values / (values.sum() or 1)]


def _ranked(sums: Mapping[str, Sums]) -> list[LayerScore]:
    rows = np.array(list(sums.values())).T
    flops, losses, gradients = map(_shares, (rows[FLOPS], rows[LOSS], rows[INPUT_ERROR] + rows[WEIGHT_ERROR]))
    harms = _shares(np.add(losses, gradients))
    scores = map(LayerScore, sums, flops, losses, gradients, harms)
    return sorted(scores, key=lambda score: (-score.harm, score.name))


def _cast_error(sums: Mapping[str, Sums]) -> float:
    total = np.sum(list(sums.values()), 0)
    if not np.isfinite(total).all():
        return math.inf
    pairs = total[OUTPUT_ERROR:].reshape(-1, 2)
    return max(math.sqrt(error / size) if size else 0.0 for error, size in pairs)


class Auditor:
    """Every rank must make the same calls, and gets the same plan."""

    def __init__(
        self, model: torch.nn.Module, fp8: Fp8Layers, ranks: Ranks, runner: Runner, say: Callable[[str], None]
    ) -> None:
        self._model, self._fp8, self._ranks, self._say = model, fp8, ranks, say
        self._runner = runner

    def audit(self, closures: Sequence[LossClosure], budget: float, notes: Sequence[str] = ()) -> Plan:
        if len(set(self._ranks.all_gather_object((len(closures), budget)))) > 1:
            raise GuardError(
                "The ranks differ in the audit's budget or number of batches. Give all the same."
            )
        self._obstacles()
        passes, progress = (
            Passes(self._model, self._fp8, self._ranks, self._runner),
            _Progress(len(closures), self._say),
        )
        with passes.without_trace():
            batches, low, exact, sums = self._score(closures, passes, progress)
            layers, cast_error = _ranked(sums), _cast_error(sums)
            before = gaps.measure(low, exact, sums.values(), self._ranks)
            measurable = before.loss_is_measurable or cast_error > HARMLESS_CASTS
            chosen, curve = choose(layers, budget)
            keep, after = [layer.name for layer in chosen if measurable], None
            if keep:
                planned = []
                for index, batch in enumerate(batches):
                    planned.append(passes.run(batch, high=keep))
                    progress.advance("measured the plan on", index)
                after = gaps.measure(
                    planned, exact, (sums[name] for name in sums if name not in keep), self._ranks
                )
        notes = list(dict.fromkeys(note for each in self._ranks.all_gather_object(notes) for note in each))
        if after and not (after.loss < before.loss or after.gradient < before.gradient):
            notes.append(
                "the plan narrowed neither gap on these batches. Try a larger budget or more batches"
            )
        return Plan(
            verdict="plan" if keep else "nothing_fits" if measurable else "no_gap",
            budget=budget,
            batches=len(batches),
            exact_loss=float(np.mean([reading.loss for reading in exact])),
            cast_error=cast_error,
            before=before,
            after=after,
            keep=keep,
            flops_share=sum((layer.flops for layer in chosen if measurable), 0.0),
            layers=layers,
            curve=curve,
            unscored={name: why or _IDLE for name, why in self._obstacles().items() if name not in sums},
            notes=notes,
        )

    def _obstacles(self) -> dict[str, str | None]:
        """Every rank's layers, with why each cannot leave low precision. Some reasons show only in a pass."""
        own = {name: self._fp8.cannot_switch(name) for name in self._fp8.layers}
        own |= dict.fromkeys(self._fp8.attention_in_fp8, _ATTENTION)
        everyone = self._ranks.all_gather_object(own)
        reasons = {name: why for each in everyone for name, why in each.items()}
        if not reasons:
            raise GuardError("The model has no low-precision layer. Convert it before the audit.")
        if all(reasons.values()):
            name, why = next(iter(reasons.items()))
            raise GuardError(f"No layer can leave low precision, so none can be scored. For {name}, {why}.")
        return reasons

    def _score(
        self, closures: Sequence[LossClosure], passes: Passes, progress: _Progress
    ) -> tuple[list[Batch], list[Reading], list[Reading], dict[str, Sums]]:
        batches, low, exact, sums = [], [], [], dict[str, Sums]()
        for index, closure in enumerate(closures):
            # The generators run on, so that a closure which draws its batch from them may be given twice.
            batches.append(batch := Batch(closure))
            reading = passes.run(batch)
            if passes.set_first_scales(batch, reading.numerics):
                reading = passes.run(batch)
            low.append(reading)
            progress.advance("measured", index)
            scores = Scores(repeatable_layers(self._model, self._fp8), self._fp8.tensors, passes.scale)
            with scores.taken():
                exact.append(passes.run(batch))
            if not math.isfinite(exact[-1].loss):
                raise GuardError(
                    f"The loss of batch {index + 1} is {exact[-1].loss} in high precision too, so no layer's "
                    "precision is the cause. Check the weights and the batch."
                )
            for each in self._ranks.all_gather_object(scores.sums):
                sums |= {name: sums.get(name, 0) + found for name, found in each.items()}
            progress.advance("scored", index, work=2)
        if not sums:
            self._obstacles()
            raise GuardError(
                "compute_loss ran no layer in low precision with gradients. Enter the FP8 or FP4 autocast "
                "inside it, and return the loss with its graph."
            )
        return batches, low, exact, sums
