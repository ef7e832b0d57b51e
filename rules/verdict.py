"""What goes into the engine, and what comes out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Indices = NDArray[np.intp]
TensorName = tuple[str, str, str]  # layer, tensor kind, part


@dataclass(slots=True)
class Frame:
    """One step's signals. An absent key is missing, and so is NaN in a tensor signal."""

    step: int
    run: Mapping[str, float]
    tensors: Mapping[str, Floats] = field(default_factory=dict)
    cause: str | None = None


@dataclass(frozen=True)
class LrOptions:
    """Multiply the learning rate by `factor` and cap it at `ceiling` for `steps`, then `ramp` back."""

    factor: float = 0.5
    ceiling: float | None = None
    steps: int | None = 50  # None keeps the lower rate for good
    ramp: int = 50


@dataclass(frozen=True)
class AlertOptions:
    every: int = 0  # in a live run, least steps from one alert to the next


@dataclass(frozen=True)
class Bf16Options:
    steps: int | None = 200  # until probation; None keeps the layers out of FP8


RECIPES = ("safer", "mxfp8", "block", "current")


@dataclass(frozen=True)
class RecipeOptions:
    to: str = "safer"  # for each layer, the first choice among the recipes that are safer than its own
    steps: int | None = 200  # until probation; None keeps the layers there


@dataclass(frozen=True)
class RollbackOptions:
    min_steps_back: int = 0
    drop_batches: int = 0
    # Roll back only if the snapshot does better than the present weights. With "if-possible", a job that can
    # hold no trial rolls back without one.
    trial: bool | Literal["if-possible"] = False


@dataclass(frozen=True)
class Verdict:
    """One firing of a rule."""

    rule: str
    actions: tuple[str, ...]
    tensors: tuple[int, ...] = ()  # those that triggered, worst first; () for a run rule
    layers: tuple[str, ...] = ()  # their module names, worst first
    reason: str = ""
    value: float | None = None
    threshold: float | None = None
    escalated: bool = False
    layer_patterns: tuple[str, ...] = ()  # the rule's own `layers:`; () is all
    tensor_kinds: tuple[str, ...] = ()  # the rule's own `tensors:`; () is all
    lr: LrOptions = field(default_factory=LrOptions)
    bf16: Bf16Options = field(default_factory=Bf16Options)
    rollback: RollbackOptions = field(default_factory=RollbackOptions)
    next_actions: tuple[str, ...] = ()  # the rule's next escalation stage
    rank: int = 0
    signals: tuple[str, ...] = ()  # those in the comparisons that decided, as the rule orders them
    observes: bool = False  # of a rule with `mode: observe`: to be recorded, and never acted on
    alert: AlertOptions = field(default_factory=AlertOptions)
    subject: str | None = None  # what `value` is the value of: a signal, a let or a formula
    cooldown: int = 0  # for this many steps the rule's silence proves nothing
    recipe: RecipeOptions = field(default_factory=RecipeOptions)
