"""Measure one step on this rank, with one device-to-host copy."""

import contextlib
import math
import numbers
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.protocol import Array, Numerics
from fp8guard.hooks.storage import local
from fp8guard.hooks.transfer import Transfer
from fp8guard.training.callbacks import Callback, Restore
from fp8guard.training.control import Control
from fp8guard.training.measure.adam_rms import AdamLag
from fp8guard.training.measure.checks.checksums import Checksum, Checksums
from fp8guard.training.measure.checks.layer_checks import LayerChecks
from fp8guard.training.measure.fp8_signals import Fp8Checks
from fp8guard.training.optim.grad_norm import Gradients
from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.options import OptionError
from fp8guard.training.progress import Progress
from fp8guard.training.state.corruption import Corruption
from fp8guard.training.state.snapshots import Snapshots

Scalar = float | torch.Tensor
# A loss scaler finds its scale by overflowing. Halving it more often in a row than this is no search.
_ROUTINE_OVERFLOWS = 24
# What a trainer logs for a step of several micro-batches, of which some may have no label.
LOSS_WITHOUT_NANS = "loss without NaNs"


def scalar(name: str, value: Any) -> Scalar:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        # A copy, because loops go on to divide or accumulate their loss in place.
        return (value.to_local() if hasattr(value, "to_local") else value).detach().clone()
    if isinstance(value, numbers.Real) or (isinstance(value, np.ndarray | np.bool_) and value.size == 1):
        return float(value.item() if isinstance(value, np.ndarray) else value)
    what = f"a tensor of shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
    raise OptionError(f"{name} must be one number, not {what}.")


@dataclass(frozen=True)
class LocalMetrics:
    run: Mapping[str, float]
    numerics: Numerics
    loss_weight: float  # this rank's share in the mean loss
    corruption: Corruption | None
    scaler_skips: bool
    checksum: Checksum | None
    waited: float  # seconds in the copy, which on a GPU is mostly the backward pass finishing


class Collector(Callback):
    def __init__(
        self,
        progress: Progress,
        optimization: Optimization,
        gradients: Gradients,
        adam: AdamLag,
        fp8: Fp8Layers,
        checks: Fp8Checks,
        layer_checks: LayerChecks,
        checksums: Checksums,
        snapshots: Snapshots,
        control: Control,
        warn: Callable[[str], None],
    ) -> None:
        self._progress, self._optimization, self._gradients = progress, optimization, gradients
        self._adam, self._fp8, self._checks, self._snapshots = adam, fp8, checks, snapshots
        self._layer_checks, self._checksums = layer_checks, checksums
        self._control, self._warn = control, warn
        self._losses: list[tuple[Scalar, Scalar | None]] = []
        self._logged: dict[str, Scalar] = {}
        self._clock: float | None = None
        self._overflows = 0

    def observe(self, loss: Any, tokens: Any = None) -> None:
        self._losses.append((scalar("loss", loss), None if tokens is None else scalar("tokens", tokens)))

    def log(self, name: str, value: Any) -> None:
        self._logged[name] = scalar(name, value)

    def on_rollback(self, restore: Restore | None) -> None:
        self._losses = []
        self._layer_checks.forget()

    def collect(self, loss: Any, grad_norm: Any, compared: Mapping[str, Array]) -> LocalMetrics:
        """`compared` are the tensor signals that came from comparing the ranks on the last step."""
        transfer, first = Transfer(), self._clock is None

        def queue(value: Scalar | None) -> Callable[[], float]:
            if not isinstance(value, torch.Tensor):
                return lambda: math.nan if value is None else float(value)
            ticket = transfer.add(value)
            return lambda: float(transfer[ticket][0])

        values: dict[str, Scalar | None] = {"loss": None if loss is None else scalar("loss", loss)}
        given = None if grad_norm is None else scalar("grad_norm", grad_norm)
        self._optimization.unscale()
        norm = self._gradients.measure(self._optimization.parameters, given)
        values |= {"grad_norm": norm, "lr": self._optimization.learning_rate()}
        values |= {"adam_rms": self._adam.sample()} | self._logged
        queued = {name: queue(value) for name, value in values.items() if value is not None}
        micro = [(queue(each), queue(tokens)) for each, tokens in self._losses]
        self._losses, self._logged = [], {}
        with self._tolerating("check the layers"):
            self._layer_checks.repeat()
        collected = False
        with self._tolerating("read the FP8 layers"):
            self._fp8.collect(transfer)
            collected = True
        with self._tolerating("check the layers"):
            self._layer_checks.collect(transfer)
            self._checksums.collect(self._progress.step, transfer)
        started = time.perf_counter()
        transfer.run()
        now = time.perf_counter()

        run = {name: value() for name, value in queued.items()}
        weight = _add_micro_batches(run, [(each(), tokens()) for each, tokens in micro])
        rest = run.pop(LOSS_WITHOUT_NANS, math.nan)
        if (
            math.isnan(run.get("loss", 0.0))
            and math.isfinite(rest)
            and 0 < run.get("grad_norm", 0) < math.inf
        ):
            run |= {
                "loss": rest,
                "nonfinite": 0.0,
            }  # a NaN that reached no gradient was a mean over no labels
        if self._clock is not None:
            run["step_seconds"] = now - self._clock
        self._clock = now
        if torch.cuda.is_initialized():
            run.setdefault("memory_bytes", torch.cuda.max_memory_allocated())
        numerics = Numerics()
        if collected:
            with self._tolerating("read the FP8 layers"):
                numerics = self._fp8.decode(transfer)
        scaler_skips = self._judge_finite(run, numerics)
        self._fp8.remember(numerics)
        corruption = self._snapshots.corruption()
        # Skipping cures a bad batch but never bad weights, so look at them once trouble has begun.
        if corruption is None and (run["nonfinite"] or self._progress.dropped_in_a_row == 1):
            corruption = self._snapshots.check_live()
        has_run = first and any(map(_has_trained, self._optimization.optimizers))
        run = self._control.readings() | self._checks.signals(numerics, optimizer_has_run=has_run) | run
        run |= {"step": self._progress.step, "corrupt_state": float(corruption is not None)}
        numerics.signals = self._layer_checks.widen(numerics.signals) | dict(compared)
        with self._tolerating("check the layers"):
            self._layer_checks.decode(transfer, run, numerics.signals)
        checksum = self._checksums.decode(transfer)
        return LocalMetrics(run, numerics, weight, corruption, scaler_skips, checksum, waited=now - started)

    @contextlib.contextmanager
    def _tolerating(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the run goes on, and the silent hooks raise an alert
            self._warn(f"cannot {doing} ({type(error).__name__}: {error})")

    def _judge_finite(self, run: dict[str, float], numerics: Numerics) -> bool:
        bad_loss = bool(run.get("nonfinite")) or not math.isfinite(run.get("loss", 0.0))
        bad_gradients = not math.isfinite(run.get("grad_norm", 0.0))
        scaler_skips = bad_gradients and self._optimization.scaler is not None
        self._overflows = self._overflows + 1 if scaler_skips else 0
        if scaler_skips and not bad_loss and self._overflows <= _ROUTINE_OVERFLOWS:
            bad_gradients = False
            del run["grad_norm"]
            gradients = [
                index for index, (_, kind, _) in enumerate(self._fp8.tensors) if kind == "grad_output"
            ]
            for values in numerics.signals.values():
                values[gradients] = np.nan
        run["nonfinite"] = float(bad_loss or bad_gradients)
        return scaler_skips


def _add_micro_batches(run: dict[str, float], micro: list[tuple[float, float]]) -> float:
    """Fold the observed losses into `run`. Returns the weight of its loss among the ranks'."""
    counted = bool(micro) and all(tokens >= 0 for _, tokens in micro)
    if counted:
        run["tokens"] = sum(tokens for _, tokens in micro)
    # A micro-batch with no tokens has a mean of 0 / 0. If that reached the gradients, their norm says so.
    weighed = [(loss, tokens if counted else 1.0) for loss, tokens in micro if tokens != 0]
    if math.isnan(run.get("tokens", 0.0)):  # a trainer that can tell only whether there are any
        del run["tokens"]
    if not micro and run.get("tokens") == 0 and math.isnan(run.get("loss", 0.0)):
        run["loss"] = 0.0
        return 1e-9  # so that it shows only if no other rank has a loss
    if len(weighed) < len(micro) and not math.isfinite(run.get("loss", 0.0)):
        del run["loss"]
    if not all(math.isfinite(loss) for loss, _ in weighed):
        run["nonfinite"] = 1.0
    total = sum(weight for _, weight in weighed)
    if weighed and "loss" not in run:
        run["loss"] = sum(loss * weight for loss, weight in weighed) / total
    return (total or 1.0) if "loss" in run else 0.0


def _has_trained(optimizer: Any) -> bool:
    """Looking for a checkpoint, Megatron FSDP makes the moments by a step on gradients of zero."""
    entries = (entry for entry in optimizer.state.values() if isinstance(entry, dict))
    squares = [local(entry["exp_avg_sq"]) for entry in entries if "exp_avg_sq" in entry]
    if not squares or any(type(each) is not torch.Tensor or each.element_size() == 1 for each in squares):
        return bool(optimizer.state)
    return any(each.any() for each in squares)
