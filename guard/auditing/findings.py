"""The figures of an audit."""

from dataclasses import dataclass
from typing import Literal

STANDARD_ERRORS = 3
# Casts to E5M2 and E4M3 change a layer's gradients by about 6%, and casts to FP4 by 12% or more.
HARMLESS_CASTS = 0.1


@dataclass(frozen=True)
class LayerScore:
    """Each figure is this layer's share of the total over all scored layers."""

    name: str
    flops: float
    loss: float
    gradient: float
    harm: float
    """The mean of `loss` and `gradient`."""


@dataclass(frozen=True)
class Gap:
    """How far a mix of precisions is from high precision. Each `_error` is one standard error."""

    loss: float
    loss_error: float
    gradient: float
    """The distance between the whole model's gradients, relative to the exact one."""
    gradient_error: float

    @property
    def loss_is_measurable(self) -> bool:
        return not self.loss <= STANDARD_ERRORS * self.loss_error or self.loss == float("inf")


@dataclass(frozen=True)
class Findings:
    verdict: Literal["plan", "no_gap", "nothing_fits"]
    budget: float
    batches: int
    exact_loss: float
    cast_error: float
    """The worst of three relative errors, each over all layers: of outputs, input and weight gradients."""
    before: Gap
    after: Gap | None
    keep: list[str]
    """The layers to run in high precision, the most harmful first."""
    flops_share: float
    layers: list[LayerScore]
    curve: list[tuple[float, float]]
    """Budgets, and the share of the harm that is predicted to remain."""
    unscored: dict[str, str]
    notes: list[str]
