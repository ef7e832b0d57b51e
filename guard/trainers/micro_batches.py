"""The micro-batches of one optimizer step, kept so that the guard can run them again."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fp8guard.trainers.trainer_guard import TrainerGuard
from fp8guard.training.measure.scalars import LOSS_WITHOUT_NANS
from fp8guard.training.rerun import generators

_MASKED = -100


def count_tokens(batch: Any) -> int | torch.Tensor | None:
    """The tokens in a batch laid out as Hugging Face's are, without its padding."""
    if not isinstance(batch, Mapping) or not isinstance(ids := batch.get("input_ids"), torch.Tensor):
        return None
    mask = batch.get("attention_mask")
    return mask.count_nonzero() if isinstance(mask, torch.Tensor) and mask.shape == ids.shape else ids.numel()


def has_labels(batch: Any) -> torch.Tensor | None:
    """False for a batch in Hugging Face's layout whose labels are all masked, so that its mean is 0 / 0."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return (labels != _MASKED).any() if isinstance(labels, torch.Tensor) else None


def _counted(losses: list[torch.Tensor], labelled: list[torch.Tensor | None]) -> torch.Tensor | None:
    """Which of these losses say something. None if that is not known."""
    known = [each for each in labelled if each is not None]
    if not losses or len(known) < len(losses):
        return None
    stacked = torch.stack(losses)
    # Without labels, a finite loss other than 0 must come from another term, so it counts.
    return torch.stack(known).to(stacked.device, non_blocking=stacked.is_cuda) | (
        stacked.isfinite() & (stacked != 0)
    )


def offer_rest(guard: TrainerGuard, losses: list[torch.Tensor], *, summed: bool = False) -> None:
    """Log the loss without its NaN parts. If the gradients are finite, those merely had no labels."""
    if len(losses) > 1 and guard.pending is None:
        stacked = torch.stack([loss.reshape(()) for loss in losses])
        guard.log(**{LOSS_WITHOUT_NANS: stacked.nansum() if summed else stacked.nanmean()})


class MicroBatches:
    def __init__(self, *, summed: bool) -> None:
        """`summed`: the trainer has already divided each loss by its share of the step."""
        self._summed = summed
        self.losses: list[torch.Tensor] = []
        self._tokens: list[Any] = []
        self._passes: list[tuple[dict[str, Any], Callable[[], Any], torch.Tensor | None]] = []
        self._labelled: torch.Tensor | None = None
        self._weights: list[torch.Tensor | None] = []

    def begin(self, batch: Any, tokens: Any, rerun: Callable[[], Any] | None) -> None:
        """Before a micro-batch's forward pass. `rerun` repeats both its passes and returns its loss."""
        self._tokens.append(tokens)
        self._labelled = has_labels(batch)
        if rerun is not None:
            self._passes.append((generators.capture(), rerun, self._labelled))

    @property
    def begun(self) -> bool:
        return bool(self._tokens)

    def add(self, loss: torch.Tensor) -> None:
        self.losses.append(loss.detach().to(torch.float32, copy=True).mean())
        self._weights.append(self._labelled)

    @property
    def loss(self) -> torch.Tensor | None:
        return self._combine(self.losses, self._weights)

    def judge(self, guard: TrainerGuard, *, rerun: bool) -> bool:
        """Whether the step's update may run."""
        offer_rest(guard, self.losses, summed=self._summed)
        return guard.judge(self.loss, self.tokens, self.replay if rerun else None)

    @property
    def tokens(self) -> Any:
        """0 for a step whose labels are all masked. NaN for one that has labels, and no count of tokens."""
        known = self._tokens and all(count is not None for count in self._tokens)
        total = sum(self._tokens) if known else None
        if (counted := _counted(self.losses, self._weights)) is None:
            return total
        return torch.where(counted.any(), math.nan if total is None else total, 0)

    @property
    def replay(self) -> Callable[[], Any] | None:
        return self._replay if self._passes else None

    def _replay(self) -> torch.Tensor | None:
        losses, weights = [], []
        for randomness, rerun, labelled in self._passes:
            generators.restore(randomness)
            if (loss := rerun()) is not None:
                losses.append(loss.detach().float().mean())
                weights.append(labelled)
        return self._combine(losses, weights)

    def _combine(
        self, losses: list[torch.Tensor], labelled: list[torch.Tensor | None]
    ) -> torch.Tensor | None:
        if not losses:
            return None
        stacked = torch.stack(losses)
        if (counted := _counted(losses, labelled)) is None:
            return stacked.sum() if self._summed else stacked.mean()
        total = stacked.where(counted | ~counted.any(), 0.0).sum()
        return total if self._summed else total / counted.sum().clamp(min=1)

    def clear(self) -> None:
        self.losses, self._tokens, self._passes, self._weights = [], [], [], []
