"""Write delayed-scaling state: a rescale, or the return to a saved state."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from fp8guard.hooks.te import private
from fp8guard.hooks.te.layers import Layer
from fp8guard.hooks.te.private.ops import Op
from fp8guard.hooks.wrapping import wrap_forward

# Room above the amax that a rescale expects. One bit of range, against clipping on the next step.
HEADROOM = 2.0
_DIRECTIONS = (private.FORWARD, private.BACKWARD)
_FP32_MAX = torch.finfo(torch.float32).max


def rescale(layer: Layer, tensor: int, amax: float) -> None:
    direction, slot = layer.slot(tensor)
    state = private.delayed(layer.module, direction)
    if state is None:
        return
    expected = min(amax * HEADROOM, _FP32_MAX)
    state.history[:, slot] = 0
    if len(state.history) > 1:  # without this seed the scale would last for one update only
        state.history[-1, slot] = expected
    margin = getattr(private.recipe(layer.module), "margin", 0)
    largest = private.cast_format(layer.module, direction).largest
    state.scale[slot] = min(largest / expected / 2**margin, _FP32_MAX)


class ScaleState:
    """Scales and histories as plain tensors. TE's own pickle of them is empty after a BF16 pass."""

    def __init__(self, modules: dict[str, Any]) -> None:
        self._modules = modules
        self._waiting: dict[str, tuple[dict[str, torch.Tensor], Callable[[], None]]] = {}

    @staticmethod
    def _live(name: str, module: Any) -> dict[str, torch.Tensor]:
        found = {}
        for direction in _DIRECTIONS:
            if state := private.stored_scales(module, direction):
                found[f"{name}.{direction}.scale"] = state.scale
                found[f"{name}.{direction}.amax_history"] = state.history
        return found

    def tensors(self) -> dict[str, torch.Tensor]:
        found = {key: value for saved, _ in self._waiting.values() for key, value in saved.items()}
        for name, module in self._modules.items():
            found.update(self._live(name, module))
        return found

    def restore(self, saved: Mapping[str, torch.Tensor]) -> None:
        self.close()
        for name, module in self._modules.items():
            if live := self._live(name, module):
                _write(live, saved)
            elif f"{name}.{private.FORWARD}.scale" in saved:
                keys = [f"{name}.{way}.{part}" for way in _DIRECTIONS for part in ("scale", "amax_history")]
                self._wait(name, module, {key: saved[key].clone() for key in keys})
        private.drop_abandoned_recomputes(list(self._modules.values()))

    def _wait(self, name: str, module: Any, saved: dict[str, torch.Tensor]) -> None:
        """A new process has no state until its first FP8 forward, which alone knows the recipe."""

        def load(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if private.fp8_enabled():
                private.create_state(module, private.gemms(module))
                _write(self._live(name, module), saved)
                self._waiting.pop(name)[1]()
            return forward(*args, **kwargs)

        caller = module.caller if isinstance(module, Op) else module
        self._waiting[name] = saved, wrap_forward(caller, load, outermost=True)

    def close(self) -> None:
        for _, undo in self._waiting.values():
            undo()
        self._waiting = {}


def _write(live: Mapping[str, torch.Tensor], saved: Mapping[str, torch.Tensor]) -> None:
    """What was saved for another number of experts is left out. Only the trainer can reshard that."""
    for key, tensor in live.items():
        source = saved.get(key)
        if source is None:  # TE created this state after the save
            tensor.fill_(1 if key.endswith(".scale") else 0)
        elif source.shape == tensor.shape:
            tensor.copy_(source)
        elif source.shape[-1] == tensor.shape[-1]:  # another history length: keep the newest rows that fit
            rows = min(len(source), len(tensor)) - 1
            tensor.zero_()
            tensor[len(tensor) - rows :].copy_(source[len(source) - rows :])
