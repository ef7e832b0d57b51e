"""Find a layer whose products are wrong on one rank alone, which points at that rank's GPU."""

import collections

import numpy as np

from fp8guard.hooks.protocol import Array
from fp8guard.rules.catalog import RANK_ERROR
from fp8guard.rules.engine import Engine
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.distributed.topology import Topology
from fp8guard.training.flags import Flag, Flags, Votes
from fp8guard.training.measure.checks.outputs import PRODUCT_SIGNALS

_RIGHT = 0.25  # if another rank is further off too, no GPU is blamed
_CONFIRMATIONS = 2  # steps


class RankFaults:
    """Ranks check different layers on a step. So one that has a suspect asks the others to check it too."""

    def __init__(self, ranks: Ranks, topology: Topology, engine: Engine) -> None:
        self._ranks, self._topology, self._engine = ranks, topology, engine
        self._errors: dict[int, float] = {}  # the worst of each tensor's products, on this step
        self._right_elsewhere: collections.Counter[int] = collections.Counter()
        self._wrong_elsewhere: set[int] = set()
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
            self._right_elsewhere.clear()
            self._wrong_elsewhere.clear()
            self.asked = []
            return
        shared, own, suspects = self._topology.shared_index, self._topology.own_index, self._suspects()
        wrong = {*suspects, *(at for at, error in self._errors.items() if error >= _RIGHT)}
        lists = [sorted(shared[at] for at in each) for each in (suspects, wrong, self._errors.keys() - wrong)]
        others = [
            each for rank, each in enumerate(self._ranks.all_gather_object(lists)) if rank != self._ranks.rank
        ]
        asked, bad, good = (
            {own[at] for each in others for at in each[kind] if at in own} for kind in range(3)
        )
        self._wrong_elsewhere |= bad
        self._right_elsewhere.update(good)
        self._alone.update(at for at in suspects if self._right_elsewhere[at] >= _CONFIRMATIONS)
        self._alone -= self._wrong_elsewhere
        self.asked = sorted(asked)
