"""Run a batch several times over, in different precisions, and leave no trace of it."""

import contextlib
import math
import traceback
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fp8guard.auditing.batch import Batch, generators_kept
from fp8guard.auditing.sketch import Sketch, sketch
from fp8guard.errors import GuardError
from fp8guard.hooks.calls import marks_kept
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.protocol import Numerics
from fp8guard.hooks.storage import local
from fp8guard.hooks.transfer import Transfer
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.distributed.wrappers import Wrappers
from fp8guard.training.rerun.gate import Gate
from fp8guard.training.rerun.gradients import gradients_kept
from fp8guard.training.state.training_state import buffers_kept


@dataclass(frozen=True)
class Reading:
    loss: float  # the mean over the ranks
    replicas: int  # how many different losses the ranks had
    gradient: Sketch  # this rank's
    numerics: Numerics


class Passes:
    def __init__(self, model: torch.nn.Module, fp8: Fp8Layers, ranks: Ranks, scale: float) -> None:
        self._model, self._fp8, self._ranks, self.scale = model, fp8, ranks, scale
        self._modules = dict(model.named_modules())
        self._wrappers = Wrappers(model)
        self._reshard()
        self._parameters = list(model.parameters())
        self._rescaled = False

    def _reshard(self) -> None:
        """After an evaluation, FSDP2 shows gathered stand-ins for its parameters."""
        for module in self._modules.values():
            if callable(reshard := getattr(module, "reshard", None)):
                reshard()

    @contextlib.contextmanager
    def without_trace(self) -> Iterator[None]:
        """Must enclose the other methods."""
        scales = {name: tensor.clone() for name, tensor in self._fp8.state().items()}
        with generators_kept(), marks_kept(self._model), gradients_kept(self._parameters):
            try:
                yield
            finally:
                self._reshard()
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
        with self._together():
            loss, numerics = self._run_here(batch, high, sample)
            self._reshard()
            gradient = sketch(None if grad is None else local(grad) for grad in self._gradients())
        everyone = self._ranks.all_gather_object((loss, batch.changed))
        losses = [each for each, _ in everyone if each is not None]
        if all(changed for _, changed in everyone):  # on some, they may be an earlier stage's outputs
            raise GuardError(
                "compute_loss gave the model another batch when it was called again. Draw the batch outside "
                "it. For several batches, pass a list of functions."
            )
        if not losses:
            raise GuardError("compute_loss returned nothing. It must return the batch's loss.")
        return Reading(sum(losses) / len(losses), len(set(losses)), gradient, numerics)

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """If the block raises on one rank, the others leave the model's collectives and raise too."""
        ranks, failure = self._ranks, None
        gate = Gate(ranks, ranks.all_gather_object(uuid.uuid4().hex)[0]) if ranks.size > 1 else None
        with self._wrappers.recovering():
            try:
                with contextlib.nullcontext() if gate is None else gate.up():
                    yield
            except Exception as error:
                failure = error
                traceback.clear_frames(error.__traceback__)  # the gradients need their memory back
            at_fault = failure is not None and not (gate and gate.turned_back)
            own = f"The audit failed on rank {ranks.rank}: {type(failure).__name__}: {failure}"
            if problem := ranks.first_problem(own if at_fault else None):
                if gate is not None:
                    gate.drain()
                raise failure if failure and at_fault else GuardError(problem)

    def _gradients(self) -> list[torch.Tensor | None]:
        return [getattr(parameter, "main_grad", parameter.grad) for parameter in self._parameters]

    def _run_here(
        self, batch: Batch, high: Sequence[str], sample: Sequence[str]
    ) -> tuple[float | None, Numerics]:
        for parameter in self._parameters:
            parameter.grad = None
            if (main := getattr(parameter, "main_grad", None)) is not None:
                main.zero_()
        with (
            buffers_kept(self._modules),
            batch.repeated(self._model),
            self._fp8.rerun(as_used=False, sample=sample),
            self._fp8.outside_fp8(high),
            torch.compiler.set_stance("force_eager"),  # a graph would run no hook
            torch.enable_grad(),
        ):
            loss = batch.compute_loss()
            if not (loss is None or isinstance(loss, float) or (torch.is_tensor(loss) and loss.numel() == 1)):
                what = f"shape {tuple(loss.shape)}" if torch.is_tensor(loss) else f"a {type(loss).__name__}"
                raise GuardError(f"compute_loss must return the loss as one number, but returned {what}.")
            if torch.is_tensor(loss):
                if loss.requires_grad and not self._has_gradients():
                    (loss * self.scale).backward()
                loss = float(loss.detach())
            transfer = Transfer()
            self._fp8.collect(transfer)
            transfer.run()
            return loss, self._fp8.decode(transfer)

    def _has_gradients(self) -> bool:
        """A closure that accumulates over micro-batches has run its own backward passes."""
        mains = (getattr(parameter, "main_grad", None) for parameter in self._parameters)
        return any(parameter.grad is not None for parameter in self._parameters) or any(
            main is not None and main.any() for main in mains
        )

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
