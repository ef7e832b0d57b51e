"""The recent healthy steps, which a rerun is compared with."""

import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from fp8guard.training.judgement.rerun import Outcome

# A loss is raised beyond both of these, and a gradient norm beyond this multiple of its median.
_LOSS_SHARE, _LOSS_SIGMAS, _NORM_FACTOR = 0.1, 4.0, 10.0
_STEPS = 32


class Baseline:
    def __init__(self) -> None:
        self._losses: deque[float] = deque(maxlen=_STEPS)
        self._norms: deque[float] = deque(maxlen=_STEPS)

    def add(self, run: Mapping[str, float]) -> None:
        for name, values in (("loss", self._losses), ("grad_norm", self._norms)):
            if math.isfinite(value := run.get(name, math.nan)):
                values.append(value)

    def loss(self) -> float | None:
        return statistics.median(list(self._losses)[-8:]) if self._losses else None

    def margin(self, usual: float) -> float:
        noise = float(np.median(np.abs(np.diff(self._losses)))) * 1.05 if len(self._losses) > 1 else 0.0
        return max(_LOSS_SHARE * abs(usual), _LOSS_SIGMAS * noise)

    def accepts(self, outcome: Outcome, usual: float | None = None) -> bool:
        if outcome.out_of_range or not math.isfinite(outcome.loss + outcome.grad_norm):
            return False
        if self._norms and outcome.grad_norm > _NORM_FACTOR * np.median(self._norms):
            return False
        usual = self.loss() if usual is None else usual
        return usual is None or outcome.loss <= usual + self.margin(usual)

    def state_dict(self) -> dict[str, list[float]]:
        return {"losses": list(self._losses), "norms": list(self._norms)}

    def load_state_dict(self, state: Mapping[str, Sequence[float]]) -> None:
        self._losses, self._norms = deque(state["losses"], _STEPS), deque(state["norms"], _STEPS)
