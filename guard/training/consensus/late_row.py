"""The exchange of a step that is judged late, whose row is sent before the host has read anything of it.

The row has the loss and the norm, straight from the device. What the host works out from the step's readings
goes with the next row.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fp8guard.hooks.protocol import Numerics
from fp8guard.record.table import ABSENT
from fp8guard.rules.gate import weight_of
from fp8guard.rules.verdict import Verdict
from fp8guard.training.consensus.signal_row import BITS, HELD, LOSS_WEIGHT, Sent
from fp8guard.training.flags import Flag
from fp8guard.training.measure.collector import LocalMetrics
from fp8guard.training.measure.losses import is_empty
from fp8guard.training.measure.scalars import ON_DEVICE

_BRIEF = ("overflow", "large_overflow", "scales_reset", "scales_stale", "scales_frozen")  # up for one step
_NEEDED = ("fp8_layers", "lr")  # in every row, though the host may have only the last step's


@dataclass(frozen=True)
class Backlog:
    """What this rank has read last, and which of that has missed its step's row."""

    last: LocalMetrics = field(default_factory=lambda: LocalMetrics({"fp8_layers": 0.0}, Numerics()))
    signals: Mapping[str, float] = field(default_factory=dict)
    verdicts: Sequence[Verdict] = ()
    troubled: bool = False

    def with_read(self, run: Mapping[str, float]) -> dict[str, float]:
        """The signals for the row of a step that the host has waited for."""
        raised = {name: max(self.signals[name], run[name]) for name in self.signals.keys() & run & {*_BRIEF}}
        return {**self.signals, **run, **raised}

    def with_unread(self, known: Mapping[str, float]) -> dict[str, float]:
        """Those for the row of a step that it has not, of which it has only the `known` ones."""
        needed = {name: self.last.run[name] for name in _NEEDED if name in self.last.run}
        return {**needed, **self.signals, **{n: value for n, value in known.items() if n not in ON_DEVICE}}


def device_columns(own: Mapping[str, Any], weight: Any, held: Any) -> dict[str, Any]:
    """This rank's part of the row, from its signals on the device."""
    columns = {**own, LOSS_WEIGHT: weight, HELD: held}
    if "tokens" in own:
        columns["tokens"] = torch.where(own["tokens"].isnan(), ABSENT, own["tokens"])
    if isinstance(weight, torch.Tensor):
        columns["loss"] = torch.where(weight > 0, own["loss"], ABSENT)
    return columns


def run_on_device(sent: Sent, own: Mapping[str, Any], weight: Any) -> dict[str, Any]:
    """The run signals that `Consensus.receive` will give."""
    run = {**own, "corrupt_state": sent.run["corrupt_state"]}
    if sent.row is not None:
        table = sent.row.on_device
        run = {name: table[name].max() for name in ("nonfinite", "corrupt_state", "grad_norm")}
        weights, weight = table[LOSS_WEIGHT], table[LOSS_WEIGHT].sum()
        run["loss"] = torch.where(weights > 0, table["loss"] * weights, 0.0).sum() / weight
        run["tokens"] = table["tokens"].nan_to_num(-1).max()  # all that matters is whether it is 0
    if "tokens" in run and "loss" in run:
        empty = is_empty(run)
        run |= {"loss": run["loss"].masked_fill(empty, math.nan), "nonfinite": run["nonfinite"] + empty}
    return {**run, weight_of("loss"): weight}


def any_holds(sent: Sent, own: Any) -> Any:
    """Whether any rank's tensors hold the update back."""
    return own if sent.row is None else sent.row.on_device[HELD].any()


def any_raised(sent: Sent, flag: Flag) -> Any:
    return sent.flags[flag] if sent.row is None else (sent.row.on_device[BITS].long() & 1 << flag).any()
