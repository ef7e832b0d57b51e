"""Cuts of the learning rate: a lower rate for a while, then a ramp back."""

from dataclasses import asdict, dataclass
from typing import Any

from fp8guard.training.optim.optimizers import Optimization


@dataclass(frozen=True)
class Cut:
    start: int
    factor: float
    ceiling: float | None
    steps: int
    ramp: int

    def multiplier(self, step: int, rate: float) -> float:
        low = self.factor
        if self.ceiling is not None and rate > 0:
            low = min(low, self.ceiling / rate)
        into_ramp = step - self.start - self.steps + 1
        return low + (1 - low) * min(max(into_ramp / (self.ramp + 1), 0.0), 1.0)


class LearningRate:
    """The rate is lower only during the update itself, so no scheduler overwrites or compounds the cut."""

    def __init__(self, optimization: Optimization) -> None:
        self._optimization = optimization
        self._cut: Cut | None = None
        self._lowered: dict[int, tuple[dict[str, Any], Any]] = {}
        self._handles: list[Any] = []

    def cut(self, cut: Cut) -> None:
        self._cut = cut

    def factor(self, step: int, rate: float) -> float:
        """What the cut multiplies this step's rate by."""
        return 1.0 if self._cut is None else self._cut.multiplier(step, rate)

    def lower(self, step: int, rate: float) -> float:
        """Apply the cut to this step's update. Returns the multiplier."""
        if self._cut is not None and step >= self._cut.start + self._cut.steps + self._cut.ramp:
            self._cut = None
        if (multiplier := self.factor(step, rate)) == 1:
            return 1.0
        for group in self._optimization.groups:
            self._lowered[id(group)] = group, group["lr"]
            group["lr"] = group["lr"] * multiplier
        # A loop that owns its update steps its scheduler before `finish`.
        self._handles = [
            optimizer.register_step_post_hook(lambda done, *_: self._restore(done.param_groups))
            for optimizer in self._optimization.optimizers
            if hasattr(optimizer, "register_step_post_hook")
        ]
        return multiplier

    def _restore(self, groups: list[dict[str, Any]]) -> None:
        for group in groups:
            if id(group) in self._lowered:
                group["lr"] = self._lowered.pop(id(group))[1]

    def restore(self) -> None:
        self._restore([group for group, _ in self._lowered.values()])
        for handle in self._handles:
            handle.remove()
        self._handles = []

    def state_dict(self) -> dict[str, Any] | None:
        return None if self._cut is None else asdict(self._cut)

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self._cut = None if state is None else Cut(**state)
