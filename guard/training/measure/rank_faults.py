"""Find a layer whose products are wrong on one rank alone, which points at that rank's GPU."""

import collections
import math

import numpy as np

from fp8guard.hooks.protocol import Array
from fp8guard.rules.catalog import RANK_ERROR
from fp8guard.rules.engine import Engine
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.distributed.topology import Topology
from fp8guard.training.flags import Flag, Flags, Votes
from fp8guard.training.measure.checks.outputs import PRODUCT_SIGNALS

_RIGHT = 0.25  # if another rank is further off too, no GPU is blamed
_CONTRAST = 3  # other data alone can put one rank just over a limit that the others stay under
_CONFIRMATIONS = 2  # steps


class RankFaults:
    """Ranks check different layers on a step. So one that has a suspect asks the others to check it too."""

    def __init__(self, ranks: Ranks, topology: Topology, engine: Engine, stage: int) -> None:
        """Stages of a pipeline may give different layers one name, so only those of `stage` are compared."""
        self._ranks, self._topology, self._engine = ranks, topology, engine
        self._stage = stage if len({each.layers_digest for each in topology.ranks}) > 1 else 0
        self._errors: dict[int, float] = {}  # the worst of each tensor's products, on this step
        self._elsewhere = collections.defaultdict[int, list[float]](list)  # the others' worst, on each step
        self._alone: set[int] = set()
        self.asked: list[int] = []
        """The tensors that this rank should check for the others."""

    def add_signal(self, signals: dict[str, Array]) -> None:
        if self._ranks.size == 1 or not (
            found := [signals[name] for name in PRODUCT_SIGNALS if name in signals]
        ):
            self._errors = {}
            return
        worst = np.fmax.reduce(found)
        self._errors = {at: float(worst[at]) for at in np.flatnonzero(np.isfinite(worst)).tolist()}
        self._alone -= {at for at, error in self._errors.items() if error < _RIGHT}
        signals[RANK_ERROR] = worst * np.isin(np.arange(len(worst)), list(self._alone))

    def _suspects(self) -> list[int]:
        return self._engine.pending(PRODUCT_SIGNALS) if self._ranks.size > 1 else []

    def flags(self) -> Flags:
        return {Flag.WRONG_PRODUCT: bool(self._suspects())}

    def compare(self, votes: Votes) -> None:
        """Collective."""
        if not votes.any(Flag.WRONG_PRODUCT):
            self._elsewhere.clear()
            self.asked = []
            return
        shared, own, suspects = self._topology.shared_index, self._topology.own_index, self._suspects()
        errors = {shared[at]: error for at, error in self._errors.items()}
        errors |= {shared[at]: math.inf for at in suspects}
        worst: dict[int, float] = {}
        for rank, (stage, theirs) in enumerate(self._ranks.all_gather_object((self._stage, errors))):
            if rank != self._ranks.rank and stage == self._stage:
                worst |= {own[at]: max(e, worst.get(own[at], 0)) for at, e in theirs.items() if at in own}
        self.asked = sorted(at for at, error in worst.items() if error == math.inf)
        for at, error in worst.items():
            self._elsewhere[at].append(error)
            if error >= _RIGHT:
                self._alone.discard(at)
        for at in suspects:
            seen, bar = self._elsewhere[at], min(_RIGHT, self._errors.get(at, 0) / _CONTRAST)
            if len(seen) >= _CONFIRMATIONS and max(seen) < bar:
                self._alone.add(at)
