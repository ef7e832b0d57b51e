"""An audit's passes: a batch's loss and gradient, with some layers in high precision."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fp8guard.auditing.batch import Batch
from fp8guard.auditing.sketch import Sketch, sketch
from fp8guard.errors import GuardError
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.protocol import Numerics
from fp8guard.hooks.storage import local
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.rerun.runner import Runner


@dataclass(frozen=True)
class Reading:
    loss: float  # the mean over the ranks
    replicas: int  # how many different losses the ranks had
    gradient: Sketch  # this rank's
    numerics: Numerics


class Passes:
    def __init__(self, model: torch.nn.Module, fp8: Fp8Layers, ranks: Ranks, runner: Runner) -> None:
        self._model, self._fp8, self._ranks, self._runner = model, fp8, ranks, runner
        self.scale = runner.loss_scale
        self._rescaled = False

    @contextlib.contextmanager
    def without_trace(self) -> Iterator[None]:
        """Must enclose the other methods."""
        scales = {name: tensor.clone() for name, tensor in self._fp8.state().items()}
        with self._runner.without_trace():
            try:
                yield
            finally:
                self._restore(scales)

    def _restore(self, scales: dict[str, torch.Tensor]) -> None:
        if self._rescaled:
            self._fp8.restore(scales)
            return
        # A rerun restores only what has run before, and a weight stored in FP8 has an amax from the start.
        for name, live in self._fp8.state().items():
            live.copy_(scales.get(name, live))

    def run(self, batch: Batch, *, high: Sequence[str] = (), sample: Sequence[str] = ()) -> Reading:
        """Forward and backward on all ranks, with the `high` layers in high precision."""
        # A compiled graph would run no hook.
        with batch.watched(self._model), torch.compiler.set_stance("force_eager"):
            rerun = self._runner.run(
                batch.compute_loss,
                batch.randomness,
                outside=high,
                sample=sample,
                as_used=False,
                inspect=lambda _: batch.changed,
            )
        if all(rerun.findings):  # on some ranks, the inputs may be an earlier stage's outputs
            raise GuardError(
                "compute_loss gave the model another batch when it was called again. Draw the batch outside "
                "it. For several batches, pass a list of functions."
            )
        grads = (getattr(parameter, "main_grad", parameter.grad) for parameter in self._runner.parameters())
        gradient = sketch(None if grad is None else local(grad) for grad in grads)
        return Reading(rerun.loss, len(set(rerun.losses)), gradient, rerun.numerics)

    def set_first_scales(self, batch: Batch, first: Numerics) -> bool:
        """Delayed scales start at 1, which no later step uses. Set any such from this batch."""
        scale = first.signals.get("scale", np.empty(0))
        if not any(self._ranks.all_gather_object(bool((scale == 1).any()))):
            return False
        # Under a scale of 1 a gradient may vanish before it reaches the next layer, so look at exact ones.
        fp8 = self._fp8
        exact = self.run(batch, high=fp8.layers, sample=fp8.layers).numerics.idle_amax
        own = {
            fp8.tensors[at]: max(exact.get(at, 0), first.signals["amax"][at])
            for at in np.flatnonzero(scale == 1).tolist()
        }
        own |= {fp8.tensors[at]: amax for at, amax in exact.items() if len(scale) and np.isnan(scale[at])}
        everyone = self._ranks.all_gather_object(own)  # ranks that exchange FP8 bytes need equal scales
        amax = {at: max(each.get(tensor, 0) for each in everyone) for at, tensor in enumerate(fp8.tensors)}
        self._rescaled = True
        fp8.rescale({at: float(value) for at, value in amax.items() if 0 < value < math.inf})
        return True
