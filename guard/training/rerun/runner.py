"""Run a step's batch again, on all ranks together, and leave no trace of it."""

import contextlib
import math
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fp8guard.hooks.compilation import Tracing, untraced
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.protocol import Array
from fp8guard.hooks.storage import flat
from fp8guard.hooks.transfer import Transfer
from fp8guard.training.console import logger
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.distributed.host_memory import describe
from fp8guard.training.optim.grad_norm import Gradients
from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.rerun.gate import Gate
from fp8guard.training.rerun.gradients import gradient_bytes, gradients_kept
from fp8guard.training.state import rng
from fp8guard.training.state.memory import MemoryPlan, device_shortage
from fp8guard.training.state.training_state import Snapshot, TrainingState

LossClosure = Callable[[], Any]
_MOST_CALLS = 256
_ON_SNAPSHOT = "A rerun on a snapshot's weights"
# Outside FP8, a layer keeps its input for the backward pass in twice as many bytes.
_MORE_OUTSIDE_FP8 = 0.3


class RerunFailed(Exception):
    """There is no room for it, or the user's closure raised, returned no loss or did not repeat the step."""


@dataclass(frozen=True)
class Outcome:
    loss: float
    grad_norm: float
    out_of_range: bool  # a tensor under suspicion did not fit its FP8 range
    drew_others: bool = False  # random numbers from Python or NumPy, which were not the step's
    stayed_in_fp8: bool = False  # some of the layers that were to leave it cannot

    @property
    def impossible(self) -> bool:
        return self.out_of_range or not math.isfinite(self.loss + self.grad_norm)

    def __str__(self) -> str:
        return f"loss {self.loss:.4g}" + (", cast out of range" if self.out_of_range else "")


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


class StepRandomness:
    """The generators as the step found them: when it began, and at each call of the model."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._handle: Any = None
        self._calls: list[dict[str, Any]] = []
        self._replaying: list[dict[str, Any]] | None = None
        self._start = rng.torch_state()
        self.drew_others = False  # in the last rerun

    def forget(self) -> None:
        self._start, self._calls = rng.torch_state(), []

    def begin_step(self, *, reruns_used: bool) -> None:
        self.forget()
        # The data loader may draw numbers before the model does. A hook would break a compiled graph.
        if reruns_used and self._handle is None and self._model._compiled_call_impl is None:
            self._handle = self._model.register_forward_pre_hook(
                untraced(self._on_call, Tracing()), prepend=True
            )

    def _on_call(self, *_: Any) -> None:
        if self._replaying:
            rng.restore(self._replaying.pop(0))
        elif self._replaying is None and torch.is_grad_enabled() and len(self._calls) < _MOST_CALLS:
            self._calls.append(rng.torch_state())

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        now = rng.full_state()
        rng.restore(self._start)
        self._replaying = list(self._calls)
        try:
            yield
        finally:
            self._replaying, after = None, rng.full_state()
            self.drew_others = any(after[source] != now[source] for source in ("python", "numpy"))
            rng.restore(now)

    def close(self) -> None:
        if self._handle is not None:
            self._handle.remove()


class _Report(NamedTuple):
    """One rank's part of an outcome."""

    loss: float | None = None
    norm: float = math.nan
    out_of_range: bool = False
    drew_others: bool = False
    stayed_in_fp8: bool = False


class Reruns:
    """Every method is collective. What fails on one rank raises `RerunFailed` on all."""

    def __init__(
        self,
        randomness: StepRandomness,
        optimization: Optimization,
        gradients: Gradients,
        state: TrainingState,
        fp8: Fp8Layers,
        ranks: Ranks,
        memory: MemoryPlan,
    ) -> None:
        self._optimization, self._state, self._fp8, self._ranks = optimization, state, fp8, ranks
        self._randomness, self._gradients, self._memory = randomness, gradients, memory
        self._clock = 0.0
        self.last_seconds = 0.0
        """What the last rerun took on the slowest rank, with the copies that it needed."""

    def _describe(self, error: Exception) -> str:
        logger.debug("replay failed", exc_info=True)
        what = str(error) if isinstance(error, RerunFailed) else f"{type(error).__name__}: {error}"
        return what + (f", on rank {self._ranks.rank}" if self._ranks.size > 1 else "")

    @contextlib.contextmanager
    def _preparing(self, what: str, size: int) -> Iterator[None]:
        problem = None
        if not self._memory.fits(size):
            problem = f"host memory has no room for a copy of the {what}"
        if problem := self._ranks.first_problem(problem):
            raise RerunFailed(problem)
        try:
            yield
        except Exception as error:
            problem = self._describe(error)
        if problem := self._ranks.first_problem(problem):
            raise RerunFailed(problem)

    @contextlib.contextmanager
    def scratch_gradients(self) -> Iterator[None]:
        """Must enclose `run`, which then needs no more device memory than the step did."""
        if self._ranks.first_problem(self._fp8.graphs.whole):
            raise RerunFailed("the step runs from a CUDA graph")
        self._clock, parameters = time.monotonic(), self._optimization.parameters
        with contextlib.ExitStack() as stack:
            with self._preparing("gradients", gradient_bytes(parameters)):
                stack.enter_context(gradients_kept(parameters, self._optimization.host_gradients()))
            stack.callback(self._optimization.host_gradients)  # waits for the rerun's own copies
            yield

    @contextlib.contextmanager
    def weights_of(self, snapshot: Snapshot) -> Iterator[None]:
        parameters, integrity = self._state.parameters(), self._state.integrity
        parts = flat(parameters)
        with contextlib.ExitStack() as stack:
            with self._preparing("weights", sum(part.nbytes for part in parts.values())):
                own = {name: part.to("cpu", copy=True) for name, part in parts.items()}
                stack.enter_context(self._state.buffers_kept())
            try:
                integrity.begin(_ON_SNAPSHOT)
                self._state.restore_weights(snapshot.tensors, parameters)
                yield
            finally:
                with integrity.restoring(_ON_SNAPSHOT, everything=False):
                    self._state.reshard()
                    self._state.restore_weights(own, parameters)

    def _gate(self, outside: Sequence[str]) -> Gate | None:
        """One rank alone may simply try. Among several, a pass that is given up can still cost the job."""
        if self._ranks.size == 1:
            return None
        leaving = len(set(outside).intersection(self._fp8.layers)) / max(len(self._fp8.layers), 1)
        votes = self._ranks.all_gather_object(
            (device_shortage(1 + _MORE_OUTSIDE_FP8 * leaving), uuid.uuid4())
        )
        for rank, (shortage, _) in enumerate(votes):
            if shortage:
                raise RerunFailed(f"the GPU of rank {rank} has {describe(shortage)} too little memory for it")
        return Gate(self._ranks, votes[0][1].hex)

    def run(
        self,
        replay: LossClosure,
        *,
        outside: Sequence[str] = (),
        suspects: Sequence[int] = (),
        as_used: bool = True,
    ) -> Outcome:
        """Forward and backward with the `outside` layers, which must now be in FP8, switched to BF16."""
        for parameter in self._optimization.parameters:
            parameter.grad = None
        self.last_seconds, own, failure = 0.0, _Report(), None
        gate = self._gate(outside)
        with self._optimization.wrappers.recovering():
            try:
                with contextlib.nullcontext() if gate is None else gate.up():
                    own = self._run_here(replay, outside, suspects, as_used)
            except Exception as error:
                failure = gate is not None and gate.turned_back, self._describe(error)
            answers = self._ranks.all_gather_object((own, failure, time.monotonic() - self._clock))
            reports, failures, seconds = zip(*answers, strict=True)
            self._clock, self.last_seconds = time.monotonic(), max(seconds)
            if any(failures):
                if gate is not None:
                    gate.drain()
                raise RerunFailed(min(filter(None, failures))[1])  # not a rank that merely followed
        losses = [report.loss for report in reports if report.loss is not None]
        if not losses:
            raise RerunFailed("it returned no loss")
        _, norms, *flags = zip(*reports, strict=True)
        return Outcome(sum(losses) / len(losses), self._gradients.whole_norm(norms), *map(any, flags))

    def _run_here(
        self, replay: LossClosure, outside: Sequence[str], suspects: Sequence[int], as_used: bool
    ) -> _Report:
        fp8, scaler = self._fp8, self._optimization.scaler
        sampled = {fp8.tensors[index][0] for index in suspects}
        with (
            self._state.buffers_kept(),
            self._randomness.again(),
            fp8.rerun(as_used=as_used, sample=sampled),
            fp8.outside_fp8(outside),
            torch.enable_grad(),
        ):
            loss = replay()
            if isinstance(loss, torch.Tensor) and loss.requires_grad and not self._has_gradients():
                (loss if scaler is None else scaler.scale(loss)).backward()
            transfer = Transfer()
            fp8.collect(transfer)
            transfer.run()
            numerics = fp8.decode(transfer)
        if fp8.ran_in_fp8 and not outside and numerics.hooks_fired and not numerics.fp8_layers:
            raise RerunFailed("it ran no layer in FP8, unlike the step. Enter the FP8 autocast inside it")
        out_of_range = is_out_of_range(numerics.signals, list(suspects))
        norm = self._gradients.own_norm(self._optimization.parameters)
        scale = 1.0 if scaler is None else scaler.get_scale()
        loss = loss.detach() if isinstance(loss, torch.Tensor) else loss
        return _Report(
            None if loss is None else float(loss),
            0.0 if norm is None else float(norm) / scale,
            out_of_range,
            self._randomness.drew_others,
            any(map(fp8.cannot_switch, outside)),
        )

    def _has_gradients(self) -> bool:
        """A closure that accumulates over micro-batches has run its own backward passes."""
        return any(parameter.grad is not None for parameter in self._optimization.parameters)
