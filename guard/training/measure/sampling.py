"""Choose the layers whose elements the next step looks at.

Layers take turns, and replicas begin at different layers so that they cover the model sooner. A few suspects
are sampled on every step: layers whose amax has just leapt, or on which a rule's `for` count is running.
"""

import torch

from fp8guard.hooks.layers import Fp8Layers
from fp8guard.rules.catalog import CHECK_SIGNALS
from fp8guard.rules.engine import Engine
from fp8guard.training.callbacks import Callback, Step
from fp8guard.training.flags import Flag, Flags, Votes
from fp8guard.training.measure.checks import casts
from fp8guard.training.measure.checks.layer_checks import LayerChecks
from fp8guard.training.measure.fp8_signals import Fp8Checks
from fp8guard.training.measure.rank_faults import RankFaults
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
        rank_faults: RankFaults,
        start: float,
    ) -> None:
        """`start` is the share of the way through the layers at which this rank begins."""
        self._fp8, self._engine, self._checks = fp8, engine, checks
        self._layer_checks, self._fallbacks, self._progress = layer_checks, fallbacks, progress
        self._pace, self._rank_faults, self._start = pace, rank_faults, start
        self._searched = False  # since the last healthy step
        self._sweeps, self._votes = False, Votes({})
        fp8.begin_at(start)

    def flags(self) -> Flags:
        return {
            **self._pace.flags(),
            **self._rank_faults.flags(),
            Flag.REPEAT_AGAIN: bool(self._suspect_entries()),
        }

    def _pending(self) -> list[int]:
        return self._layer_checks.casts.weights_of(self._engine.pending(_IN_TURN))

    def _suspect_entries(self) -> set[torch.nn.Module]:
        """The compiled modules that hold a layer which should be looked at again at once."""
        checks = self._layer_checks
        if not checks.entries.of:
            return set()
        pending = set(self._pending())
        layers = self._fp8.suspects(self._engine.watched().tolist())
        layers.update(matrix.layer for matrix in checks.matrices if matrix.tensor in pending)
        return checks.repeats.holding(layers)

    def post_launch(self, flags: Flags) -> None:
        self._plan(self._progress.step + 1)

    def on_step_end(self, step: Step) -> None:
        # With no amax on every step, nothing points at the culprit: look everywhere, once.
        self._sweeps |= not step.healthy and not self._searched and "scale" not in step.numerics.signals
        self._searched = not step.healthy
        self._pace.hear(step.number, step.votes)
        self._votes = step.votes
        self._rank_faults.compare(step.votes)
        if not step.late:
            self._plan(self._progress.position.step)

    def _plan(self, coming: int) -> None:
        turn, search, self._sweeps = self._pace.is_turn(coming), self._sweeps, False
        # A repeat may communicate, so several ranks go only by what they have voted on.
        if self._votes.ranks == 1:
            urgent = self._suspect_entries()
        else:
            urgent = self._layer_checks.repeats.recent if self._votes.any(Flag.REPEAT_AGAIN) else set()
        self._fp8.plan(
            self._engine.watched().tolist(),
            self._fallbacks.due(coming),  # measured for new scales
            turn=turn,
            sweep=search,
            listen_to_all=self._checks.doubts_samples,
        )
        self._layer_checks.follow_fp8_attention(self._fp8.attention_in_fp8, self._fp8.sampled)
        turns = self._pace.turns if turn else None
        checked = self._layer_checks.plan(
            coming, [*self._pending(), *self._rank_faults.asked], turns, self._start
        )
        if self._engine.pending((casts.FLUSHED, *casts.BACKWARD_ERRORS)):
            self._fp8.also_sample(checked)
        self._layer_checks.plan_repeats(coming, self._pace.at_most(coming), None if search else urgent)
