"""Run a batch forward and backward on all ranks, for a diagnosis, a probe, a trial or an audit."""

import contextlib
import time
import traceback
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fp8guard.errors import GuardError
from fp8guard.hooks.calls import marks_kept
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.protocol import Numerics
from fp8guard.hooks.transfer import Transfer
from fp8guard.training.callbacks import LossClosure
from fp8guard.training.console import logger
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.distributed.host_memory import describe
from fp8guard.training.distributed.wrappers import Wrappers
from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.rerun import generators
from fp8guard.training.rerun.gate import Gate
from fp8guard.training.rerun.generators import BatchRandomness
from fp8guard.training.rerun.gradients import gradient_bytes, gradients_kept
from fp8guard.training.state.memory import device_shortage
from fp8guard.training.state.training_state import buffers_kept

# Outside FP8, a layer keeps its input for the backward pass in twice as many bytes.
_MORE_OUTSIDE_FP8 = 0.3


class RerunFailed(GuardError):
    """There is no room for it, or the user's function raised, returned no loss or did not repeat the step.

    On a rank whose own pass raised, that error is the `__cause__`.
    """


@dataclass(frozen=True)
class Rerun:
    losses: Sequence[float]  # of the ranks that have one
    numerics: Numerics  # this rank's
    findings: Sequence[Any]  # each rank's, from `inspect`

    @property
    def loss(self) -> float:
        return sum(self.losses) / len(self.losses)


class Runner:
    """Every method is collective. What fails on one rank raises `RerunFailed` on all."""

    def __init__(
        self,
        model: torch.nn.Module,
        fp8: Fp8Layers,
        ranks: Ranks,
        optimization: Optimization | None = None,
        fits: Callable[[int], bool] = lambda size: True,
    ) -> None:
        """An audit needs no optimizer. `fits` says whether host memory has room for so many more bytes."""
        self._model, self._fp8, self._ranks = model, fp8, ranks
        self._optimization, self._fits = optimization, fits
        self._modules = dict(model.named_modules())
        self._wrappers = Wrappers(model)
        self._clock = 0.0
        self.last_seconds = 0.0
        """What the last run took on the slowest rank, with the copies that it needed."""

    def parameters(self) -> list[torch.Tensor]:
        if self._optimization is not None:
            return self._optimization.parameters
        self._wrappers.reshard()
        return list(self._model.parameters())

    @property
    def loss_scale(self) -> float:
        scaler = self._optimization and self._optimization.scaler
        return scaler.get_scale() if scaler else 1.0

    def _describe(self, error: Exception) -> str:
        logger.debug("a rerun failed", exc_info=error)
        what = str(error) if isinstance(error, GuardError) else f"{type(error).__name__}: {error}"
        return what + (f", on rank {self._ranks.rank}" if self._ranks.size > 1 else "")

    @contextlib.contextmanager
    def copying(self, what: str, size: int) -> Iterator[None]:
        """For a block that copies `size` bytes to the host, and does not communicate."""
        problem = None if self._fits(size) else f"host memory has no room for a copy of the {what}"
        if problem := self._ranks.first_problem(problem):
            raise RerunFailed(problem)
        try:
            yield
        except Exception as error:
            problem = self._describe(error)
        if problem := self._ranks.first_problem(problem):
            raise RerunFailed(problem)

    @contextlib.contextmanager
    def without_trace(self) -> Iterator[None]:
        """Must enclose `run`, which then needs no more device memory than a step does."""
        if self._ranks.first_problem(self._fp8.graphs.whole):
            raise RerunFailed("the step runs from a CUDA graph")
        self._clock, parameters = time.monotonic(), self.parameters()
        offloaded = self._optimization.host_gradients if self._optimization else list[torch.Tensor]
        with generators.kept(), marks_kept(self._model), contextlib.ExitStack() as stack:
            with self.copying("gradients", gradient_bytes(parameters)):
                stack.enter_context(gradients_kept(parameters, offloaded()))
            stack.callback(offloaded)  # waits for the rerun's own copies
            stack.callback(self._wrappers.reshard)
            yield

    def _gate(self, outside: Sequence[str]) -> Gate | None:
        """One rank alone may simply try. Among several, a pass that is given up can still cost the job."""
        if self._ranks.size == 1:
            return None
        leaving = len(set(outside).intersection(self._fp8.layers)) / max(len(self._fp8.layers), 1)
        own = device_shortage(1 + _MORE_OUTSIDE_FP8 * leaving), uuid.uuid4()
        votes = self._ranks.all_gather_object(own)
        for rank, (shortage, _) in enumerate(votes):
            if shortage:
                raise RerunFailed(f"the GPU of rank {rank} has {describe(shortage)} too little memory for it")
        return Gate(self._ranks, votes[0][1].hex)

    def run(
        self,
        compute_loss: LossClosure,
        randomness: BatchRandomness,
        *,
        outside: Sequence[str] = (),
        sample: Collection[str] = (),
        as_used: bool = True,
        inspect: Callable[[Numerics], Any] = lambda numerics: None,
    ) -> Rerun:
        """With the `outside` layers in high precision. The gradients stay until the next run.

        `as_used` casts with the scales of the last step, and not with those for the next. What `inspect`
        returns after this rank's passes travels to all ranks.
        """
        self.last_seconds, loss, numerics, finding, error = 0.0, None, Numerics(), None, None
        gate = self._gate(outside)
        with self._wrappers.recovering():
            try:
                with contextlib.nullcontext() if gate is None else gate.up(), randomness.replayed():
                    loss, numerics = self._passes(compute_loss, outside, sample, as_used)
                finding = inspect(numerics)
            except Exception as raised:
                error = raised
                traceback.clear_frames(raised.__traceback__)  # the step's gradients need that memory back
            followed = gate is not None and gate.turned_back
            failure = error and (followed, self._describe(error))
            answers = self._ranks.all_gather_object((loss, finding, failure, time.monotonic() - self._clock))
            losses, findings, failures, seconds = zip(*answers, strict=True)
            self._clock, self.last_seconds = time.monotonic(), max(seconds)
            if any(failures):
                if gate is not None:
                    gate.drain()
                # The message is that of a rank which failed by itself, and not of one that followed it.
                raise RerunFailed(min(filter(None, failures))[1]) from None if followed else error
        if not (known := [loss for loss in losses if loss is not None]):
            raise RerunFailed("the function returned no loss")
        return Rerun(known, numerics, findings)

    def _passes(
        self, compute_loss: LossClosure, outside: Sequence[str], sample: Collection[str], as_used: bool
    ) -> tuple[float | None, Numerics]:
        fp8, parameters = self._fp8, self.parameters()
        # Megatron's layers add to a buffer of their own.
        buffers = [grad for p in parameters if (grad := getattr(p, "main_grad", None)) is not None]
        for parameter in parameters:
            parameter.grad = None
        for buffer in buffers:
            buffer.zero_()
        with (
            buffers_kept(self._modules),
            fp8.rerun(as_used=as_used, sample=sample),
            fp8.outside_fp8(outside),
            torch.enable_grad(),
        ):
            loss = _one_number(compute_loss())
            if torch.is_tensor(loss):
                # A function that accumulates over micro-batches has run its own backward passes.
                done = any(p.grad is not None for p in parameters) or any(each.any() for each in buffers)
                if loss.requires_grad and not done:
                    (loss * self.loss_scale).backward()
                loss = loss.detach()
            transfer = Transfer()
            fp8.collect(transfer)
            transfer.run()
            return None if loss is None else float(loss), fp8.decode(transfer)


def _one_number(loss: Any) -> Any:
    if loss is None or isinstance(loss, int | float) or getattr(loss, "shape", None) == ():
        return loss
    if torch.is_tensor(loss) and loss.numel() == 1:
        return loss
    what = f"shape {tuple(loss.shape)}" if torch.is_tensor(loss) else f"a {type(loss).__name__}"
    raise RerunFailed(f"the function must return the loss as one number, but returned {what}")
