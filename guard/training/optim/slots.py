"""A few true values of a parameter's moments and master weight, however its optimizer stores them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fp8guard.hooks.storage import elements, local

_BITSANDBYTES_BLOCK = 256


@dataclass(frozen=True, eq=False)
class Slot:
    """One parameter as its optimizer holds it. Under Megatron that is the FP32 master, or a flat shard.

    `at` holds flat indices into this rank's shard, on the parameter's device. Each reader returns those
    elements as a new FP32 tensor, without waiting for the device. It returns None if there is no such
    tensor, if that lies on another device, or if a few elements cannot be decoded without the rest.
    """

    optimizer: Any
    group_index: int
    parameter: torch.Tensor

    @property
    def group(self) -> dict[str, Any]:
        """Looked up each time, since loading an optimizer's state replaces its groups."""
        group: dict[str, Any] = self.optimizer.param_groups[self.group_index]
        return group

    @property
    def steps(self) -> float | torch.Tensor:
        """How many updates the moments have seen."""
        steps: float | torch.Tensor = self._state.get("step", self.group.get("step", 0))
        return steps

    @property
    def _state(self) -> Mapping[str, Any]:
        state: Mapping[str, Any] = self.optimizer.state.get(self.parameter, {})
        return state

    def weight(self, at: torch.Tensor) -> torch.Tensor | None:
        return self._read(self.parameter, at)

    def gradient(self, at: torch.Tensor) -> torch.Tensor | None:
        decoupled = getattr(self.parameter, "decoupled_grad", None)  # TE's, where the types differ
        return self._read(self.parameter.grad if decoupled is None else decoupled, at)

    def first_moment(self, at: torch.Tensor) -> torch.Tensor | None:
        return self._bitsandbytes(1, at) if "state2" in self._state else self._unscaled("exp_avg", at)

    def momentum(self, at: torch.Tensor) -> torch.Tensor | None:
        return self._read(self._state.get("momentum_buffer"), at)

    def second_moment(self, at: torch.Tensor) -> torch.Tensor | None:
        return self._bitsandbytes(2, at) if "state2" in self._state else self._unscaled("exp_avg_sq", at)

    def master(self, at: torch.Tensor) -> torch.Tensor | None:
        """The more precise weight that the optimizer keeps beside the parameter, and really updates."""
        master, error = self._state.get("master_param"), self._state.get("kahan_comp")
        if master is not None and master.dtype is not torch.int16:
            return self._unscaled("master_param", at)
        rest = self._read(error if master is None else master, at)
        if rest is None or (weight := self.weight(at)) is None:
            return None
        if master is None:
            return weight + rest
        # TE keeps only the lower 16 bits, as a signed distance from the rounded BF16 weight.
        return (weight.view(torch.int32) + rest.int()).view(torch.float32)

    def _read(self, tensor: Any, at: torch.Tensor) -> torch.Tensor | None:
        if not isinstance(tensor, torch.Tensor) or tensor.is_sparse:
            return None
        # A factored or low-rank moment has no element for each weight.
        fits = local(tensor).shape == local(self.parameter).shape and tensor.device == self.parameter.device
        return elements(tensor, at) if fits else None

    def _unscaled(self, name: str, at: torch.Tensor) -> torch.Tensor | None:
        values = self._read(self._state.get(name), at)
        scales = getattr(self.optimizer, "_scales", {}).get(self.parameter, {})  # TE's FusedAdam
        if values is None or name not in scales or self._state[name].dtype is not torch.float16:
            return values
        unscaled: torch.Tensor = values * scales[name]
        return unscaled

    def _bitsandbytes(self, order: int, at: torch.Tensor) -> torch.Tensor | None:
        state = self._state
        values = self._read(state[f"state{order}"], at)
        if values is None or state[f"state{order}"].dtype is not torch.uint8:
            return values
        peaks = state.get(f"absmax{order}")
        if peaks is None or len(peaks) != -(-self.parameter.numel() // _BITSANDBYTES_BLOCK):
            return None
        decoded: torch.Tensor = state[f"qmap{order}"][values.long()] * peaks[at // _BITSANDBYTES_BLOCK]
        return decoded
