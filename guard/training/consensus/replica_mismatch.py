"""The `replica_mismatch` signal: ranks that began with equal weights, and no longer have them.

Only ranks whose every weight was equal are compared. Those that split a layer between them also share some,
but each computes their gradients itself, and a kernel that is not deterministic lets those drift harmlessly.
"""

import collections
import math
from dataclasses import dataclass

import numpy as np

from fp8guard.training.consensus.peers import Peers
from fp8guard.training.consensus.signal_row import FACT, RankValues
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.measure.checks.checksums import Checksum

# Replicas that have parted stay apart, and naming the weight costs an exchange.
_STEPS_BETWEEN = 100


@dataclass(frozen=True)
class Mismatch:
    parameter: str
    rank: int
    other: int

    @property
    def layer(self) -> str:
        return self.parameter.rpartition(".")[0]

    @property
    def text(self) -> str:
        return f"ranks {self.rank} and {self.other} began with equal weights, but now differ"


class ReplicaMismatch:
    FACTS = (f"{FACT}replica kind", f"{FACT}weight checksum")

    def __init__(self, ranks: Ranks, kind: int) -> None:
        """`kind` is equal on ranks that hold the same weights."""
        self._ranks, self._kind = ranks, kind
        self._peers, self._wait = Peers(), 0

    def own(self, checksum: Checksum | None) -> dict[str, float]:
        """For this rank's row."""
        values = (math.nan, math.nan) if checksum is None else (self._kind, checksum.value)
        return dict(zip(self.FACTS, values, strict=True))

    def compare(self, tally: RankValues, own: Checksum | None) -> tuple[dict[str, float], Mismatch | None]:
        """Collective. The signal, if any ranks could be compared, and what differs."""
        self._wait = max(0, self._wait - 1)
        kinds, sums = map(tally.column, self.FACTS)
        if self._wait or (differing := self._peers.differing(kinds, sums)) is None:
            return {}, None
        if not differing:
            return {"replica_mismatch": 0.0}, None
        self._wait = _STEPS_BETWEEN
        group = np.flatnonzero(kinds == min(differing))
        usual = collections.Counter(sums[group].tolist()).most_common(1)[0][0]
        odd, other = (int(group[(sums[group] == usual) == same][0]) for same in (False, True))
        parameter = self._ranks.all_gather_object(own and own.parameter)[odd]
        return {"replica_mismatch": 1.0}, Mismatch(parameter or "", odd, other)
