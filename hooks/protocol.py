"""What the guard needs from an FP8 library. Each library has one adapter that provides it."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import numpy.typing as npt
import torch

from fp8guard.errors import GuardError
from fp8guard.hooks.transfer import Transfer

Array = npt.NDArray[np.float32]
TensorId = tuple[str, str, str]
"""Module name, `input`, `weight` or `grad_output`, and the part of a fused module (or "")."""

KINDS = ("input", "weight", "grad_output")
ON_DEVICE = frozenset(
    {"amax", "scale", "overflow_ratio", "range_bits", "next_overflow_ratio", "next_range_bits"}
)
ATTENTION_PARTS = ("qkv", "out", "softmax")


def attention_among(tensors: Iterable[TensorId]) -> set[str]:
    return {layer for layer, kind, part in tensors if (kind, part) == ("input", ATTENTION_PARTS[-1])}


class AdapterError(GuardError, RuntimeError):
    """The installed library no longer fits its adapter."""


@dataclass(frozen=True, eq=False)
class ScaleGroup:
    """Tensors whose scales must be equal on these ranks, which are numbered as in the default group."""

    ranks: tuple[int, ...]
    tensors: tuple[TensorId, ...]


@dataclass
class Numerics:
    """One step's findings. Arrays follow the adapter's `tensors`; NaN means not measured."""

    signals: dict[str, Array] = field(default_factory=dict)
    # The amax of sampled tensors that ran outside FP8, which sets their scales when they return.
    idle_amax: dict[int, float] = field(default_factory=dict)
    fp8_layers: int = 0
    hooks_fired: bool = False
    layers_bypassed: bool = False  # some run in FP8 without their hooks
    only_in_graphs: bool = False  # compiled, so that only an eager repeat can sample them
    recomputed_outside_fp8: bool = False
    scales_frozen: bool = False
    recipe: str = ""
    shared_scales: dict[ScaleGroup, Array] = field(default_factory=dict)  # for the next casts


class Adapter(Protocol):
    """Every method but the hooks themselves is called between steps, and none waits for the device."""

    tensors: list[TensorId]
    unused: set[str]
    """Attention that has not run in FP8 so far. It has tensors, since it may yet, but is no FP8 layer."""

    def sample(self, layers: Collection[str], tensors: Collection[int], weighed: Collection[int]) -> None:
        """From now on, note how these layers run, and look at the elements of these of their tensors.

        The inputs among `weighed` also get their `weighted_quantization_error`.
        """

    def collect(self, transfer: Transfer) -> None:
        """Queue what was seen since the last call."""

    def signals_on_device(self, names: Collection[str]) -> dict[str, torch.Tensor]:
        """Those of these `ON_DEVICE` signals that `decode` will give, without a copy to the host."""

    def decode(self, transfer: Transfer) -> Numerics:
        """Turn what `collect` queued into signals, once the transfer has run.

        By then the next step's passes may have run, after a call of `sample`.
        """

    def can_rescale(self, tensor: int) -> bool:
        """Whether this tensor is cast with a stored scale."""

    def rescale(self, amax: Mapping[int, float]) -> None:
        """Forget these tensors' histories and expect values up to `amax`."""

    def cannot_switch(self, layer: str, kinds: Collection[str] = ()) -> str | None:
        """Why `set_precision` would have no effect on this layer, or on these `KINDS` of it. Else None."""

    def set_precision(self, layer: str, *, fp8: bool) -> None:
        """Run a layer outside FP8, or hand it back."""

    def safer_recipes(self, layer: str) -> dict[str, str | None]:
        """The recipes that are safer than a layer's present one, best first, and why it cannot take each."""

    def set_recipe(self, layer: str, recipe: str | None) -> None:
        """Run a layer in one of its `safer_recipes`, or in its own again. Being outside FP8 comes first."""

    def state(self) -> dict[str, torch.Tensor]:
        """The live FP8 state, as plain tensors."""

    def restore(self, state: Mapping[str, torch.Tensor]) -> None:
        """Make the FP8 state equal `state`, and then `refresh_weights`."""

    def refresh_weights(self) -> None:
        """Bring what was derived from the weights up to date, and free none of it."""

    def rerun(self, *, as_used: bool) -> AbstractContextManager[None]:
        """Let extra passes run that leave the FP8 state untouched.

        `as_used` casts with the scales of the step last collected, instead of the current ones.
        """

    def close(self) -> None:
        """Remove every hook and patch."""
