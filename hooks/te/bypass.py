"""Single layers that the hooks miss, or that a recompute takes out of FP8.

Only sampled layers can tell, so what a layer has shown holds until its next turn.
"""

from collections.abc import Callable, Iterable, Mapping

from fp8guard.hooks.protocol import Numerics
from fp8guard.hooks.te.layers import WEIGHT, Layer
from fp8guard.hooks.te.precision import Switch
from fp8guard.hooks.te.sampler import StepObservations

BYPASSED = "its hooks do not run, since they were removed or its forward() is replaced or called directly"
# A single amax without a call may be left from a pass before the layer was hooked.
_SIGHTINGS = 2


class Bypasses:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._reported: set[str] = set()
        self._unheard: dict[Layer, int] = {}
        self.bypassed: set[Layer] = set()
        self._recomputed: set[Layer] = set()

    def follow(
        self,
        sampled: Iterable[Layer],
        findings: StepObservations,
        switched: Mapping[str, Switch],
        into: Numerics,
    ) -> None:
        amax = into.signals.get("amax")
        for layer in sampled:
            if layer.name in switched and switched[layer.name].missed:
                self._bypass(layer)
            elif layer in findings.heard:
                self._unheard.pop(layer, None)
                self.bypassed.discard(layer)
                self._recomputed.discard(layer)
            elif amax is not None and amax[layer.index(0, WEIGHT)] > 0:
                self._unheard[layer] = self._unheard.get(layer, 0) + 1
                if self._unheard[layer] >= _SIGHTINGS:
                    self._bypass(layer)
        for layer in findings.recomputed_outside_fp8:
            self._recomputed.add(layer)
            self._report("a layer ran in FP8 but was recomputed outside it", layer)
        into.layers_bypassed, into.recomputed_outside_fp8 = bool(self.bypassed), bool(self._recomputed)

    def _bypass(self, layer: Layer) -> None:
        self.bypassed.add(layer)
        self._report(f"a layer cannot be sampled or switched: {BYPASSED}", layer)

    def _report(self, problem: str, layer: Layer) -> None:
        if problem not in self._reported:
            self._reported.add(problem)
            self._warn(f"{problem} ({layer.name}, for one)")
