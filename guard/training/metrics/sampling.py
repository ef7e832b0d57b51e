"""Choose the layers whose elements the next step looks at."""

from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.protocol import Numerics
from fp8guard.rules import Engine
from fp8guard.rules.catalog import CHECK_SIGNALS
from fp8guard.training.checks.layer_checks import LayerChecks
from fp8guard.training.metrics.fp8_checks import Fp8Checks
from fp8guard.training.progress import Progress
from fp8guard.training.state.fallbacks import Bf16Fallbacks

# A probe looks at every layer, so no turn brings its signals sooner.
_IN_TURN = CHECK_SIGNALS - {"layer_gradient_error", "layer_gradient_lost"}


class Sampling:
    def __init__(
        self,
        watch: Fp8Layers,
        engine: Engine,
        checks: Fp8Checks,
        layer_checks: LayerChecks,
        fallbacks: Bf16Fallbacks,
        progress: Progress,
    ) -> None:
        self._watch, self._engine, self._checks = watch, engine, checks
        self._layer_checks, self._fallbacks, self._progress = layer_checks, fallbacks, progress
        self._searched = False  # since the last healthy step

    def plan_next(self, numerics: Numerics, *, healthy: bool) -> None:
        # With no amax on every step, nothing points at the culprit: look everywhere, once.
        search = not healthy and not self._searched and "scale" not in numerics.signals
        self._searched = not healthy
        returning = self._fallbacks.due(self._progress.position.step)  # measured for new scales
        self._watch.plan(self._engine.watched().tolist(), returning, sweep=search or self._checks.wants_sweep)
        self._layer_checks.plan(self._progress.position.step, self._engine.pending(_IN_TURN))
