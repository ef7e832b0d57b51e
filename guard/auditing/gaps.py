"""Turn passes into a measured gap to high precision, with its uncertainty."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from fp8guard.auditing import Gap
from fp8guard.auditing.passes import Reading
from fp8guard.auditing.scores import LOSS, LOSS_SHIFT, Sums
from fp8guard.training.distributed.comm import Ranks

_SKETCH_PARTS = 13
# The spread of fewer batches than this says too little.
_LEAST_BATCHES = 4


def _spread(values: Sequence[float]) -> float:
    enough = len(values) >= _LEAST_BATCHES
    return float(np.std(values, ddof=1)) / math.sqrt(len(values)) if enough else 0.0


def _loss_error(low_layers: Iterable[Sums], exact: Sequence[Reading]) -> float:
    """How far the luck of the rounding moves the mean loss, which even a single batch can tell.

    Tokens' errors add up as independent ones do, except that all share one rounding of the weights.
    """
    variance = sum(max(sums[LOSS], sums[LOSS_SHIFT] ** 2) for sums in low_layers)
    return math.sqrt(variance) / sum(reading.replicas for reading in exact)


@np.errstate(all="ignore")
def measure(
    low: Sequence[Reading], exact: Sequence[Reading], low_layers: Iterable[Sums], ranks: Ranks
) -> Gap:
    pairs = list(zip(low, exact, strict=True))
    losses = [one.loss - other.loss for one, other in pairs]
    squares = np.square([(one.gradient - other.gradient, other.gradient) for one, other in pairs])
    own = [squares[..., part::_SKETCH_PARTS].sum(-1) for part in range(_SKETCH_PARTS)]
    errors, sizes = np.sum(ranks.all_gather_object(own), 0).T  # by batch and part of the sketch
    sizes = sizes + np.finfo(float).tiny  # a frozen model has no gradient
    by_part, by_batch = (np.sqrt(errors.sum(axis) / sizes.sum(axis)) for axis in (0, 1))
    loss, gradient = float(np.mean(losses)), math.sqrt(errors.sum() / sizes.sum())
    return Gap(
        math.inf if math.isnan(loss) else loss,
        max(_loss_error(low_layers, exact), _spread(losses)),
        math.inf if math.isnan(gradient) else gradient,
        max(_spread(by_part), _spread(by_batch)),
    )
