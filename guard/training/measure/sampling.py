"""Choose the layers whose elements the next step looks at."""

from fp8guard.hooks.layers import Fp8Layers
from fp8guard.rules.catalog import CHECK_SIGNALS
from fp8guard.rules.engine import Engine
from fp8guard.training.callbacks import Callback, Step
from fp8guard.training.flags import Flags
from fp8guard.training.measure.checks.layer_checks import LayerChecks
from fp8guard.training.measure.fp8_signals import Fp8Checks
from fp8guard.training.measure.sampling_interval import SamplingInterval
from fp8guard.training.progress import Progress
from fp8guard.training.state.fallbacks import LayerPrecisions

# A probe looks at every layer, so no turn brings its signals sooner.
_IN_TURN = CHECK_SIGNALS - {"layer_gradient_error", "layer_gradient_lost"}


class Sampling(Callback):
    def __init__(
        self,
        fp8: Fp8Layers,
        engine: Engine,
        checks: Fp8Checks,
        layer_checks: LayerChecks,
        fallbacks: LayerPrecisions,
        progress: Progress,
        pace: SamplingInterval,
        start: float,
    ) -> None:
        """`start` is the share of the way through the layers at which this rank begins."""
        self._fp8, self._engine, self._checks = fp8, engine, checks
        self._layer_checks, self._fallbacks, self._progress = layer_checks, fallbacks, progress
        self._pace, self._start = pace, start
        self._searched = False  # since the last healthy step
        fp8.begin_at(start)

    def flags(self) -> Flags:
        return self._pace.flags()

    def on_step_end(self, step: Step) -> None:
        numerics, healthy = step.numerics, step.healthy
        # With no amax on every step, nothing points at the culprit: look everywhere, once.
        search = not healthy and not self._searched and "scale" not in numerics.signals
        self._searched = not healthy
        coming = self._progress.position.step
        turn = self._pace.is_turn(coming, step.votes)
        self._fp8.plan(
            self._engine.watched().tolist(),
            self._fallbacks.due(coming),  # measured for new scales
            turn=turn,
            sweep=search,
            listen_to_all=self._checks.doubts_samples,
        )
        self._layer_checks.follow_fp8_attention(self._fp8.attention_in_fp8, self._fp8.sampled)
        pending = self._engine.pending(_IN_TURN)
        if suspects := self._layer_checks.plan(
            coming, pending, self._pace.turns if turn else None, self._start
        ):
            self._fp8.also_sample(suspects)
