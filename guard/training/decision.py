"""What the guard made of one step."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Decision:
    step: int
    updated: bool
    """Whether the optimizer's update goes ahead."""
    actions: tuple[str, ...] = ()
    """What the guard does on this step. Empty when observing."""
    proposed: tuple[str, ...] = ()
    """What the rules and the operator asked for, in either mode."""
    cause: str | None = None
    """`transient`, `precision`, `weights`, `data` or `unknown`, if the step was rerun to find out."""
    signals: Mapping[str, float] = field(default_factory=dict)
    """The step's run signals, the same on every rank."""
