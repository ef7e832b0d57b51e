"""When a rule that holds fires, and at which stage: streaks, cooldowns and escalation, for each tensor."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp8guard.rules.packing import COUNT, STEP, Packer, unpack
from fp8guard.rules.ruleset import Rule
from fp8guard.rules.verdict import Indices

_NEVER = -(2**62)


class Trigger:
    """A run rule has the state of one tensor."""

    def __init__(self, rule: Rule, size: int) -> None:
        self._rule = rule
        self.streaks = np.zeros(size, np.int64)
        self.running = False  # false only if every streak is zero, so that a healthy step can pass by
        self._last_fired = np.full(size, _NEVER, np.int64)
        # For each tensor and stage: the latest firings at the stage before it, or higher.
        self._firings: dict[int, list[deque[int]]] = {}

    def advance(self, step: int, held: Indices, observed: Callable[[Indices], NDArray[np.bool_]]) -> Indices:
        """Count one step. Returns the tensors that fire."""
        if self._rule.streak > 1:
            streaks = self.streaks[held] + 1
            if self.running:
                (running,) = self.streaks.nonzero()
                self.streaks[running[observed(running)]] = 0
            self.streaks[held] = streaks
            self.running = bool(held.size or self.streaks.any())
            held = held[streaks >= self._rule.streak]
        if self._rule.cooldown:
            held = held[self._rested(step, self._last_fired[held])]
        self._last_fired[held] = step
        return held

    def ready(self, step: int) -> NDArray[np.bool_]:
        """The tensors that would fire if the rule held for them on this step."""
        ready = self.streaks >= self._rule.streak - 1
        if self._rule.cooldown:
            ready &= self._rested(step, self._last_fired)
        return ready

    def _rested(self, step: int, last_fired: NDArray[np.int64]) -> NDArray[np.bool_]:
        return (step - last_fired >= self._rule.cooldown) | (step < last_fired)

    def clear_streaks(self) -> None:
        self.streaks[:] = 0
        self.running = False

    def escalate(self, step: int, tensors: Indices) -> dict[int, Indices]:
        """Record these firings, and group them by stage. Stage 0 is the rule's own action."""
        if not self._rule.escalate:
            return {0: tensors}
        levels = np.array([self._climb(step, tensor) for tensor in tensors.tolist()])
        return {level: tensors[levels == level] for level in sorted(set(levels.tolist()), reverse=True)}

    def _climb(self, step: int, tensor: int) -> int:
        stages = self._rule.escalate
        firings = self._firings.setdefault(tensor, [deque(maxlen=stage.after) for stage in stages])
        level = 0
        for number, (stage, steps) in enumerate(zip(stages, firings, strict=True), 1):
            if len(steps) == stage.after and 0 <= step - steps[0] <= stage.within:
                level = number
        for steps in firings[: level + 1]:
            steps.append(step)
        if level and stages[level - 1].rebase:
            del self._firings[tensor]
        return level

    def state(self, pack: Packer) -> dict[str, Any]:
        return {
            "when": self._rule.when,
            "lets": dict(self._rule.lets),
            "ladder": [list(actions) for actions in self._rule.ladder],
            "streaks": pack(self.streaks, COUNT),
            "last_fired": pack(self._last_fired, STEP),
            "firings": {str(tensor): [list(s) for s in steps] for tensor, steps in self._firings.items()},
        }

    def load(self, state: dict[str, Any], saved: Indices, tensors: Indices) -> None:
        """Give `tensors` the state of those at `saved`, as far as it means the same under this rule."""
        self._last_fired[tensors] = unpack(state["last_fired"], STEP)[saved]
        same_condition = state["when"] == self._rule.when and state.get("lets", {}) == dict(self._rule.lets)
        if same_condition and self._rule.streak > 1:
            self.streaks[tensors] = unpack(state["streaks"], COUNT)[saved]
            self.running = bool(self.streaks.any())
        if tuple(map(tuple, state["ladder"])) == self._rule.ladder:
            for old, tensor in zip(saved.tolist(), tensors.tolist(), strict=True):
                if firings := state["firings"].get(str(old)):
                    stages = zip(firings, self._rule.escalate, strict=True)
                    self._firings[tensor] = [deque(steps, stage.after) for steps, stage in stages]
