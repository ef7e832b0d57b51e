"""Run a step's batch again, on all ranks together, and leave no trace of it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fp8guard.hooks.compilation import Tracing, untraced
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.protocol import Array
from fp8guard.hooks.transfer import Transfer
from fp8guard.training.console import logger
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.optim.grad_norm import Gradients
from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.state import rng
from fp8guard.training.state.training_state import Snapshot, TrainingState, flat

LossClosure = Callable[[], Any]
_MOST_CALLS = 256
_ON_SNAPSHOT = "A rerun on a snapshot's weights"


class RerunFailed(Exception):
    """The user's closure raised, returned no loss, or did not repeat the step."""


@dataclass(frozen=True)
class Outcome:
    loss: float
    grad_norm: float
    out_of_range: bool  # a tensor under suspicion did not fit its FP8 range
    drew_others: bool = False  # random numbers from Python or NumPy, which were not the step's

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


@contextlib.contextmanager
def _preserved(tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
    live = flat(tensors)
    saved = {name: part.to("cpu", copy=True) for name, part in live.items()}
    try:
        yield
    finally:
        for name, part in live.items():
            part.copy_(saved[name])


class Reruns:
    def __init__(
        self,
        randomness: StepRandomness,
        optimization: Optimization,
        gradients: Gradients,
        state: TrainingState,
        watch: Fp8Layers,
        ranks: Ranks,
    ) -> None:
        self._optimization, self._state, self._watch, self._ranks = optimization, state, watch, ranks
        self._randomness, self._gradients = randomness, gradients

    @contextlib.contextmanager
    def scratch_gradients(self) -> Iterator[None]:
        """Must enclose `run`. Gradients are copied too, since DDP's may be views of a reused bucket."""
        parameters = self._optimization.parameters
        grads = [parameter.grad for parameter in parameters]
        mains = [getattr(parameter, "main_grad", None) for parameter in parameters]
        dense = {str(i): g for i, g in enumerate(grads + mains) if g is not None and not g.is_sparse}
        with _preserved(dense):
            try:
                yield
            finally:
                for parameter, grad in zip(parameters, grads, strict=True):
                    parameter.grad = grad

    @contextlib.contextmanager
    def weights_of(self, snapshot: Snapshot) -> Iterator[None]:
        parameters, integrity = self._state.parameters(), self._state.integrity
        own = {name: part.to("cpu", copy=True) for name, part in flat(parameters).items()}
        with self._state.buffers_kept():
            try:
                integrity.begin(_ON_SNAPSHOT)
                self._state.restore_weights(snapshot.tensors, parameters)
                yield
            finally:
                with integrity.restoring(_ON_SNAPSHOT, everything=False):
                    self._state.reshard()
                    self._state.restore_weights(own, parameters)

    def run(
        self,
        replay: LossClosure,
        *,
        outside: Sequence[str] = (),
        suspects: Sequence[int] = (),
        as_used: bool = True,
    ) -> Outcome:
        """Forward and backward with the `outside` layers, which must now be in FP8, switched to BF16."""
        failure = None
        try:
            own = self._run_here(replay, outside, suspects, as_used)
        except Exception as error:
            logger.debug("replay failed", exc_info=True)
            own = None, math.nan, False
            failure = str(error) if isinstance(error, RerunFailed) else f"{type(error).__name__}: {error}"
        results = self._ranks.all_gather_object((*own, failure, self._randomness.drew_others))
        losses = [loss for loss, *_ in results if loss is not None]
        if (failure := next((r[3] for r in results if r[3]), None)) or not losses:
            raise RerunFailed(failure or "it returned no loss")
        norm = self._gradients.whole_norm([result[1] for result in results])
        out_of_range, drew_others = (any(result[column] for result in results) for column in (2, 4))
        return Outcome(sum(losses) / len(losses), norm, out_of_range, drew_others)

    def _run_here(
        self, replay: LossClosure, outside: Sequence[str], suspects: Sequence[int], as_used: bool
    ) -> tuple[float | None, float, bool]:
        watch, scaler = self._watch, self._optimization.scaler
        for parameter in self._optimization.parameters:
            parameter.grad = None
        sampled = {watch.tensors[index][0] for index in suspects}
        with (
            self._state.buffers_kept(),
            self._randomness.again(),
            watch.rerun(as_used=as_used, sample=sampled),
            watch.outside_fp8(outside),
            torch.enable_grad(),
        ):
            loss = replay()
            if isinstance(loss, torch.Tensor) and loss.requires_grad and not self._has_gradients():
                (loss if scaler is None else scaler.scale(loss)).backward()
            transfer = Transfer()
            watch.collect(transfer)
            transfer.run()
            numerics = watch.decode(transfer)
        if watch.ran_in_fp8 and not outside and numerics.hooks_fired and not numerics.fp8_layers:
            raise RerunFailed("it ran no layer in FP8, unlike the step. Enter the FP8 autocast inside it")
        out_of_range = is_out_of_range(numerics.signals, list(suspects))
        norm = self._gradients.own_norm(self._optimization.parameters)
        scale = 1.0 if scaler is None else scaler.get_scale()
        loss = loss.detach() if isinstance(loss, torch.Tensor) else loss
        return (
            None if loss is None else float(loss),
            0.0 if norm is None else float(norm) / scale,
            out_of_range,
        )

    def _has_gradients(self) -> bool:
        """A closure that accumulates over micro-batches has run its own backward passes."""
        return any(parameter.grad is not None for parameter in self._optimization.parameters)
