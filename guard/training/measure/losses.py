"""A step's loss, as given or from its micro-batches. In numpy, or in torch on the device."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

_NO_WEIGHT = 1e-9  # so that a rank's loss shows only if no other rank has one


class StepLoss(NamedTuple):
    loss: Any
    weight: Any  # this rank's share in the mean loss. 0 if it has no loss.
    tokens: Any  # NaN if they are unknown
    spoilt: Any  # whether a micro-batch that counts is not finite


def is_empty(run: Mapping[str, Any]) -> Any:
    """Whether no rank has had a label, so that the loss is 0 / 0."""
    return (run.get("tokens") == 0) & (run.get("loss") == 0)


def step_loss(xp: Any, given: Any, count: Any, losses: Any, tokens: Any) -> StepLoss:
    """`count` is the step's logged tokens, and `losses` and `tokens` are its micro-batches'. Any may be None.

    A batch with no tokens has a mean of 0 / 0. If that reached the gradients, their norm says so.
    """
    logged = math.nan if count is None else count
    if losses is None:
        if given is None or count is None:
            return StepLoss(given, float(given is not None), logged, False)
        empty = (count == 0) & xp.isnan(given)
        return StepLoss(xp.where(empty, 0.0, given), xp.where(empty, _NO_WEIGHT, 1.0), count, False)
    if tokens is None:
        spoilt = ~xp.isfinite(losses).all()
        return StepLoss(losses.mean() if given is None else given, float(len(losses)), logged, spoilt)
    used, counted = tokens != 0, (tokens >= 0).all()
    weights = xp.where(counted, tokens, used * 1.0)
    total = weights.sum()
    loss, weight = xp.where(used, losses * weights, 0.0).sum() / total, total
    if given is not None:
        usable = xp.isfinite(given) | used.all()
        loss, weight = xp.where(usable, given, loss), xp.where(usable & (total == 0), 1.0, total)
    return StepLoss(loss, weight, xp.where(counted, total, logged), (used & ~xp.isfinite(losses)).any())


def without_empty_parts(xp: Any, found: StepLoss, rest: Any, norm: Any) -> StepLoss:
    """A NaN that reached no gradient was a mean of nothing. `rest` is the loss without it."""
    excused = xp.isnan(found.loss) & (found.weight > 0) & xp.isfinite(rest) & (norm > 0) & (norm < math.inf)
    return found._replace(loss=xp.where(excused, rest, found.loss), spoilt=~excused & found.spoilt)
