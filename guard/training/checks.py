"""Standing checks: FP8 that is wrong, or unseen, without any overflow to show for it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fp8guard.hooks.inert import InertInCopies
from fp8guard.hooks.protocol import Array, Numerics
from fp8guard.hooks.watch import LayerWatch

# The guard raises these itself when no rule reads the signal, so that it is never blind in silence.
BLINDNESS = {
    "fp8_inactive": "no layer ran in FP8. Run the model inside the FP8 autocast, or pass expect_fp8=False",
    "hooks_silent": "the hooks saw no training pass of some or all layers. Call modules rather than their "
    "forward(), and attach to the model that trains. A CUDA graph runs no hooks",
    "recomputed_outside_fp8": "layers that ran in FP8 are recomputed outside it, so their gradients belong "
    "to another forward pass. Use te.checkpoint in place of torch.utils.checkpoint",
    "scales_frozen": "FP8 layers ran but their scales were not updated. Look for an enabled autocast inside "
    "a disabled one, a deep copy of a module that had already run, or a change of recipe or history length",
}
_LOST_STATE = "Save guard.state_dict() with the checkpoint and load it too"
ADVICE = {
    **BLINDNESS,
    "scales_reset": f"FP8 scales are back at 1 although training has begun. {_LOST_STATE}",
    "scales_stale": f"weights were loaded without their FP8 scales. {_LOST_STATE}",
}
_PATIENCE = 3


class StandingChecks:
    def __init__(self, watch: LayerWatch, *, expect_fp8: bool) -> None:
        self._watch, self._expect_fp8 = watch, expect_fp8
        self._blind_steps = 0
        self._scaled, self._restores = False, 0
        self._streaks = dict.fromkeys(BLINDNESS, 0)
        self._stale = False
        self._handle: Any = None

    def watch_loads(self, model: torch.nn.Module) -> None:
        self._handle = model.register_load_state_dict_pre_hook(InertInCopies(self._on_load))

    def _on_load(self, _: Any, state: Mapping[str, Any], *__: Any) -> None:
        # TE leaves a module's extra state empty if its last pass was outside FP8, and then loads nothing.
        extras = (value for name, value in state.items() if name.endswith("_extra_state"))
        self._stale = self._scaled and not any(torch.is_tensor(value) and value.numel() for value in extras)

    def fp8_state_loaded(self) -> None:
        self._stale = False

    def close(self) -> None:
        if self._handle is not None:
            self._handle.remove()

    @property
    def wants_sweep(self) -> bool:
        """The sampled layers may merely have been idle: look at all of them once before saying so."""
        return self._blind_steps == 1

    def signals(self, numerics: Numerics, *, all_switched: bool, optimizer_has_run: bool) -> dict[str, float]:
        found = {"fp8_layers": float(numerics.fp8_layers), "scales_frozen": float(numerics.scales_frozen)}
        if not self._watch.layers:
            return found
        silent = not numerics.hooks_fired
        inactive = not silent and not numerics.fp8_layers and self._expect_fp8 and not all_switched
        self._blind_steps = self._blind_steps + 1 if silent or inactive else 0
        sure = self._blind_steps > 1
        found["hooks_silent"] = float((sure and silent) or numerics.layers_bypassed)
        found["fp8_inactive"] = float(sure and inactive)
        found["recomputed_outside_fp8"] = float(numerics.recomputed_outside_fp8)
        if (ratio := numerics.signals.get("overflow_ratio")) is not None:
            found["overflow"] = float((ratio > 1.000001).any())
        if (scale := numerics.signals.get("scale")) is not None and numerics.fp8_layers:
            # Scales start at 1. Seeing that after training has begun means a load has lost them.
            fresh = bool(np.fmin.reduce(scale) == 1 == np.fmax.reduce(scale))
            # A rollback of the guard's own may rightly return to the time before the first pass.
            restored, self._restores = self._restores != self._watch.restores, self._watch.restores
            begun = (self._scaled and not restored) or (optimizer_has_run and self._blind_steps == 0)
            lost = fresh or (optimizer_has_run and self._a_weight_is_unscaled(scale))
            found["scales_reset"] = float(lost and begun and not numerics.scales_frozen)
            found["scales_stale"] = float(self._stale)
            self._scaled, self._stale = not fresh, False
        return found

    def _a_weight_is_unscaled(self, scale: Array) -> bool:
        """A checkpoint may lack only some layers' state: those whose last pass was outside FP8."""
        kinds = (kind for _, kind, _ in self._watch.tensors)
        return any(kind == "weight" and value == 1 for kind, value in zip(kinds, scale, strict=True))

    def unanswered(self, run: dict[str, float], read_by_rules: frozenset[str]) -> list[str]:
        """The blindness signals that have just lasted long enough to report, once a spell."""
        for name in BLINDNESS:
            self._streaks[name] = self._streaks[name] + 1 if run.get(name) else 0
        return [name for name in BLINDNESS if self._streaks[name] == _PATIENCE and name not in read_by_rules]
