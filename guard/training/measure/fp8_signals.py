"""Standing checks: FP8 that is wrong, or unseen, without any overflow to show for it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fp8guard.hooks.capture import CAPTURED
from fp8guard.hooks.inert import InertInCopies
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.protocol import Array, Numerics
from fp8guard.rules.catalog import LARGE_OVERFLOW


class Fp8Checks:
    def __init__(self, model: torch.nn.Module, fp8: Fp8Layers, *, expect_fp8: bool) -> None:
        self._fp8, self._expect_fp8 = fp8, expect_fp8
        self._blind_steps = 0
        self._scaled, self._restores = False, 0
        self._stale = False
        self._graphed = fp8.graphs.hold_any(fp8.layers)
        self._handle = model.register_load_state_dict_pre_hook(InertInCopies(self._on_load))

    def _on_load(self, _: Any, state: Mapping[str, Any], *__: Any) -> None:
        # TE leaves a module's extra state empty if its last pass was outside FP8, and then loads nothing.
        extras = (value for name, value in state.items() if name.endswith("_extra_state"))
        self._stale = self._scaled and not any(torch.is_tensor(value) and value.numel() for value in extras)

    def fp8_state_loaded(self) -> None:
        self._stale = False

    def close(self) -> None:
        self._handle.remove()

    @property
    def doubts_samples(self) -> bool:
        """The sampled layers may merely have been idle: listen to all of them once before saying so."""
        return self._blind_steps == 1

    def signals(self, numerics: Numerics, *, optimizer_has_run: bool) -> dict[str, float]:
        found = {"fp8_layers": float(numerics.fp8_layers), "scales_frozen": float(numerics.scales_frozen)}
        if not self._fp8.layers:
            return found
        if not self._fp8.attention <= self._fp8.unused:
            found["fp8_attention"] = 1.0
        self._look_for_graphs(numerics)
        silent = not numerics.hooks_fired and not self._graphed
        inactive = numerics.hooks_fired and not numerics.fp8_layers
        inactive &= self._expect_fp8 and not self._fp8.all_switched
        self._blind_steps = self._blind_steps + 1 if silent or inactive else 0
        sure = self._blind_steps > 1
        found["hooks_silent"] = float((sure and silent) or (numerics.layers_bypassed and not self._graphed))
        found["fp8_inactive"] = float(sure and inactive)
        found["recomputed_outside_fp8"] = float(numerics.recomputed_outside_fp8)
        if (ratio := numerics.signals.get("overflow_ratio")) is not None:
            worst = np.fmax.reduce(ratio)
            found["overflow"] = float(worst > 1.000001)
            found["large_overflow"] = float(worst > LARGE_OVERFLOW)
        if (scale := numerics.signals.get("scale")) is not None and numerics.fp8_layers:
            # Scales start at 1. Seeing that after training has begun means a load has lost them.
            fresh = bool(np.fmin.reduce(scale) == 1 == np.fmax.reduce(scale))
            # A rollback of the guard's own may rightly return to the time before the first pass.
            restored, self._restores = self._restores != self._fp8.restores, self._fp8.restores
            begun = (self._scaled and not restored) or (optimizer_has_run and self._blind_steps == 0)
            lost = fresh or (optimizer_has_run and self._a_weight_is_unscaled(scale))
            found["scales_reset"] = float(lost and begun and not numerics.scales_frozen)
            found["scales_stale"] = float(self._stale)
            self._scaled, self._stale = not fresh, False
        return found

    def _look_for_graphs(self, numerics: Numerics) -> None:
        """Hooks that are silent for this reason are no fault."""
        fp8, captured = self._fp8, False
        if not fp8.graphs.whole and torch.cuda.is_initialized():
            for layer in fp8.listened:
                if fp8.cannot_switch(layer) == CAPTURED:
                    fp8.graphs.note_capture(layer)
                    captured = True
        if not self._graphed and (captured or numerics.layers_bypassed or not numerics.hooks_fired):
            self._graphed = fp8.graphs.hold_any(fp8.layers)

    def _a_weight_is_unscaled(self, scale: Array) -> bool:
        """A checkpoint may lack only some layers' state: those whose last pass was outside FP8."""
        kinds = (kind for _, kind, _ in self._fp8.tensors)
        return any(kind == "weight" and value == 1 for kind, value in zip(kinds, scale, strict=True))
