"""Did the update arrive, and how large was it against the weight?"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fp8guard.hooks.capture import capturing
from fp8guard.hooks.compilation import Tracing, untraced
from fp8guard.hooks.products import is_plain
from fp8guard.hooks.protocol import Array
from fp8guard.hooks.samples import unnoticed
from fp8guard.hooks.storage import local
from fp8guard.training.measure.checks import intended
from fp8guard.training.measure.checks.matrices import Matrix, positions, unquantized, usual_size, values
from fp8guard.training.measure.checks.readings import Readings
from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.optim.slots import Slot

# Adam moves no element by much more than three times the rate.
_BEYOND_ADAM = 10
_FP32_STEP = 2.0**-21  # four units in the last place
_PARTED = 0.25  # more than rounding to any format gives
_SURE = 200  # elements that a full step would change, before it means something that none did


@dataclass(eq=False)
class _Update:
    matrix: Matrix
    slot: Slot | None  # None if the optimizer holds a master or a shard in the weight's place
    at: torch.Tensor
    taken: dict[str, Any] = field(default_factory=dict)
    stepped: bool = False


class UpdateCheck:
    """A weight is read on either side of its optimizer's step. One with a master elsewhere is read again at
    the next step, since the copy from the master may come at any time until the forward pass.
    """

    def __init__(
        self,
        optimization: Optimization,
        left_out: Collection[Matrix],
        readings: Readings,
        warn: Callable[[str], None],
    ) -> None:
        self._optimization, self._left_out, self._readings = optimization, left_out, readings
        self._warn = warn
        self._updates: list[_Update] = []
        self._rate, self._peak_rate, self._at_full_rate = math.nan, 0.0, False
        hook = untraced(self._after_step, Tracing())
        self._handles = [optimizer.register_step_post_hook(hook) for optimizer in optimization.hookable]

    def begin(self, matrices: Sequence[Matrix], slots: Mapping[int, Slot]) -> None:
        """Queue what the last update did, and read these weights before the coming one."""
        for update in self._updates:
            if update.stepped:
                if update.slot is None:
                    weight = update.matrix.parameter
                    update.taken |= {"after": values(weight, update.at), **_main_param(weight, update.at)}
                self._readings.add(update.matrix.tensor, _judge, **update.taken)
        self._updates = []
        for matrix in matrices:
            weight, gradient = matrix.parameter, matrix.gradient
            slot = slots.get(id(weight))
            if matrix in self._left_out or not weight.requires_grad or not local(weight).numel():
                continue
            if gradient is None or not is_plain(gradient):
                continue
            at, stored = positions(weight), unquantized(weight)
            taken = {
                "before": values(weight, at),
                "master_before": slot and slot.master(at),
                "gradient": torch.take(gradient, at) if gradient.shape == local(weight).shape else None,
                "resolution": 0.5 if stored is None else torch.finfo(stored.dtype).eps,
                "usual_size": usual_size(weight),
            }
            self._updates.append(_Update(matrix, slot, at, taken))

    def follow_rate(self, rate: float) -> None:
        """A warm-up and the end of a decay are meant to make updates too small to count."""
        self._peak_rate = max(self._peak_rate, rate)
        self._rate, self._at_full_rate = rate, self._peak_rate / 2 <= rate <= self._rate

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if not self._updates or capturing():
            return
        with unnoticed(optimizer, self._warn):
            for update in self._updates:
                slot, at = update.slot, update.at
                if slot is None:
                    groups = self._optimization.groups
                    update.taken |= {"rate": self._rate, "adam": all("betas" in group for group in groups)}
                elif slot.optimizer is optimizer:
                    rate = slot.group.get("lr")
                    update.taken |= {
                        "after": values(slot.parameter, at),
                        "master_after": slot.master(at),
                        "rate": rate.clone() if torch.is_tensor(rate) else rate,
                        "adam": "betas" in slot.group,
                        "shows_masters": intended.family_of(type(optimizer)) is not None,
                        **(intended.ingredients(slot, at) if self._at_full_rate else {}),
                    }
                else:
                    continue
                update.stepped = True

    def forget(self) -> None:
        self._updates = []

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()


def _main_param(weight: Any, at: torch.Tensor) -> dict[str, torch.Tensor]:
    """Megatron's master, or some of this rank's shard of it, whose place in the weight is not known."""
    master = getattr(weight, "main_param", None)
    if master is None or not is_plain(master) or master.device != at.device or not master.numel():
        return {}
    if master.numel() == local(weight).numel():
        return {"master_after": torch.take(master, at)}
    return {"master_shard": torch.take(master, positions(master))}


def _rms(array: Array) -> float:
    return float(np.sqrt(array @ array / len(array)))


def _judge(
    *,
    before: Array,
    after: Array,
    gradient: Array | None,
    rate: Any,
    adam: bool,
    resolution: float,
    usual_size: float,
    master_before: Array | None,
    master_after: Array | None = None,
    master_shard: Array | None = None,
    shows_masters: bool = False,
    **ingredients: Any,
) -> dict[str, float]:
    # A weight that begins at zero is held against the size that its shape would have at initialisation.
    size, moved = max(_rms(before), usual_size), _rms(after - before)
    found = {}
    if (master := master_shard if master_after is None else master_after) is not None:
        # Against a shard, only a weight of all zeros is known to be wrong.
        gap = _rms(after - master) if master_shard is None else _rms(master) * (not after.any())
        found["layer_master_gap"] = gap / max(_rms(master), usual_size)
        if found["layer_master_gap"] > _PARTED:
            return found  # whatever the weight did, it was not the update's doing
    if master_before is not None and master_after is not None:
        before, after = master_before, master_after
    change = after - before
    rate = math.nan if rate is None else float(np.max(rate))
    if adam and rate >= 0:
        # The cures differ, and the one for stale masters overwrites them.
        signal = "layer_update_excess" if shows_masters and master is None else "layer_master_error"
        found[signal] = moved / size if moved > _BEYOND_ADAM * rate else 0.0
    found["layer_update_ratio"] = _rms(change) / size
    if ingredients:
        meant = intended.change(before, rate, **ingredients)
        meant[np.abs(meant) < _FP32_STEP * np.abs(before)] = 0  # no master would have kept these either
        found["layer_update_lost"] = 1 - change @ meant / (meant @ meant)
    elif moved == 0 and gradient is not None:
        step = rate * (np.abs(gradient) > 1e-7 if adam else np.abs(gradient))
        if np.fmin(step / (resolution * np.abs(before)), step > 0).sum() > _SURE:
            found["layer_update_lost"] = 1.0
    return found
