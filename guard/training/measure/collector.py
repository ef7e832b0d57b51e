"""Measure one step on this rank, with one device-to-host copy."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.protocol import Array, Numerics
from fp8guard.hooks.storage import local
from fp8guard.hooks.tolerance import Tolerating
from fp8guard.hooks.transfer import Transfer
from fp8guard.training.callbacks import Callback, Restore, Step
from fp8guard.training.control import Control
from fp8guard.training.flags import Flags
from fp8guard.training.measure.adam_rms import AdamLag
from fp8guard.training.measure.checks.checksums import Checksum, Checksums
from fp8guard.training.measure.checks.layer_checks import LayerChecks
from fp8guard.training.measure.fp8_signals import Fp8Checks
from fp8guard.training.measure.scalars import ON_DEVICE, Scalar, Scalars, scalar
from fp8guard.training.optim.grad_norm import Gradients
from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.progress import Progress
from fp8guard.training.state.corruption import Corruption
from fp8guard.training.state.snapshots import Snapshots

# A loss scaler finds its scale by overflowing. Halving it more often in a row than this is no search.
_ROUTINE_OVERFLOWS = 24


@dataclass(frozen=True)
class Measurement:
    """A step's readings, before they have reached the host."""

    transfer: Transfer
    scalars: Scalars
    known: Mapping[str, float]  # the run signals that need no copy
    corruption: Corruption | None
    has_fp8: bool
    first_after_training: bool


@dataclass(frozen=True)
class LocalMetrics:
    run: Mapping[str, float]
    numerics: Numerics
    loss_weight: float = 0.0  # this rank's share in the mean loss
    corruption: Corruption | None = None
    scaler_skips: bool = False
    checksum: Checksum | None = None
    read_late: Collection[str] = ()  # the run signals that a late step's exchange lacks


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
        self._control = control
        # The run goes on, and the silent hooks raise an alert.
        self._reading, self._checking = (
            Tolerating("read the FP8 layers", warn),
            Tolerating("check the layers", warn),
        )
        self._losses: list[tuple[Scalar, Scalar | None]] = []
        self._logged: dict[str, Scalar] = {}
        self._clock: float | None = None
        self._overflows, self._doubts_state = 0, False

    def observe(self, loss: Any, tokens: Any = None) -> None:
        self._losses.append((scalar("loss", loss), None if tokens is None else scalar("tokens", tokens)))

    def log(self, name: str, value: Any) -> None:
        self._logged[name] = scalar(name, value)

    def on_rollback(self, restore: Restore | None) -> None:
        self._losses = []
        self._layer_checks.forget()

    def collect(self, loss: Any, grad_norm: Any) -> Measurement:
        """Queue all that the step's passes have left, without waiting for them."""
        transfer = Transfer()
        values: dict[str, Scalar | None] = {"loss": None if loss is None else scalar("loss", loss)}
        given = None if grad_norm is None else scalar("grad_norm", grad_norm)
        self._optimization.unscale()
        norm = self._gradients.measure(self._optimization.parameters, given)
        values |= {"grad_norm": norm, "lr": self._optimization.learning_rate(), **self._logged}
        scalars = Scalars({name: v for name, v in values.items() if v is not None}, self._losses, transfer)
        self._losses, self._logged = [], {}
        self._adam.collect(transfer)
        with self._checking:
            self._layer_checks.repeat()
        has_fp8 = False
        with self._reading:
            self._fp8.collect(transfer)
            has_fp8 = True
        with self._checking:
            self._layer_checks.collect(transfer)
            self._checksums.collect(self._progress.step, transfer)
        corruption = self._snapshots.corruption()
        known = self._control.readings() | scalars.known
        if torch.cuda.is_initialized():
            known.setdefault("memory_bytes", torch.cuda.max_memory_allocated())
        known |= {"step": self._progress.step, "corrupt_state": float(corruption is not None)}
        resumed = self._clock is None and any(map(_has_trained, self._optimization.optimizers))
        return Measurement(transfer, scalars, known, corruption, has_fp8, resumed)

    def timed(self, measurement: Measurement) -> Measurement:
        """With the time since the last step. Call it once a step, after any wait for the device."""
        last, self._clock = self._clock, time.perf_counter()
        if last is None:
            return measurement
        return replace(measurement, known={**measurement.known, "step_seconds": self._clock - last})

    def signals_on_device(self, measurement: Measurement, names: Collection[str]) -> dict[str, torch.Tensor]:
        with self._reading:
            return self._fp8.signals_on_device(names) if measurement.has_fp8 else {}
        return {}

    def read(
        self, measurement: Measurement, compared: Mapping[str, Array], *, may_wait: bool
    ) -> LocalMetrics:
        """Once the transfer has run. `compared` are the tensor signals from comparing the ranks before."""
        transfer, corruption = measurement.transfer, measurement.corruption
        run, weight = measurement.scalars.on_host()
        lag, numerics = self._adam.decode(run.get("grad_norm", 0.0)), Numerics()
        if measurement.has_fp8:
            with self._reading:
                numerics = self._fp8.decode(transfer)
        scaler_skips = self._judge_finite(run, numerics)
        self._fp8.remember(numerics)
        # Skipping cures a bad batch but never bad weights, so look at them once trouble has begun.
        if corruption is None and (run["nonfinite"] or self._progress.dropped_in_a_row == 1):
            corruption = self._snapshots.check_live() if may_wait else None
            self._doubts_state = not may_wait
        health = self._checks.signals(numerics, optimizer_has_run=measurement.first_after_training)
        known = {name: v for name, v in measurement.known.items() if name not in measurement.scalars.known}
        run = {**health, **lag, **known, **run, "corrupt_state": float(corruption is not None)}
        numerics.signals = self._layer_checks.widen(numerics.signals) | dict(compared)
        with self._checking:
            self._layer_checks.decode(run, numerics.signals)
        checksum, late = self._checksums.decode(transfer), run.keys() - measurement.known.keys() - ON_DEVICE
        return LocalMetrics(run, numerics, weight, corruption, scaler_skips, checksum, late)

    def post_launch(self, flags: Flags) -> None:
        if self._doubts_state:
            self._doubts_state = False
            self._snapshots.check_soon()

    def post_update(self, step: Step) -> None:
        if step.held:  # the optimizer has stepped, and rightly changed nothing
            self._layer_checks.forget_updates()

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


def _has_trained(optimizer: Any) -> bool:
    """Looking for a checkpoint, Megatron FSDP makes the moments by a step on gradients of zero."""
    entries = (entry for entry in optimizer.state.values() if isinstance(entry, dict))
    squares = [local(entry["exp_avg_sq"]) for entry in entries if "exp_avg_sq" in entry]
    if not squares or any(type(each) is not torch.Tensor or each.element_size() == 1 for each in squares):
        return bool(optimizer.state)
    return any(each.any() for each in squares)
