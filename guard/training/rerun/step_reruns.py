"""Run the step under way again under changed conditions, and say how that went."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.protocol import Array, Numerics
from fp8guard.training.callbacks import LossClosure
from fp8guard.training.optim.grad_norm import Gradients
from fp8guard.training.rerun.generators import StepRandomness
from fp8guard.training.rerun.runner import RerunFailed, Runner
from fp8guard.training.rerun.weight_swap import WeightSwap
from fp8guard.training.state.training_state import Snapshot


@dataclass(frozen=True)
class Outcome:
    loss: float
    grad_norm: float
    out_of_range: bool = False  # a tensor under suspicion did not fit its FP8 range
    drew_others: bool = False  # random numbers from Python or NumPy, which were not the step's
    stayed_in_fp8: bool = False  # some of the layers that were to leave it cannot

    @property
    def impossible(self) -> bool:
        return self.out_of_range or not math.isfinite(self.loss + self.grad_norm)

    @property
    def score(self) -> float:
        """The loss, or NaN if any value is impossible."""
        return math.nan if self.impossible else self.loss

    def __str__(self) -> str:
        return f"loss {self.loss:.4g}" + (", cast out of range" if self.out_of_range else "")


class MeasuringReplay:
    """A trainer's `replay` that also leaves the norm of the whole model's gradient, on every rank."""

    grad_norm: float | torch.Tensor | None = None


def is_out_of_range(signals: Mapping[str, Array], tensors: Sequence[int] | slice) -> bool:
    """Well beyond what healthy casts show, and well short of what the default rules act on."""
    if "underflow_fraction" not in signals:
        return is_misscaled(signals, tensors)
    limit = np.where(signals["format_bits"][tensors] == 4, 0.9, 0.1)  # NVFP4 loses half when healthy
    return is_misscaled(signals, tensors) or bool((signals["underflow_fraction"][tensors] > limit).any())


def is_misscaled(signals: Mapping[str, Array], tensors: Sequence[int] | slice) -> bool:
    if "overflow_ratio" not in signals or "range_bits" not in signals:
        return False
    return bool((signals["overflow_ratio"][tensors] > 4).any() or (signals["range_bits"][tensors] < 8).any())


class StepReruns:
    """Every method is collective, and must be called inside `runner.without_trace`."""

    def __init__(
        self,
        runner: Runner,
        randomness: StepRandomness,
        swap: WeightSwap,
        gradients: Gradients,
        fp8: Fp8Layers,
    ) -> None:
        self.runner = runner
        self._randomness, self._swap, self._gradients, self._fp8 = randomness, swap, gradients, fp8

    @contextlib.contextmanager
    def weights_of(self, snapshot: Snapshot) -> Iterator[None]:
        try:
            with self.runner.copying("weights", self._swap.size):
                self._swap.set_aside()
            with self._swap.lent(snapshot):
                yield
        finally:
            self._swap.release()

    def run(
        self,
        replay: LossClosure,
        *,
        outside: Sequence[str] = (),
        suspects: Sequence[int] = (),
        as_used: bool = True,
    ) -> Outcome:
        """`suspects` are the tensors whose casts are looked at."""
        fp8, runner = self._fp8, self.runner
        measuring = replay if isinstance(replay, MeasuringReplay) else None

        def inspect(numerics: Numerics) -> tuple[float, bool, bool, bool]:
            if fp8.ran_in_fp8 and not outside and numerics.hooks_fired and not numerics.fp8_layers:
                raise RerunFailed("it ran no layer in FP8, unlike the step. Enter the FP8 autocast inside it")
            norm = measuring.grad_norm if measuring else self._gradients.own_norm(runner.parameters())
            return (
                0.0 if norm is None else float(norm) / runner.loss_scale,
                is_out_of_range(numerics.signals, list(suspects)),
                self._randomness.drew_unrecorded,
                any(map(fp8.cannot_switch, outside)),
            )

        sample = {fp8.tensors[index][0] for index in suspects}
        rerun = runner.run(
            replay, self._randomness, outside=outside, sample=sample, as_used=as_used, inspect=inspect
        )
        norms, *flags = zip(*rerun.findings, strict=True)
        whole = float(np.max(norms)) if measuring else self._gradients.whole_norm(norms)
        return Outcome(rerun.loss, whole, *map(any, flags))
