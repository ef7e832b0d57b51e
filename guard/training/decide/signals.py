"""The run signals that follow from what the ranks have agreed on."""

import math

from fp8guard.training.consensus.reduce import Evidence, SharedMetrics
from fp8guard.training.decide.divergences import Divergences
from fp8guard.training.flags import Flag
from fp8guard.training.measure.sampling_interval import SamplingInterval
from fp8guard.training.optim.learning_rate import LearningRate
from fp8guard.training.options import Options
from fp8guard.training.state.fallbacks import LayerPrecisions
from fp8guard.training.state.snapshots import Snapshots


class DerivedSignals:
    def __init__(
        self,
        options: Options,
        fallbacks: LayerPrecisions,
        rate: LearningRate,
        snapshots: Snapshots,
        divergences: Divergences,
        sampling: SamplingInterval,
    ) -> None:
        self._options, self._fallbacks, self._rate = options, fallbacks, rate
        self._snapshots, self._divergences, self._sampling = snapshots, divergences, sampling

    def of(self, step: int, shared: SharedMetrics) -> dict[str, float]:
        options, run = self._options, shared.run
        found: dict[str, float] = {"bf16_layers": len(self._fallbacks.real.active)}
        if (switch := self._fallbacks.last_switch) is not None:
            found["bf16_age"] = step - switch[0]
        found["lr_factor"] = self._rate.factor(step, run.get("lr", 0.0))
        found["empty_batch"] = float(bool(run["nonfinite"]) and _is_empty(shared))
        found["sample_interval"] = self._sampling.steps
        found["snapshot_due"] = float(shared.votes.all(Flag.SNAPSHOT_DUE))
        found |= self._divergences.signals()
        if run.get("step_seconds") and "tokens" in run:
            found["tokens_per_second"] = speed = run["tokens"] / run["step_seconds"]
            if options.flops_per_token and options.peak_flops:
                found["mfu"] = speed * options.flops_per_token / (options.peak_flops * shared.votes.ranks)
        if self._snapshots.trusted:
            then = self._snapshots.trusted[-1].position
            found |= {"snapshot_age": step - then.step, "trusted_lr": then.peak_lr}
        return found

    def evidence(self) -> dict[str, Evidence]:
        switch = self._fallbacks.last_switch
        return {} if switch is None else {"bf16_age": Evidence("", switch[1])}


def _is_empty(shared: SharedMetrics) -> bool:
    """A mean over no labels is 0 / 0. A NaN that came from the weights would have reached the gradients."""
    run = shared.run
    if run["corrupt_state"]:
        return False
    if run.get("tokens") == 0:
        return True
    if not math.isnan(run.get("loss", 0.0)) or not math.isfinite(norm := run.get("grad_norm", math.nan)):
        return False
    # Other ranks' batches may well have given a gradient.
    return norm == 0 or (shared.by_rank is not None and any(map(math.isfinite, shared.by_rank["loss"])))
