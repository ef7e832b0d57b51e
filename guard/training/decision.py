"""What the guard made of one step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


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


class LateDecision(Decision):
    """Stands for a decision until someone reads it, or `resolve` gives it its fields. It then is one."""

    def __init__(self, step: int, on_read: Callable[[], Decision]) -> None:
        object.__getattribute__(self, "__dict__").update(step=step, on_read=on_read)

    def __getattribute__(self, name: str) -> Any:
        state = object.__getattribute__(self, "__dict__")
        if name != "step" and (on_read := state.get("on_read")):
            resolve(self, on_read())
        return object.__getattribute__(self, name)


def resolve(decision: Decision, outcome: Decision) -> None:
    """What a reader has seen once stays as it is."""
    state = object.__getattribute__(decision, "__dict__")
    if "on_read" in state:
        state.update(vars(outcome))
        state.pop("on_read", None)
        object.__setattr__(decision, "__class__", Decision)
