"""Choose the layers whose elements the next step looks at."""

from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.protocol import Numerics
from fp8guard.rules import Engine
from fp8guard.rules.catalog import CHECK_SIGNALS
from fp8guard.training.checks.layer_checks import LayerChecks
from fp8guard.training.metrics.fp8_checks import Fp8Checks
from fp8guard.training.metrics.pace import Pace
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
        pace: Pace,
        start: float,
    ) -> None:
        """`start` is the share of the way through the layers at which this rank begins."""
        self._watch, self._engine, self._checks = watch, engine, checks
        self._layer_checks, self._fallbacks, self._progress = layer_checks, fallbacks, progress
        self._pace, self._start = pace, start
        self._searched = False  # since the last healthy step
        watch.begin_at(start)

    def plan_next(self, numerics: Numerics, *, healthy: bool) -> None:
        # With no amax on every step, nothing points at the culprit: look everywhere, once.
        search = not healthy and not self._searched and "scale" not in numerics.signals
        self._searched = not healthy
        step = self._progress.position.step
        turn = self._pace.is_turn(step)
        self._watch.plan(
            self._engine.watched().tolist(),
            self._fallbacks.due(step),  # measured for new scales
            turn=turn,
            sweep=search,
            listen_to_all=self._checks.doubts_samples,
        )
        pending = self._engine.pending(_IN_TURN)
        self._layer_checks.plan(step, pending, self._pace.turns if turn else None, self._start)
